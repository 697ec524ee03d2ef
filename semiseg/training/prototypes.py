"""Self-rectification of pseudo-labels by class prototypes."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.runtime.distributed import summed

FEWEST_CELLS = 10


class Prototypes(nn.Module):
    """A running mean feature per class, as in ProDA (Zhang et al., 2021).

    Features and prototypes have unit length, so that one temperature suits any network.
    """

    means: Tensor
    known: Tensor

    def __init__(self, classes: int, width: int, temperature: float = 0.1, momentum: float = 0.99) -> None:
        super().__init__()
        self.temperature, self.momentum = temperature, momentum
        self.register_buffer("means", torch.zeros(classes, width))
        self.register_buffer("known", torch.zeros(classes, dtype=torch.bool))

    @torch.no_grad()
    def update(self, features: Tensor, labels: Tensor) -> None:
        """Learn from features [B, D, h, w] and labels [B, h, w] on all ranks, skipping IGNORE."""
        with torch.autocast(features.device.type, enabled=False):
            cells = _unit_cells(features).flatten(0, 2)
            member = (
                torch.arange(len(self.means), device=labels.device)[:, None] == labels.flatten()
            ).float()
            totals = summed(torch.cat([member @ cells, member.sum(1, keepdim=True)], 1))
        seen = totals[:, -1] >= FEWEST_CELLS
        rate = torch.where(self.known, 1 - self.momentum, 1.0) * seen
        self.means.lerp_(F.normalize(totals[:, :-1], dim=1), rate[:, None])
        self.known |= seen

    @torch.no_grad()
    def rectify(self, features: Tensor, logits: Tensor) -> Tensor:
        """Logits [B, C, h, w] whose softmax is the old one reweighted by closeness to each prototype."""
        with torch.autocast(features.device.type, enabled=False):
            distances = (2 - 2 * _unit_cells(features) @ F.normalize(self.means, dim=1).T).clamp(min=0).sqrt()
        typical = (distances * self.known).sum(-1, keepdim=True) / self.known.sum().clamp(min=1)
        distances = torch.where(self.known, distances, typical)
        return logits.float() - distances.permute(0, 3, 1, 2) / self.temperature


def _unit_cells(features: Tensor) -> Tensor:
    return F.normalize(features.float().permute(0, 2, 3, 1), dim=-1)
