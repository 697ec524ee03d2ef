"""Labels made by a model for unlabelled pixels."""

from collections.abc import Sequence
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from semiseg.networks.upsampling import upsampled_argmax
from semiseg.noise import cutmix


class PseudoLabels(NamedTuple):
    """Hard labels. Each field is [B, H, W]."""

    labels: Tensor
    confidence: Tensor
    """The softmax probability of the label."""
    valid: Tensor
    """False on padding."""

    @staticmethod
    def from_logits(logits: Tensor, valid: Tensor) -> PseudoLabels:
        """Take the likeliest class of logits [B, C, h, w], at the resolution of `valid`."""
        labels, confidence = upsampled_argmax(logits, valid.shape[-2:])
        return PseudoLabels(labels, confidence, valid)

    def accepted(self, threshold: float) -> Tensor:
        """Return the valid pixels whose confidence reaches the threshold."""
        return self.valid & (self.confidence >= threshold)

    def mixed(self, box: Tensor) -> PseudoLabels:
        """Return the labels of the images that `cutmix` makes with the same boxes."""
        return PseudoLabels(*(cutmix(field, box) for field in self))

    def resized(self, size: Sequence[int]) -> PseudoLabels:
        """Return the labels at another resolution."""
        return PseudoLabels(*(resize_nearest(field, size) for field in self))


def soft_labels(logits: Tensor, temperature: float, threshold: float) -> Tensor:
    """Return softmax(logits / temperature), [B, C, h, w], with zeros in the cells that are not confident.

    A temperature of 0 gives one-hot labels. The confidence is taken before sharpening.
    """
    logits = logits.float()
    is_confident = logits.softmax(1).amax(1, keepdim=True) >= threshold
    return (logits / max(temperature, 1e-6)).softmax(1) * is_confident


def resize_nearest(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Resize maps [B, H, W] of any type to the values under the new cells' centres."""
    return F.interpolate(maps[:, None].float(), list(size), mode="nearest-exact")[:, 0].to(maps.dtype)
