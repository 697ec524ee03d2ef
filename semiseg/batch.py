"""What a method asks of the data loader, and what it gets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, cast

import torch
from torch import Tensor

from semiseg.networks.encoding import EncodedImages, Images


@dataclass(frozen=True)
class Views:
    """The views of each unlabelled image that a method needs.

    Args:
        strong: How many strong views. With 0, unlabelled images are not loaded.
        photometric: The noise that makes a strong view from the weak one.
        cutmix: The probability that a strong view gets a CutMix box.
        start: The step from which unlabelled images are loaded.
        whole: Load a `WholeBatch` instead of crops. Images with a longer side than this are cut into
            tiles, on a fixed grid.
        pool_size: Draw from a seeded subset of the pool of at most this size.
        labeled_views: With `whole`, add fixed views of the labelled images, to about this many in all.
    """

    strong: int = 1
    photometric: Literal["jitter", "randaugment", "none"] = "jitter"
    cutmix: float = 0.5
    start: int = 0
    whole: int | None = None
    pool_size: int | None = None
    labeled_views: int = 0


class Labeled(NamedTuple):
    """Labelled crops."""

    image: Images  # [B, bands, H, W]
    mask: Tensor  # [B, H, W], IGNORE where there is no label
    known_classes: Tensor | None = None  # [B, C], False for a class that was added after the mask was made


class Unlabeled(NamedTuple):
    """Views of unlabelled crops."""

    weak: Images  # [B, bands, H, W]
    valid: Tensor  # [B, H, W], False on padding
    strong: Tensor | Sequence[EncodedImages]  # [views, B, bands, H, W], aligned with `weak`, before CutMix
    box: Tensor  # [views, B, 4]: top, left, bottom and right of the CutMix box, as fractions
    position: Tensor  # [B], each image's place in the global batch
    global_size: int


class Batch(NamedTuple):
    """A step's labelled and unlabelled crops."""

    labeled: Labeled
    unlabeled: Unlabeled


class LabeledBatch(NamedTuple):
    """A step without unlabelled images."""

    labeled: Labeled


class WholeImage(NamedTuple):
    """An image, a fixed view of one, or a tile of either."""

    key: str  # the same whenever these pixels come again
    image: Tensor  # [1, bands, H, W]
    mask: Tensor | None = None  # [1, H, W]; that of a pool image is IGNORE where it has no data
    is_partial: bool = False  # whether the mask is points or scribbles


class WholeBatch(NamedTuple):
    """A step's whole images, which are cropped after they have been encoded."""

    labeled: list[WholeImage]
    unlabeled: list[WholeImage]
    box: Tensor  # as in `Unlabeled`, like the next two
    position: Tensor
    global_size: int
    crop_size: int
    flip: bool
    known_classes: Tensor | None = None  # as in `Labeled`


class Example(NamedTuple):
    """One image to score or to predict."""

    image: Tensor  # [bands, h, w], as the network takes it
    size: Sequence[int]  # the original's height and width
    mask: Tensor | None  # [H, W]
    path: str
    unknown_classes: Sequence[int] = ()  # those that were added after the mask was made


def concatenate(batches: Sequence[Images]) -> Images:
    """Join batches of images, as `torch.cat` does, whether they are pixels or cached features."""
    if isinstance(batches[0], EncodedImages):
        return EncodedImages.concatenate(cast(Sequence[EncodedImages], batches))
    return torch.cat(cast(list[Tensor], list(batches)))
