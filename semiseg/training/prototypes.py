"""Self-rectification of pseudo-labels by class prototypes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.runtime.distributed import sum_over_ranks

FEWEST_CELLS = 10
"""A class with fewer cells than this in a batch does not move its prototype."""


class Prototypes(nn.Module):
    """A running mean feature per class, as in ProDA (Zhang et al., 2021).

    Features and prototypes have unit length, so that one temperature suits any network.
    """

    means: Tensor  # [C, D]
    known: Tensor  # [C], whether the class has been seen

    def __init__(self, classes: int, width: int, temperature: float = 0.1, momentum: float = 0.99) -> None:
        super().__init__()
        self.temperature, self.momentum = temperature, momentum
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("known", torch.zeros(classes, dtype=torch.bool))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Learn from features [B, D, h, w] and labels [B, h, w] on all ranks, skipping IGNORE."""
        with torch.autocast(features.device.type, enabled=False):
            cells = _unit_cells(features).flatten(0, 2)  # [N, D]
            classes = torch.arange(len(self.means), device=labels.device)
            one_hot = (classes[:, None] == labels.flatten()).float()  # [C, N]
            totals = sum_over_ranks(torch.cat([one_hot @ cells, one_hot.sum(1, keepdim=True)], 1))
        sums, counts = totals[:, :-1], totals[:, -1]
        is_present = counts >= FEWEST_CELLS
        # Only the direction counts, so starting from zeros gives the first batch no more weight than others.
        rate = (1 - self.momentum) * is_present
        self.means.lerp_(F.normalize(sums, dim=1), rate[:, None])
        self.known |= is_present

    @torch.no_grad()
    def rectify(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return logits - |feature - prototype| / temperature, [B, C, h, w].

        A class without a prototype gets the mean distance of the others.
        """
        with torch.autocast(features.device.type, enabled=False):
            cosines = _unit_cells(features) @ F.normalize(self.means, dim=1).T  # [B, h, w, C]
        distances = (2 - 2 * cosines).clamp(min=0).sqrt()
        mean_distance = (distances * self.known).sum(-1, keepdim=True) / self.known.sum().clamp(min=1)
        distances = torch.where(self.known, distances, mean_distance)
        return logits.float() - distances.permute(0, 3, 1, 2) / self.temperature


def _unit_cells(features: Tensor) -> Tensor:
    return F.normalize(features.float().permute(0, 2, 3, 1), dim=-1)
