"""CDAL's contextual diversity, and k-centre selection under it."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from semiseg.acquisition.descriptors import Confusion, Descriptors
from semiseg.acquisition.k_centre import farthest_first
from semiseg.acquisition.strategies.base import Selection, need, strategy

PROBABILITY_FLOOR = 1e-12


def kl_factors(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Matrices `[n, 2C + 2]` with `left[i] @ right[j]` the symmetric KL divergence of rows i and j."""
    logs = rows.clamp_min(PROBABILITY_FLOOR).log()
    own = (rows * logs).sum(1, keepdim=True)
    ones = torch.ones_like(own)
    return torch.cat([own, ones, rows, logs], 1), torch.cat([ones, own, -logs, -rows], 1) / 2


def contextual_distance(confusion: Confusion, first: Tensor, second: Tensor, average: bool = False) -> Tensor:
    """Symmetric KL between images `[n]` and `[m]`, summed or averaged over shared classes, as `[n, m]`.

    Images that share no class are infinitely far apart.
    """
    total = confusion.rows.new_zeros(len(first), len(second))
    for (holders, rows), (other_holders, other_rows) in zip(
        confusion.by_class(first), confusion.by_class(second), strict=True
    ):
        if len(holders) and len(other_holders):
            left = kl_factors(rows)[0]
            right = left.new_zeros(len(second), left.shape[1])
            right[other_holders] = kl_factors(other_rows)[1]
            total.index_add_(0, holders, left @ right.T)
    shared = confusion.shares[first].sign() @ confusion.shares[second].sign().T
    if average:
        total /= shared
    return total.clamp_min_(0).masked_fill_(shared == 0, math.inf)


@strategy
def cdal_cs(
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    *,
    average: bool = False,
) -> Selection:
    """CDAL-CS (Agarwal et al., Contextual Diversity for Active Learning, arXiv 2008.05723).

    Greedy k-centre on class confusion `[N, C, C]`, of which only the present rows are stored. The score is
    the distance to the nearest labelled or earlier image. `average` divides a distance by the number of
    shared classes, as the authors' core-set script does; the paper sums.

    Departures: images with no class in common are infinitely far apart, not at 0, so a wholly novel image
    comes first; probabilities are floored at 1e-12; the first pick is random only if nothing is labelled.
    """
    confusion = need(descriptors.confusion, "class confusion")

    def distance(first: Tensor, second: Tensor) -> Tensor:
        return contextual_distance(confusion, first, second, average)

    return farthest_first(distance, len(descriptors), labeled, budget, generator)
