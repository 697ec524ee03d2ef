"""FixMatch for segmentation."""

from typing import Any

import torch
from torch import Tensor

from semiseg.batch import Batch, Unlabeled, Views, concatenate
from semiseg.errors import require_within
from semiseg.lightning_modules.supervised import Supervised
from semiseg.noise import cutmix
from semiseg.pseudo_labels import PseudoLabels


class FixMatch(Supervised):
    """FixMatch (Sohn et al., 2020), as UniMatch (arXiv 2208.09910) adapts it to pixels.

    Confident predictions on a weak view label a strong view, and the loss is the mean of the labelled
    and the unlabelled term. With `ema_decay=0` the student labels for itself, as published.

    Departures from the paper:

    - Labels are made in evaluation mode.
    - The CutMix partner is the reversed batch.

    Args:
        threshold: The confidence from which a pseudo-label counts.
    """

    views = Views(strong=1)
    labeled_weight = 0.5

    def __init__(self, threshold: float = 0.95, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_within(0, 1, threshold=threshold)
        self.threshold = threshold

    @torch.no_grad()
    def label(self, pool: Unlabeled) -> PseudoLabels:
        """Let the teacher label the weak view."""
        return self.pseudo_labels(self.teacher(pool.weak).logits, pool.weak, pool.valid, self.threshold)

    def student_logits(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the logits [B, C, h, w] of the labelled crops and of the strong view, after CutMix."""
        labeled, pool = batch
        strong = cutmix(pool.strong[0], pool.box[0])
        logits = self.student(concatenate([labeled.image, strong])).logits
        on_labeled, on_strong = logits.split([len(labeled.image), len(strong)])
        return on_labeled, on_strong

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the labelled and the unlabelled term."""
        labeled, pool = batch
        targets = self.label(pool).mixed(pool.box[0])
        on_labeled, on_strong = self.student_logits(batch)
        return {
            "labeled": self.criterion(on_labeled, labeled.mask) / 2,
            "unlabeled": self.consistency(on_strong, targets, threshold=self.threshold) / 2,
        }
