"""CDAL's contextual diversity, and k-centre selection under it."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from semiseg.acquisition.descriptors import ClassConfusion, Descriptors
from semiseg.acquisition.k_centre import k_centre_greedy
from semiseg.acquisition.strategies.base import Selection, Strategy, required

PROBABILITY_FLOOR = 1e-12


def kl_factors(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Factor the symmetric KL divergence of distributions [n, C] into two matrices [n, 2C + 2].

    left[i] . right[j] = (p_i . log p_i + p_j . log p_j - p_i . log p_j - p_j . log p_i) / 2
    """
    logs = rows.clamp_min(PROBABILITY_FLOOR).log()
    negative_entropy = (rows * logs).sum(1, keepdim=True)
    ones = torch.ones_like(negative_entropy)
    left = torch.cat([negative_entropy, ones, rows, logs], 1)
    right = torch.cat([ones, negative_entropy, -logs, -rows], 1) / 2
    return left, right


def contextual_distance(
    confusion: ClassConfusion, first: Tensor, second: Tensor, average: bool = False
) -> Tensor:
    """Return the symmetric KL between images [n] and [m], summed or averaged over shared classes, [n, m].

    Images that share no class are infinitely far apart.
    """
    total = confusion.rows.new_zeros(len(first), len(second))
    by_class = zip(confusion.by_class(first), confusion.by_class(second), strict=True)
    for (positions, rows), (other_positions, other_rows) in by_class:
        if len(positions) and len(other_positions):
            left, _ = kl_factors(rows)
            right = left.new_zeros(len(second), left.shape[1])
            _, right[other_positions] = kl_factors(other_rows)
            total.index_add_(0, positions, left @ right.T)
    shared_classes = confusion.shares[first].sign() @ confusion.shares[second].sign().T
    if average:
        total /= shared_classes
    return total.clamp_min_(0).masked_fill_(shared_classes == 0, math.inf)


@dataclass(frozen=True)
class CDALCoreSet(Strategy):
    """CDAL-CS (Agarwal et al., Contextual Diversity for Active Learning, arXiv 2008.05723).

    Greedy k-centre on class confusion [N, C, C]. The score is the distance to the nearest labelled or
    earlier image.

    Departures from the paper:

    - Images with no class in common are infinitely far apart, not at 0, so a wholly novel image comes first.
    - Probabilities are floored at 1e-12.
    - The first pick is random only if nothing is labelled.

    Args:
        average: Average over the shared classes, as the authors' core-set script does. The paper sums.
    """

    average: bool = False

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Take the image farthest from all others so far, `budget` times."""
        confusion = required(descriptors.confusion, "class confusion")
        distance = partial(contextual_distance, confusion, average=self.average)
        return Selection(*k_centre_greedy(distance, len(descriptors), labeled, budget, generator))
