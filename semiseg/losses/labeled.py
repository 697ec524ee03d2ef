"""The loss on labelled pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from semiseg import IGNORE
from semiseg.losses.upsampling import upsampled_cross_entropy, upsampled_probability
from semiseg.pseudo_labels import resize_nearest
from semiseg.runtime.distributed import averaged

RAREST_SHARE = 1e-3


@dataclass(frozen=True)
class LabeledLoss:
    """Cross-entropy, with options for hard pixels and rare classes.

    Args:
        balance: Weigh each class by its share of the labelled pixels to the power of minus this.
            0 is no weighting, and 1 makes classes count equally. Shares count as at least 0.1%.
        dice: Weight of an added soft Dice loss.
        ohem_threshold: Keep only pixels whose true class has at most this probability.
        ohem_keep: With `ohem_threshold`, keep at least this many of the hardest pixels per device.
    """

    balance: float = 0.0
    dice: float = 0.0
    ohem_threshold: float | None = None
    ohem_keep: int = 200_000


class LabeledCriterion(nn.Module):
    """Takes logits [B, C, h, w] and masks [B, H, W]. It is 0 when no pixel has a label."""

    class_weights: Tensor

    def __init__(self, settings: LabeledLoss, class_pixels: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        pixels = torch.tensor(class_pixels, dtype=torch.float32)
        shares = pixels / pixels.sum().clamp(min=1)
        raw = shares.clamp(min=RAREST_SHARE) ** -settings.balance
        weights = torch.zeros(IGNORE + 1)
        weights[: len(pixels)] = raw / (raw * shares).sum()  # so that the mean pixel weighs 1
        self.register_buffer("class_weights", weights, persistent=False)

    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        weights = self.class_weights[mask.int()]
        if self.settings.ohem_threshold is not None:
            weights = weights * hard_pixels(
                logits, mask, self.settings.ohem_threshold, self.settings.ohem_keep
            )
        total = upsampled_cross_entropy(logits, mask[:, None], weights[:, None])
        loss = total / averaged(weights.sum()).clamp(min=1e-3)
        return loss + self.settings.dice * dice_loss(logits, mask) if self.settings.dice else loss


def hard_pixels(logits: Tensor, mask: Tensor, threshold: float, keep: int) -> Tensor:
    """Online hard example mining: the pixels at or under the threshold, and at least the `keep` hardest."""
    probability = upsampled_probability(logits, mask).masked_fill_(mask == IGNORE, 1)
    hardest = probability.flatten().topk(max(1, min(keep, mask.numel())), largest=False, sorted=False).values
    return probability <= hardest.max().clamp(min=threshold)


def dice_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """One minus soft Dice, over the device's batch at the logits' resolution, for the classes present."""
    labels = resize_nearest(mask, logits.shape[-2:])[:, None]
    truth = labels == torch.arange(logits.shape[1], device=mask.device)[:, None, None]
    probabilities = logits.float().softmax(1) * (labels != IGNORE)
    overlap, predicted, actual = (
        maps.sum((0, 2, 3)) for maps in (probabilities * truth, probabilities, truth)
    )
    present = actual > 0
    return ((1 - 2 * overlap / (predicted + actual).clamp(min=1)) * present).sum() / present.sum().clamp(
        min=1
    )
