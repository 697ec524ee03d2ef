"""The `--data.*` settings that say where the data is and how to read it."""

from dataclasses import dataclass
from typing import Literal

from semiseg.datasets.masks import parse_value
from semiseg.errors import UserError, require_within


@dataclass(eq=False, kw_only=True)
class MaskSettings:
    """What the values in mask files mean, where the files do not settle it.

    Args:
        classes: A file of class names, one a line, or a list of names. By default `classes.txt`
            beside the masks, or else the classes found in the labels.
        mask_values: The value of each class in the mask files, in class order: grey levels such
            as [0, 128, 255], or colours such as ["#000000", "#ff0000"]. Unlisted, 255 is ignored.
        ignore_values: Values or colours in the mask files that mean "no label".
        objects: Whether the masks give each object a number of its own. Then all above 0 is one class.
    """

    classes: list[str] | str | None = None
    mask_values: list[int | str] | None = None
    ignore_values: list[int | str] | None = None
    objects: bool | None = None

    def parsed_mask_values(self) -> list[int]:
        """Return `mask_values` as the decoder's values."""
        return [parse_value(value) for value in self.mask_values or []]

    def parsed_ignore_values(self) -> list[int]:
        """Return `ignore_values` as the decoder's values."""
        return [parse_value(value) for value in self.ignore_values or []]


@dataclass(eq=False)
class DataSource(MaskSettings):
    """Where the images and labels are.

    Args:
        root: The dataset's folder. It is enough for an ordinary dataset.
        labeled: The labelled training images: a list file, a folder or an annotation export,
            relative to the root. By default, every training image that has a label.
        unlabeled: The pool, given in the same ways. By default, every other training image.
        val: The validation set, given in the same ways. By default the dataset's own, or else a
            share of the labelled images.
        test: The test set, given in the same ways. By default the dataset's own, if it has one.
        dataset: A benchmark in its official layout. By default it is recognised.
        download: Download CamVid into the root, unless it is there already.
        labeled_fraction: Keep the labels of this share of the training images, and put the rest
            in the pool.
        split_seed: Seeds `labeled_fraction` and the held-out share.
        val_fraction: The share of the labelled images held out when there is no validation set.
        unpainted: What the pixels that nobody painted in an annotation tool become.
        keep_blank: Take images that a CVAT or COCO export lists with nothing drawn on them as
            labelled. By default they join the pool, since images nobody opened look the same.
        class_map: New names for classes, such as {car: vehicle, bus: vehicle, sky: ignore}.
            Classes that get the same name are merged, and those named `ignore` are left out.
        masks: Which pictures are the masks, where their names do not say: a folder's name, a pattern
            such as "*_gt.png", or one of those for each class, as in {road: roads, car: cars}.
        pages: Whether the pages of a TIFF are images or one image's bands. By default its mask tells.
    """

    root: str | None = None
    labeled: str | None = None
    unlabeled: str | None = None
    val: str | None = None
    test: str | None = None
    dataset: Literal["voc", "cityscapes", "ade20k", "coco", "camvid"] | None = None
    download: bool = False
    labeled_fraction: float | None = None
    split_seed: int = 0
    val_fraction: float = 0.2
    unpainted: Literal["background", "ignore"] = "background"
    keep_blank: bool = False
    class_map: dict[str, str | None] | None = None
    masks: dict[str, str] | str | None = None
    pages: Literal["images", "bands"] | None = None

    def mask_patterns(self) -> dict[str, str | None]:
        """Return each pattern of `masks` with its class, if it has one."""
        if isinstance(self.masks, dict):
            return {pattern: name for name, pattern in self.masks.items()}
        return {self.masks: None} if self.masks else {}

    def __post_init__(self) -> None:
        if self.labeled_fraction is not None and not 0 < self.labeled_fraction <= 1:
            raise UserError(
                f"--data.labeled_fraction is {self.labeled_fraction}. Give a share above 0, up to 1."
            )
        if not 0 <= self.val_fraction < 1:
            raise UserError(f"--data.val_fraction is {self.val_fraction}. Give a share from 0 to below 1.")


@dataclass(eq=False, kw_only=True)
class ScaledSource(DataSource):
    """Where the images and labels are, and how large a network sees them.

    Args:
        working_size: Resize all images by one factor, so that the larger labelled ones have about the
            area of a square of this side. It at most doubles them. With none they keep their size.
        min_width: But do not shrink them so far that a class's objects get thinner than this many pixels.
    """

    working_size: int | None = None
    min_width: float = 3.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_within(16, None, working_size=self.working_size)
        require_within(0, None, min_width=self.min_width)
