"""What a method asks of the data loader, and what it gets. Images are uint8."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor


@dataclass(frozen=True)
class Views:
    """The views of each unlabelled image that a method needs.

    Args:
        strong: How many strong views. With 0, unlabelled images are not loaded.
        photometric: The noise that makes a strong view from the weak one.
        cutmix: Probability that a strong view gets a CutMix box.
        start: The step from which unlabelled images are loaded.
        whole: Give a `WholeBatch` of whole images instead of stacked crops. A longer side than
            this is cut, on a fixed grid.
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
    image: Tensor  # [B, bands, H, W]
    mask: Tensor  # [B, H, W], IGNORE where there is no label


class Unlabeled(NamedTuple):
    weak: Tensor  # [B, bands, H, W]
    valid: Tensor  # [B, H, W], False on padding
    strong: Tensor  # [views, B, bands, H, W], aligned with `weak`, before CutMix
    box: Tensor  # [views, B, 4]: top, left, bottom, right of the CutMix box, as fractions
    position: Tensor  # [B], each image's place in the global batch
    global_size: int


class Batch(NamedTuple):
    labeled: Labeled
    unlabeled: Unlabeled


class LabeledBatch(NamedTuple):
    """A step without unlabelled images."""

    labeled: Labeled


class WholeBatch(NamedTuple):
    """Whole images, for a method that crops after encoding. Each has a batch dimension of one."""

    labeled: list[Labeled]
    pool: list[Tensor]
    box: Tensor  # [len(pool), 4]
    crop_size: int
    flip: bool


class Example(NamedTuple):
    """One validation or test image."""

    image: Tensor  # [bands, h, w], as the network takes it
    mask: Tensor  # [H, W], at its own resolution
    path: str
