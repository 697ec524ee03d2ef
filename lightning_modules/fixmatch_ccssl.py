"""FixMatch with class-aware contrastive learning."""

from typing import Any, Self

import torch
from torch import Tensor

from semiseg.batch import Batch, Views
from semiseg.inference.spec import DataSpec
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.losses import Contrast, ContrastiveHead
from semiseg.noise import cutmix


class FixMatchCCSSL(FixMatch):
    """FixMatch+CCSSL (Yang et al., 2022, arXiv 2203.02261).

    The first strong view learns the pseudo-labels. The features [B, D, h, w] of both strong views
    are contrasted.

    Departures: a sample is a feature cell and not an image, drawn in equal quotas per class. Both
    views share their geometry and CutMix box, so that cells correspond. The contrastive weight is
    0.1, as hundreds of positives keep that loss far above a pixel's cross-entropy.

    Args:
        contrast: The contrastive term.
    """

    views = Views(strong=2)

    def __init__(self, contrast: Contrast = Contrast(), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.contrast = contrast

    def build(self, spec: DataSpec) -> Self:
        super().build(spec)
        self.heads["contrast"] = ContrastiveHead(self.student.width, self.contrast)
        return self

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labeled, pool = batch
        box, count = pool.box[0], len(labeled.image)
        targets = self.label(pool).mixed(box)
        features, logits = self.student(
            torch.cat([labeled.image, *(cutmix(view, box) for view in pool.strong)])
        )
        return {
            "labeled": self.criterion(logits[:count], labeled.mask),
            "unlabeled": self.consistency(
                logits[count : count + len(box)], targets, threshold=self.threshold
            ),
            "contrast": self.heads["contrast"](features[count:], targets),
        }
