"""Losses in plain torch."""

from semiseg.losses.consistency import consistency_loss, soft_consistency_loss
from semiseg.losses.contrastive import Contrast, ContrastiveHead, class_aware_contrast
from semiseg.losses.labeled import LabeledCriterion, LabeledLoss

__all__ = [
    "Contrast",
    "ContrastiveHead",
    "LabeledCriterion",
    "LabeledLoss",
    "class_aware_contrast",
    "consistency_loss",
    "soft_consistency_loss",
]
