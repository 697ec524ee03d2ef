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
    """The CCSSL loss of n samples, in two views of unit embeddings [n, D], with `targets` of shape [n].

    A sample's other view is a positive of weight 1. Both views of another sample of its class are
    positives weighted by the product of the confidences. Invalid samples take no part.
    """
    labels, confidence, valid = targets
    with torch.autocast(first.device.type, enabled=False):
        views, other_views = torch.cat([first, second]), torch.cat([second, first])
        both_valid = valid.repeat(2)
        excluded = torch.eye(len(views), dtype=torch.bool, device=views.device) | ~both_valid
        spread = (views @ views.T / temperature).masked_fill(excluded, -1e4).logsumexp(1)

        trust = (confidence * (valid & (confidence >= gate))).to(first.dtype)
        pair_weights = (trust[:, None] * trust * (labels[:, None] == labels)).fill_diagonal_(0)
        positives = other_views + (pair_weights @ (first + second)).repeat(2, 1)
        pull = (views * positives).sum(1) / (temperature * (1 + 2 * pair_weights.sum(1)).repeat(2))
        return ((spread - pull) * both_valid).sum() / both_valid.sum().clamp(min=1)


def balanced_cells(labels: Tensor, valid: Tensor, count: int) -> Tensor:
    """Indices of `count` random cells, in equal quotas per class, with unused quota passed on.

    Invalid cells come last, and fill up the count so that shapes do not depend on the data.
    """
    shuffle = torch.randperm(len(labels), device=labels.device)
    classes, order = labels.int().masked_fill(~valid, IGNORE)[shuffle].sort(stable=True)
    turn = torch.arange(len(labels), device=labels.device) - torch.searchsorted(classes, classes)
    # Each class takes its turn in random order; `order` breaks ties between classes.
    priority = (turn + len(labels) * (classes == IGNORE)) * len(labels) + order
    return shuffle[order[priority.topk(min(count, len(labels)), largest=False).indices]]


class ContrastiveHead(nn.Module):
    """Projects sampled cells of two aligned views, and gives their weighted contrastive loss."""

    def __init__(self, inputs: int, settings: Contrast) -> None:
        super().__init__()
        self.settings = settings
        self.project = nn.Sequential(nn.Linear(inputs, inputs), nn.ReLU(), nn.Linear(inputs, settings.width))

    def forward(self, features: Tensor, targets: PseudoLabels) -> Tensor:
        """`features` is [2B, D, h, w], one view after the other; `targets` is [B, H, W]."""
        labels, confidence, valid = (field.flatten() for field in targets.resized(features.shape[-2:]))
        drawn = balanced_cells(labels, valid, self.settings.cells)
        cells = features.permute(0, 2, 3, 1).reshape(2, len(labels), -1).index_select(1, drawn)
        first, second = F.normalize(self.project(cells).float(), dim=-1)
        sampled = PseudoLabels(labels[drawn], confidence[drawn], valid[drawn])
        loss = class_aware_contrast(first, second, sampled, self.settings.gate, self.settings.temperature)
        return self.settings.weight * loss
