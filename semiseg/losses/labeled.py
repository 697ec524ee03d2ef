"""The loss on labelled pixels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from semiseg import IGNORE
from semiseg.networks.upsampling import upsampled_cross_entropy, upsampled_probability
from semiseg.pseudo_labels import resize_nearest
from semiseg.runtime.distributed import mean_over_ranks

RAREST_SHARE = 1e-3
"""A rarer class is weighted as if it had this share of the pixels."""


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


def class_shares(class_pixels: Sequence[int]) -> Tensor:
    """Return each class's share of the labelled pixels, [C]."""
    pixels = torch.tensor(class_pixels, dtype=torch.float32)
    return pixels / pixels.sum().clamp(min=1)


class LabeledCriterion(nn.Module):
    """The loss of logits [B, C, h, w] against masks [B, H, W]. It is 0 when no pixel has a label.

        L = sum over pixels of w * CE / sum over pixels of w + dice * Dice loss

    A pixel's weight w is its class's share to the power of -`balance`, or 0 if OHEM drops it. The
    divisor covers all ranks. A mask is judged only among its `known_classes`, so that one made before a
    class was added does not teach that the class is absent.
    """

    class_weights: Tensor  # [256], 0 for IGNORE
    known_classes: Tensor | None = None  # [B, C], of the step's labelled crops

    def __init__(self, settings: LabeledLoss, class_pixels: Sequence[int]) -> None:
        super().__init__()
        self.settings = settings
        shares = class_shares(class_pixels)
        unscaled = shares.clamp(min=RAREST_SHARE) ** -settings.balance
        weights = torch.zeros(IGNORE + 1)
        weights[: len(shares)] = unscaled / (unscaled * shares).sum()  # The mean pixel weighs 1.
        self.register_buffer("class_weights", weights, persistent=False)

    def forward(self, logits: Tensor, mask: Tensor) -> Tensor:
        """Return the loss, with the logits upsampled to the masks."""
        if self.known_classes is not None:
            logits = logits.masked_fill(~self.known_classes[..., None, None], -1e4)
        settings, weights = self.settings, self.class_weights[mask.int()]
        if settings.ohem_threshold is not None:
            is_hard = hard_pixels(logits, mask, threshold=settings.ohem_threshold, keep=settings.ohem_keep)
            weights = weights * is_hard
        total = upsampled_cross_entropy(logits, labels=mask[:, None], weights=weights[:, None])
        loss = total / mean_over_ranks(weights.sum()).clamp(min=1e-3)
        if settings.dice:
            loss = loss + settings.dice * dice_loss(logits, mask)
        return loss


def hard_pixels(logits: Tensor, mask: Tensor, threshold: float, keep: int) -> Tensor:
    """Mine hard examples (OHEM): the pixels at or under the threshold, and at least the `keep` hardest."""
    probability = upsampled_probability(logits, mask).masked_fill_(mask == IGNORE, 1)
    count = max(1, min(keep, mask.numel()))
    hardest = probability.flatten().topk(count, largest=False, sorted=False).values
    return probability <= hardest.max().clamp(min=threshold)


def dice_loss(logits: Tensor, mask: Tensor) -> Tensor:
    """Return the soft Dice loss of logits [B, C, h, w] and masks [B, H, W], at the logits' resolution."""
    labels = resize_nearest(mask, logits.shape[-2:])[:, None]
    one_hot = labels == torch.arange(logits.shape[1], device=mask.device)[:, None, None]
    return soft_dice_loss(logits, one_hot, is_counted=labels != IGNORE)


def soft_dice_loss(logits: Tensor, targets: Tensor, is_counted: Tensor, fewest_cells: int = 1) -> Tensor:
    """Return the Dice loss of logits and targets [B, C, h, w], on the counted cells [B, 1, h, w].

        L = mean over the classes present of 1 - 2 sum(p * y) / (sum(p) + sum(y)), with sums over the batch

    A class is present if its targets, which are 0 on the other cells, sum to `fewest_cells`.
    """
    probabilities = logits.float().softmax(1) * is_counted
    cells = (0, 2, 3)
    overlap = (probabilities * targets).sum(cells)
    predicted, actual = probabilities.sum(cells), targets.sum(cells)
    is_present = actual >= fewest_cells
    per_class = 1 - 2 * overlap / (predicted + actual).clamp(min=1)
    return (per_class * is_present).sum() / is_present.sum().clamp(min=1)
