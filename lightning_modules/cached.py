"""Self-training with soft labels on a frozen encoder's cached features."""

from typing import Any

import torch
from torch import Tensor

from semiseg.batch import Batch
from semiseg.errors import require_within
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.losses import soft_consistency_loss
from semiseg.noise import cutmix
from semiseg.pseudo_labels import resize_nearest, soft_labels
from semiseg.training.cached_features import CachedFeatures


class Cached(FixMatch):
    """FixMatch on cached features, with soft labels at the logits' resolution and unhalved terms.

    The first five settings are those of `cached_features`, which any other method takes too.

    Args:
        channel_dropout: The share of the encoder's channels that the student loses on unlabelled crops.
        labeled_dropout: That share on labelled crops. By default `channel_dropout`.
        steps_per_image: The pool is cut to one seeded image for this many steps.
        labeled_views: Add rescaled and recoloured views of the labelled images, to about this many in all.
        rare_crops: The share of the labelled crops that are placed on a class drawn for its rarity.
        temperature: Divides the teacher's logits to give soft labels. 0 gives hard ones.
    """

    labeled_weight = 1.0

    def __init__(
        self,
        channel_dropout: float = 0.3,
        labeled_dropout: float | None = None,
        steps_per_image: int = 10,
        labeled_views: int = 0,
        rare_crops: float = 0.0,
        temperature: float = 0.0,
        **kwargs: Any,
    ) -> None:
        cached_features = CachedFeatures(
            channel_dropout=channel_dropout,
            labeled_dropout=labeled_dropout,
            steps_per_image=steps_per_image,
            labeled_views=labeled_views,
            rare_crops=rare_crops,
        )
        super().__init__(cached_features=cached_features, **kwargs)
        require_within(0, None, temperature=temperature)
        self.temperature = temperature

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the labelled and the unlabelled term."""
        labeled, pool = batch
        with torch.no_grad():
            teacher_logits = self.teacher(pool.weak).logits
        valid = resize_nearest(pool.valid, teacher_logits.shape[-2:])
        self.pseudo_labels(teacher_logits, pool.weak, valid, self.threshold)  # For the dashboards.
        targets = soft_labels(teacher_logits, self.temperature, self.threshold) * valid[:, None]
        on_labeled, on_strong = self.student_logits(batch)
        return {
            "labeled": self.criterion(on_labeled, labeled.mask),
            "unlabeled": soft_consistency_loss(on_strong, cutmix(targets, pool.box[0]), valid),
        }
