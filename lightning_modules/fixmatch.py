"""FixMatch for segmentation."""

from typing import Any

import torch
from torch import Tensor

from semiseg.batch import Batch, Unlabeled, Views
from semiseg.errors import require_within
from semiseg.lightning_modules.supervised import Supervised
from semiseg.noise import cutmix
from semiseg.pseudo_labels import PseudoLabels


class FixMatch(Supervised):
    """FixMatch (Sohn et al., 2020), as UniMatch (arXiv 2208.09910) adapts it to pixels.

    Confident predictions on a weak view label a strong view. With `ema_decay=0` the student labels
    for itself, as published.

    Departures: labels are made in evaluation mode, and the CutMix partner is the reversed batch.

    Args:
        threshold: The confidence from which a pseudo-label counts.
    """

    views = Views(strong=1)

    def __init__(self, threshold: float = 0.95, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_within(0, 1, threshold=threshold)
        self.threshold = threshold

    @torch.no_grad()
    def label(self, pool: Unlabeled) -> PseudoLabels:
        return self.pseudo_labels(self.teacher(pool.weak).logits, pool.weak, pool.valid, self.threshold)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labeled, pool = batch
        targets = self.label(pool).mixed(pool.box[0])
        strong = cutmix(pool.strong[0], pool.box[0])
        logits = self.student(torch.cat([labeled.image, strong])).logits
        on_labeled, on_strong = logits.split([len(labeled.image), len(strong)])
        return {
            "labeled": self.criterion(on_labeled, labeled.mask) / 2,
            "unlabeled": self.consistency(on_strong, targets, threshold=self.threshold) / 2,
        }
