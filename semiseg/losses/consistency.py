"""The losses on pseudo-labels. They have no class weights, which would make a teacher's rare classes grow."""

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.networks.upsampling import upsampled_cross_entropy
from semiseg.pseudo_labels import PseudoLabels
from semiseg.runtime.distributed import mean_over_ranks


def consistency_loss(logits: Tensor, *targets: PseudoLabels, threshold: float) -> Tensor:
    """Return FixMatch's loss of logits [B, C, h, w], summed over some sets of labels [B, H, W].

        L = sum over valid pixels of [confidence >= threshold] * CE(logits, label) / number of valid pixels

    The number covers all ranks, so that the gradient does not depend on how a batch is split.
    """
    labels = torch.stack([target.labels for target in targets], dim=1)
    is_accepted = torch.stack([target.accepted(threshold) for target in targets], dim=1)
    valid_pixels = mean_over_ranks(targets[0].valid.sum()).clamp(min=1e-3)
    return upsampled_cross_entropy(logits, labels, weights=is_accepted) / valid_pixels


def soft_consistency_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of logits against soft labels, both [B, C, h, w].

    L = mean over cells of -sum over c of targets_c * log softmax(logits)_c
    """
    return F.cross_entropy(logits.float(), targets)
