"""FixMatch with class-aware contrastive learning."""

from typing import Any, Self

from torch import Tensor

from semiseg.batch import Batch, Views, concatenate
from semiseg.inference.spec import DataSpec
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.losses import Contrast, ContrastiveHead
from semiseg.noise import cutmix


class FixMatchCCSSL(FixMatch):
    """FixMatch+CCSSL (Yang et al., 2022, arXiv 2203.02261).

    The first strong view learns the pseudo-labels. The features [B, D, h, w] of both strong views
    are contrasted.

    Departures from the paper:

    - A sample is a feature cell and not an image. Cells are drawn in equal quotas per class.
    - Both views share their geometry and CutMix box, so that cells correspond.
    - The contrastive weight is 0.1, as hundreds of positives keep that loss far above a pixel's
      cross-entropy.

    Args:
        contrast: The contrastive term.
    """

    views = Views(strong=2)
    labeled_weight = 1.0

    def __init__(self, contrast: Contrast = Contrast(), **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.contrast = contrast

    def build(self, spec: DataSpec) -> Self:
        """Make the layers, and the projection head."""
        super().build(spec)
        self.heads["contrast"] = ContrastiveHead(self.student.width, self.contrast)
        return self

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the labelled, the unlabelled and the contrastive term."""
        labeled, pool = batch
        box, labeled_count = pool.box[0], len(labeled.image)
        targets = self.label(pool).mixed(box)
        strong = [cutmix(view, box) for view in pool.strong]
        features, logits = self.student(concatenate([labeled.image, *strong]))
        on_labeled, on_first_view, _ = logits.split([labeled_count, len(box), len(box)])
        return {
            "labeled": self.criterion(on_labeled, labeled.mask),
            "unlabeled": self.consistency(on_first_view, targets, threshold=self.threshold),
            "contrast": self.heads["contrast"](features[labeled_count:], targets),
        }
