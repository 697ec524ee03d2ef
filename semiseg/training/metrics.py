"""Intersection over union, from one confusion matrix over a whole set."""

import torch
from torch import Tensor
from torchmetrics.classification import MulticlassConfusionMatrix

from semiseg import IGNORE
from semiseg.runtime.distributed import summed

Scores = dict[str, float | None]


class Confusion:
    """Pixel counts with the truth in rows and the prediction in columns."""

    def __init__(self, classes: int, device: torch.device) -> None:
        # torchmetrics refuses a single class.
        self.metric = MulticlassConfusionMatrix(max(2, classes), ignore_index=IGNORE, validate_args=False).to(
            device
        )
        self.classes = classes

    def add(self, prediction: Tensor, truth: Tensor) -> None:
        for guess, label in zip(prediction.flatten().split(2**22), truth.flatten().split(2**22), strict=True):
            if torch.are_deterministic_algorithms_enabled():  # torchmetrics then takes 6 kB per pixel
                counts = self.metric.confmat
                pairs = (label.long() * len(counts) + guess)[label != IGNORE]
                counts += pairs.bincount(minlength=counts.numel()).view_as(counts)
            else:
                self.metric.update(guess.long(), label.long())

    def total(self) -> Tensor:
        """The matrix over all ranks."""
        return summed(self.metric.confmat)[: self.classes, : self.classes].cpu()


def class_ious(confusion: Tensor) -> list[float | None]:
    """None for a class that is neither present nor predicted."""
    unions = confusion.sum(0) + confusion.sum(1) - confusion.diag()
    return [
        hits / union if union else None
        for hits, union in zip(confusion.diag().tolist(), unions.tolist(), strict=True)
    ]


def mean_iou(confusion: Tensor) -> float:
    scored = [iou for iou in class_ious(confusion) if iou is not None]
    return sum(scored) / max(1, len(scored))
