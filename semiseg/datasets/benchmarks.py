"""Pascal VOC, Cityscapes, ADE20K, COCO and CamVid, as their official archives unpack."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from semiseg import IGNORE
from semiseg.datasets.layout import Layout, folder_of
from semiseg.datasets.lists import read_rows
from semiseg.datasets.masks import Label, MaskDecoder, MaskStatistics, index_table
from semiseg.datasets.palettes import VOC_COLOURS
from semiseg.datasets.problems import Problems
from semiseg.errors import UserError

CLASSES: dict[str, list[str]] = yaml.safe_load(
    Path(__file__).with_name("benchmark_classes.yaml").read_bytes()
)
CITYSCAPES_IDS = (7, 8, 11, 12, 13, 17, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 31, 32, 33)
# Many people copy these layouts for their own data, so the files' names must fit as well.
_SIGNATURES = {
    "voc": r"SegmentationClass(Aug)?/20(0[7-9]|1[0-2])_\d{6}\.png$",
    "cityscapes": r"gtFine/\w+/[\w-]+/[\w-]+_\d{6}_\d{6}_gtFine_label(Train)?Ids\.png$",
    "ade20k": r"annotations/(\w+/)?ADE_(train|val)_\d{8}\.png$",
    "coco": r"(train|val)2017/\d{12}\.jpg$",
    "camvid": r"trainannot/(0001TP|0006R0|0016E5)_\w+\.png$",
}
log = logging.getLogger(__name__)


def recognise(root: Path, layout: Layout, has_own_classes: bool) -> str | None:
    """Return the name of the benchmark that a folder holds, if it holds one."""
    listing = "\n".join(layout.pictures)
    found = (name for name, pattern in _SIGNATURES.items() if re.search(pattern, listing, re.MULTILINE))
    name = next(found, None)
    if name in ("voc", "coco") and has_own_classes:  # Their photos, labelled anew.
        return None
    if name == "coco" and not coco_annotations(root) and not (root / "masks").is_dir():
        return None
    return name


def coco_annotations(root: Path) -> list[Path]:
    """Return COCO's official annotation files."""
    return sorted(root.glob("annotations/instances_*2017.json"))


def arrange(benchmark: str, root: Path, layout: Layout) -> dict[str, set[str]]:
    """Correct `layout` where the benchmark's differs from an ordinary one, and return its splits."""
    layout.orphans, layout.ambiguous, layout.object_masks, layout.class_masks = [], {}, {}, {}
    if benchmark == "voc":
        return _arrange_voc(root, layout)
    if benchmark == "cityscapes":
        _arrange_cityscapes(layout)
    elif benchmark == "coco":  # COCO-Stuff's pictures may lie in the same tree.
        layout.masks = {image: mask for image, mask in layout.masks.items() if mask.startswith("masks/")}
    # Only CamVid's test labels are public; the masks of Cityscapes' test set are blank.
    names = ("train", "val", "test") if benchmark == "camvid" else ("train", "val")
    splits = {name: {image for image in layout.images if folder_of(image).split == name} for name in names}
    return splits if any(splits.values()) else {"train": set(layout.images)}


