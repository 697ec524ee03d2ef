"""CDAL's contextual diversity, and k-centre selection under it."""

import math
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from semiseg.acquisition.descriptors import ClassConfusion, Descriptors
from semiseg.acquisition.k_centre import k_centre_greedy
from semiseg.acquisition.strategies.base import Selection, Strategy, required
from semiseg.errors import require_within

PROBABILITY_FLOOR = 1e-12
MIN_SHARE = 0.0005
"""A class on fewer of an image's pixels is a few stray cells, whose confusion is noise."""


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
    confusion: ClassConfusion, first: Tensor, second: Tensor, average: bool = False, unshared: float = 0.0
) -> Tensor:
    """Return the symmetric KL between images [n] and [m], summed or averaged over shared classes, [n, m].

    Each class that only one of them has adds `unshared` times the square root of its share. Images that
    share no class are infinitely far apart.
    """
    total = confusion.rows.new_zeros(len(first), len(second))
    by_class = zip(confusion.by_class(first), confusion.by_class(second), strict=True)
    for (positions, rows), (other_positions, other_rows) in by_class:
        if len(positions) and len(other_positions):
            left, _ = kl_factors(rows)
            right = left.new_zeros(len(second), left.shape[1])
            _, right[other_positions] = kl_factors(other_rows)
            total.index_add_(0, positions, left @ right.T)
    in_first, in_second = confusion.shares[first].sign(), confusion.shares[second].sign()
    shared_classes = in_first @ in_second.T
    # Weighed by size, or a class that flickers in and out would set near-copies far apart.
    only_in_first = confusion.shares[first].sqrt() @ (1 - in_second).T
    only_in_second = (1 - in_first) @ confusion.shares[second].sqrt().T
    total += unshared * (only_in_first + only_in_second)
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
    - `min_share` and `unshared` are ours. With both at 0, the distance is the published one.
    - Probabilities are floored at 1e-12.
    - The first pick is random only if nothing is labelled.

    Args:
        average: Average over the shared classes, as the authors' core-set script does. The paper sums.
        min_share: A class counts as present in an image from this share of its pixels.
        unshared: The weight of a class that only one of two images has, times the root of its share.
    """

    average: bool = False
    min_share: float = MIN_SHARE
    unshared: float = 1.0

    def __post_init__(self) -> None:
        require_within(0, 1, min_share=self.min_share)
        require_within(0, None, unshared=self.unshared)

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Take the image farthest from all others so far, `budget` times."""
        confusion = required(descriptors.confusion, "class confusion").without_specks(self.min_share)
        distance = partial(contextual_distance, confusion, average=self.average, unshared=self.unshared)
        return Selection(*k_centre_greedy(distance, len(descriptors), labeled, budget, generator))
