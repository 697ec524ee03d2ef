"""Labels made by a model for unlabelled pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.losses.upsampling import upsampled_argmax, upsampled_cross_entropy
from semiseg.noise import cutmix
from semiseg.runtime.distributed import averaged


class PseudoLabels(NamedTuple):
    """Each field is [B, H, W]."""

    labels: Tensor
    confidence: Tensor
    valid: Tensor

    @staticmethod
    def from_logits(logits: Tensor, valid: Tensor) -> "PseudoLabels":
        return PseudoLabels(*upsampled_argmax(logits, valid.shape[-2:]), valid)

    def accepted(self, threshold: float) -> Tensor:
        return self.valid & (self.confidence >= threshold)

    def mixed(self, box: Tensor) -> "PseudoLabels":
        """The labels of the images that `cutmix` makes with the same boxes."""
        return PseudoLabels(*(cutmix(field, box) for field in self))

    def resized(self, size: Sequence[int]) -> "PseudoLabels":
        return PseudoLabels(*(resize_nearest(field, size) for field in self))


def resize_nearest(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize maps [B, H, W] of any type to the values under the new cells' centres."""
    return F.interpolate(maps[:, None].float(), list(size), mode="nearest-exact")[:, 0].to(maps.dtype)


def consistency_loss(logits: Tensor, *targets: PseudoLabels, threshold: float) -> Tensor:
    """Cross-entropy on confident pixels over the count of valid ones, summed over the targets.

    The count covers all ranks, so that the gradient does not depend on how a batch is split.
    """
    labels = torch.stack([target.labels for target in targets], 1)
    weights = torch.stack([target.accepted(threshold) for target in targets], 1)
    pixels = averaged(targets[0].valid.sum()).clamp(min=1e-3)
    return upsampled_cross_entropy(logits, labels, weights) / pixels


def soft_consistency_loss(logits: Tensor, taught: Tensor, temperature: float, threshold: float) -> Tensor:
    """Mean cross-entropy per cell against the sharpened logits `taught`, where they are confident."""
    taught = taught.float()
    confident = taught.softmax(1).amax(1, keepdim=True) >= threshold
    targets = (taught / max(temperature, 1e-6)).softmax(1) * confident
    return F.cross_entropy(logits.float(), targets)
