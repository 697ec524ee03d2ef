"""One soft label from several teachers, and the damping that keeps its classes from swelling."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.errors import require_positive, require_within
from semiseg.runtime.distributed import mean_over_ranks

MOST_DAMPING = 1.5
"""Nats. Beyond this, a class would be damped out of the cells where the teachers are sure of it."""
SHARE_MOMENTUM = 0.98
SMALLEST_SHARE = 1e-5
FEWEST_DICE_CELLS = 8
"""A soft label gives every class a little mass. One with less than this in a batch is absent from it."""


@dataclass(frozen=True)
class JointLabels:
    """Settings of the soft label that both teachers make together.

    Args:
        temperature: Sharpens the teachers' weighted mean of probabilities.
        damping: How strongly a class is held back once it grows past its share at the end of the warm-up.
        dice: Weight of a Dice loss on that label, without which the common classes crowd out small ones.
    """

    temperature: float = 0.5
    damping: float = 12.0
    dice: float = 0.0

    def __post_init__(self) -> None:
        require_positive(temperature=self.temperature)
        require_within(0, None, damping=self.damping, dice=self.dice)


def resize_logits(logits: Tensor, size: Sequence[int]) -> Tensor:
    """Return maps [B, C, h, w] in float32, at another resolution if they do not have it already."""
    if logits.shape[-2:] == tuple(size):
        return logits.float()
    return F.interpolate(logits.float(), list(size), mode="bilinear")


def joint_logits(logits: Sequence[Tensor], weights: Sequence[float]) -> Tensor:
    """Return the logits of the teachers' weighted mean probabilities, at the last one's resolution.

    In a mean of logits, the weaker teacher could overrule the other just by being sure of itself.
    """
    size = logits[-1].shape[-2:]
    pairs = zip(logits, weights, strict=True)
    terms = [weight * resize_logits(each, size).softmax(1) for each, weight in pairs]
    return sum(terms[1:], start=terms[0]).clamp(min=1e-8).log()


class ClassDamping(nn.Module):
    """Lowers the logits of each class that has outgrown its share in a reference model's predictions.

    Class weights and Dice make a student lean towards rare classes. Its teacher hands that lean back
    in the pseudo-labels, so it would add up without end. With running means of both shares:

        bias_c = clip(strength * log(reference share_c / current share_c), -1.5, 0)

    Both shares come from the same crops, so the luck of the draw cancels, and the pool is never read whole.
    """

    shares: Tensor  # [2, C]: the reference's and the current ones

    def __init__(self, classes: int, strength: float) -> None:
        super().__init__()
        self.strength = strength
        self.register_buffer("shares", torch.zeros(2, classes))

    @torch.no_grad()
    def forward(self, reference: Tensor, current: Tensor, valid: Tensor) -> Tensor:
        """Count probabilities [B, C, h, w] on the valid cells [B, h, w], and return the bias [C, 1, 1]."""
        in_batch = torch.stack([(each * valid[:, None]).mean((0, 2, 3)) for each in (reference, current)])
        self.shares.lerp_(mean_over_ranks(in_batch), 1 - SHARE_MOMENTUM)
        log_reference, log_current = (self.shares + SMALLEST_SHARE).log()
        bias = (self.strength * (log_reference - log_current)).clamp(-MOST_DAMPING, 0)
        return bias[:, None, None]
