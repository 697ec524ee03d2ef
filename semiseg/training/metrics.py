"""Intersection over union, from one confusion matrix over a whole set."""

import numpy as np
import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.runtime.distributed import sum_over_ranks

Scores = dict[str, float | None]
"""Figures such as `val/miou`. A class that is neither present nor predicted has the IoU None."""
PIXELS_AT_ONCE = 2**22
RESAMPLES = 200


class ConfusionMatrix:
    """Pixel counts with the truth in rows and the prediction in columns.

    torchmetrics' own is ten times slower on a CPU. On Apple's GPUs, or in deterministic mode, it takes memory
    for pixels times classes squared.
    """

    def __init__(self, classes: int, device: torch.device) -> None:
        self.classes = classes
        self._counts = torch.zeros(classes, classes, dtype=torch.long, device=device)

    def add(self, prediction: Tensor, truth: Tensor) -> None:
        """Count the pixels of two label maps of the same shape."""
        chunks = (labels.flatten().split(PIXELS_AT_ONCE) for labels in (prediction, truth))
        for predicted, true in zip(*chunks, strict=True):
            cells = true.int() * self.classes + predicted
            counts = cells.bincount(minlength=(IGNORE + 1) * self.classes)
            self._counts += counts.view(-1, self.classes)[: self.classes]

    def total(self) -> Tensor:
        """Return the matrix over all ranks."""
        return sum_over_ranks(self._counts).cpu()


def class_ious(confusion: Tensor) -> list[float | None]:
    """Return each class's IoU, or None for a class that is neither present nor predicted."""
    intersections = confusion.diag()
    unions = confusion.sum(0) + confusion.sum(1) - intersections
    pairs = zip(intersections.tolist(), unions.tolist(), strict=True)
    return [intersection / union if union else None for intersection, union in pairs]


def mean_iou(confusion: Tensor) -> float:
    """Average the IoU of the classes that have one."""
    ious = [iou for iou in class_ious(confusion) if iou is not None]
    return sum(ious) / max(1, len(ious))


def miou_interval(confusion: Tensor) -> tuple[float, float]:
    """Return a 90% interval of the mIoU, for a matrix that counts independent points (a Bayesian bootstrap).

    Each class that was seen gets half a mistake besides, or a few right answers would look like certainty.
    """
    counts = confusion.numpy()
    is_seen = counts.sum(0) + counts.sum(1) > 0
    prior = 0.5 * (1 - np.eye(len(counts))) / max(1, len(counts) - 1) * is_seen[:, None]
    resamples = np.random.default_rng(0).gamma(counts + prior, size=(RESAMPLES, *counts.shape))
    intersections = resamples.diagonal(axis1=1, axis2=2)
    unions = resamples.sum(1) + resamples.sum(2) - intersections
    mious = (intersections[:, is_seen] / unions[:, is_seen]).mean(1)
    low, high = np.percentile(mious, (5, 95)).tolist()
    return min(low, mean_iou(confusion)), max(high, mean_iou(confusion))
