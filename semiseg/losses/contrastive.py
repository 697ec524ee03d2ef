"""Class-aware contrastive learning (CCSSL; Yang et al., 2022, arXiv 2203.02261) on feature cells."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg import IGNORE
from semiseg.pseudo_labels import PseudoLabels


@dataclass(frozen=True)
class Contrast:
    """Settings of the contrastive term.

    Args:
        weight: The term's weight.
        gate: Two different cells are positives only if both are at least this confident.
        temperature: Divides the cosine similarities.
        cells: Cells drawn per device and step.
        width: Size of the embeddings.
    """

    weight: float = 0.1
    gate: float = 0.9
    temperature: float = 0.07
    cells: int = 1024
    width: int = 64


def class_aware_contrast(
    first: Tensor, second: Tensor, targets: PseudoLabels, gate: float, temperature: float
) -> Tensor:
    """Return the CCSSL loss of n samples, in two views of unit embeddings [n, D], with `targets` [n].

    For an anchor a of sample i, another embedding b of sample j, confidences q and temperature t:

        w_ab = 1        if i = j
               q_i q_j  if i and j have the same label, and both confidences reach `gate`
               0        otherwise
        L = mean over a of (logsumexp_b(z_a . z_b / t) - sum_b w_ab (z_a . z_b / t) / sum_b w_ab)

    Invalid samples take no part.
    """
    labels, confidence, valid = targets
    with torch.autocast(first.device.type, enabled=False):
        anchors = torch.cat([first, second])  # [2n, D]
        other_views = torch.cat([second, first])
        is_valid = valid.repeat(2)
        is_self = torch.eye(len(anchors), dtype=torch.bool, device=anchors.device)
        similarities = anchors @ anchors.T / temperature  # [2n, 2n]
        log_partition = similarities.masked_fill(is_self | ~is_valid, -1e4).logsumexp(1)

        passes_gate = valid & (confidence >= gate)
        gated_confidence = (confidence * passes_gate).to(first.dtype)
        same_label = labels[:, None] == labels
        pair_weights = (gated_confidence[:, None] * gated_confidence * same_label).fill_diagonal_(0)  # [n, n]
        # Both views of another sample have the same weight, so they are summed first.
        weighted_positives = other_views + (pair_weights @ (first + second)).repeat(2, 1)
        total_weights = (1 + 2 * pair_weights.sum(1)).repeat(2)
        positive_similarity = (anchors * weighted_positives).sum(1) / (temperature * total_weights)
        return ((log_partition - positive_similarity) * is_valid).sum() / is_valid.sum().clamp(min=1)


def balanced_cells(labels: Tensor, valid: Tensor, count: int) -> Tensor:
    """Draw the indices of `count` cells, in equal quotas per class, with unused quota passed on.

    Invalid cells come last, and fill up the count so that shapes do not depend on the data.
    """
    cells = len(labels)
    shuffle = torch.randperm(cells, device=labels.device)
    classes, order = labels.int().masked_fill(~valid, IGNORE)[shuffle].sort(stable=True)
    rank_in_class = torch.arange(cells, device=labels.device) - torch.searchsorted(classes, classes)
    turn = rank_in_class + cells * (classes == IGNORE)
    priority = turn * cells + order  # The random `order` breaks ties between classes.
    drawn = priority.topk(min(count, cells), largest=False).indices
    return shuffle[order[drawn]]


class ContrastiveHead(nn.Module):
    """Projects sampled cells of two aligned views, and gives their weighted contrastive loss."""

    def __init__(self, inputs: int, settings: Contrast) -> None:
        super().__init__()
        self.settings = settings
        self.project = nn.Sequential(nn.Linear(inputs, inputs), nn.ReLU(), nn.Linear(inputs, settings.width))

    def forward(self, features: Tensor, targets: PseudoLabels) -> Tensor:
        """Return the term for features [2B, D, h, w], one view after the other, and targets [B, H, W]."""
        labels, confidence, valid = (field.flatten() for field in targets.resized(features.shape[-2:]))
        drawn = balanced_cells(labels, valid, self.settings.cells)
        cells = features.permute(0, 2, 3, 1).reshape(2, len(labels), -1).index_select(1, drawn)
        first, second = F.normalize(self.project(cells).float(), dim=-1)
        sampled = PseudoLabels(labels[drawn], confidence[drawn], valid[drawn])
        loss = class_aware_contrast(
            first, second, sampled, gate=self.settings.gate, temperature=self.settings.temperature
        )
        return self.settings.weight * loss