def _arrange_voc(root: Path, layout: Layout) -> dict[str, set[str]]:
    photos = sorted(path for path in layout.pictures if "JPEGImages/" in path)
    if not photos:
        raise UserError(
            f"--data.dataset voc: there is no JPEGImages folder in {root}. Point --data.root at VOC2012."
        )
    first_photo = next((path for path in photos if "VOC2012/" in path), photos[0])
    prefix = first_photo.partition("JPEGImages/")[0]
    images = {Path(path).stem: path for path in photos if path.startswith(f"{prefix}JPEGImages/")}

    masks = {}
    if sbd := _find_sbd(root, voc=root / prefix):
        for file in sbd.glob("cls/[!.]*.mat"):
            masks[file.stem] = Path(os.path.relpath(file, root)).as_posix()
    elif not (root / prefix / "SegmentationClassAug").is_dir():
        log.warning(f"SBD was not found. The published splits need its benchmark_RELEASE folder in {root}.")
    for folder in ("SegmentationClassAug/", "SegmentationClass/"):  # VOC's own masks are the finest.
        masks |= {Path(path).stem: path for path in layout.pictures if path.startswith(prefix + folder)}

    layout.images, layout.lists = set(images.values()), {}
    layout.masks = {images[name]: mask for name, mask in masks.items() if name in images}
    val = _read_ids(root / prefix / "ImageSets/Segmentation/val.txt")
    train = _read_ids(root / prefix / "ImageSets/Segmentation/train.txt") | masks.keys()
    return {
        "train": {images[name] for name in train - val if name in images},
        "val": {images[name] for name in val if name in images},
    }


def _find_sbd(root: Path, voc: Path) -> Path | None:
    for parent in (root, voc, voc / "..", voc / "../.."):
        for name in ("benchmark_RELEASE/dataset", "dataset", "SBD", "sbd"):
            if (parent / name / "cls").is_dir():
                return parent / name
    return None


def _read_ids(path: Path) -> set[str]:
    return set(read_rows(path).values()) if path.is_file() else set()


def _arrange_cityscapes(layout: Layout) -> None:
    def by_frame(ending: str) -> dict[str, str]:
        paths = (path for path in layout.pictures if path.endswith(ending))
        return {path.rpartition("/")[2].removesuffix(ending): path for path in paths}

    layout.images = {path for path in layout.pictures if path.endswith("_leftImg8bit.png")}
    images = by_frame("_leftImg8bit.png")
    masks = by_frame("_gtFine_labelTrainIds.png") | by_frame("_gtFine_labelIds.png")
    layout.masks = {images[frame]: mask for frame, mask in masks.items() if frame in images}


def official_decoder(
    benchmark: str, masks: Mapping[Label, MaskStatistics], problems: Problems
) -> MaskDecoder:
    """Make the decoder of a benchmark's official masks."""
    advice = f"If this is not {benchmark}, name its classes with --data.classes. "
    decoder = MaskDecoder.of_indices(CLASSES[benchmark], advice=advice)
    if benchmark == "cityscapes":
        decoder.description = "Cityscapes label ids"
        decoder.table = dict.fromkeys(range(34), IGNORE) | index_table(CITYSCAPES_IDS)
    elif benchmark == "ade20k" and _ade20k_is_shifted(masks, problems):
        decoder.description = "ADE20K ids that are already shifted, so 0 is wall"
    elif benchmark == "ade20k":
        decoder.description = "official ADE20K ids, shifted down by one on load"
        decoder.table = index_table(range(1, 151)) | {0: IGNORE}
    elif benchmark == "camvid":
        decoder.description = "class indices, with 11 ignored"
        decoder.table[11] = IGNORE
    elif benchmark == "voc":
        decoder.description = "VOC indices or colours"
        colours = {colour: index for colour, index in VOC_COLOURS.items() if index in decoder.table}
        decoder.table = colours | decoder.table
    return decoder


def _ade20k_is_shifted(masks: Mapping[Label, MaskStatistics], problems: Problems) -> bool:
    """Official masks count classes from 1, with 0 ignored. Some projects publish them shifted down."""

    def mask_with(value: int) -> Label | None:
        return next((path for path, mask in masks.items() if value in mask.counts), None)

    official, shifted, shifted_twice = mask_with(150), mask_with(255), mask_with(254)
    if shifted_twice:
        problems.errors.append(
            f"{shifted_twice} holds 254: its ADE20K ids were shifted twice. Unpack the official masks."
        )
    elif official and shifted:
        problems.errors.append(
            f"{official} holds ADE20K's official ids (150), but {shifted} holds shifted ones (255). "
            "Unpack the official masks again."
        )
    return shifted is not None
