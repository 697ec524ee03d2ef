"""What a run's model makes of its own labelled images, for the report."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from PIL import Image

RESAMPLES = 1000


class Shown(NamedTuple):
    """An image beside its label and the prediction."""

    path: str
    reason: str
    picture: Image.Image


class ClassResult(NamedTuple):
    """How one class fares on the validation images."""

    name: str
    iou: float
    training_images: int
    mistaken_for: str | None
    """The class that takes most of the pixels that this one loses."""
    worst_images: list[str]


@dataclass
class Review:
    """The answers that need the model and the images. What a run has no images for is empty."""

    interval: tuple[float, float] | None = None
    """90%, of the mIoU on the test set, or else on the validation set."""
    gain_interval: tuple[float, float] | None = None
    """The same of the gain over the control."""
    classes: list[ClassResult] = field(default_factory=list)
    """The weakest first."""
    failures: list[Shown] = field(default_factory=list)
    suspects: list[Shown] = field(default_factory=list)
    labels_checked: int = 0


def resampled_mious(counts: Sequence[np.ndarray]) -> np.ndarray:
    """Bootstrap the mIoU over images, from each one's intersections and unions, [2, C].

    Images are resampled and not pixels, which are far from independent. The weights depend only on the
    number of images, so the difference of two models' results is a paired bootstrap.
    """
    weights = np.random.default_rng(0).exponential(size=(RESAMPLES, len(counts)))
    intersections, unions = np.einsum("ri,ikc->krc", weights, np.array(counts, float))
    is_scored = unions[0] > 0
    return (intersections[:, is_scored] / unions[:, is_scored]).sum(1) / max(1, is_scored.sum())


def central_90_percent(values: np.ndarray) -> tuple[float, float]:
    """Return the 5th and the 95th percentile."""
    low, high = np.percentile(values, (5, 95)).tolist()
    return low, high
