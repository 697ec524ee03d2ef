"""The losses on pseudo-labels. They have no class weights, which would make a teacher's rare classes grow."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.networks.upsampling import upsampled_cross_entropy
from semiseg.pseudo_labels import PseudoLabels
from semiseg.runtime.distributed import mean_over_ranks


def consistency_loss(
    logits: Tensor, *targets: PseudoLabels, threshold: float, weights: Sequence[float] = ()
) -> Tensor:
    """Return FixMatch's loss of logits [B, C, h, w], summed over some sets of labels [B, H, W].

        L = sum over valid pixels of [confidence >= threshold] * CE(logits, label) / number of valid pixels

    The number covers all ranks, so that the gradient does not depend on how a batch is split.
    `weights` multiply each set's loss.
    """
    labels = torch.stack([target.labels for target in targets], dim=1)
    accepted = [target.accepted(threshold) for target in targets]
    if weights:
        accepted = [weight * each for weight, each in zip(weights, accepted, strict=True)]
    valid_pixels = mean_over_ranks(targets[0].valid.sum()).clamp(min=1e-3)
    return upsampled_cross_entropy(logits, labels, weights=torch.stack(accepted, dim=1)) / valid_pixels


def soft_consistency_loss(logits: Tensor, targets: Tensor, valid: Tensor) -> Tensor:
    """Return the loss of logits against soft labels, both [B, C, h, w], which are 0 where they do not count.

        L = sum over cells of CE(logits, targets) / number of valid cells

    The number of `valid` cells [B, h, w] covers all ranks.
    """
    valid_cells = mean_over_ranks(valid.sum()).clamp(min=1e-3)
    return F.cross_entropy(logits.float(), targets, reduction="sum") / valid_cells
