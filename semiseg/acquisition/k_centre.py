"""Greedy k-centre selection under any distance, without a pass over the pool for each pick."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Distance = Callable[[Tensor, Tensor], Tensor]
"""Maps image indices [n] and [m] to distances [n, m], infinite for a pair that cannot be compared."""

BLOCK = 4096
CENTRES_AT_ONCE = 256
SHORTLIST = 256


def k_centre_greedy(
    distance: Distance, size: int, labeled: Sequence[int], budget: int, generator: torch.Generator
) -> tuple[list[int], list[float]]:
    """Repeatedly pick the image farthest from all labelled and picked ones. Return the picks and distances.

    A new centre can only lower an image's distance, so an old value is an upper bound. Only the images
    with the highest bounds are brought up to date, which gives the same picks as the plain loop.
    With no labels the first pick is random. Infinite distances are reported as the largest finite score.
    """
    centres = list(labeled) or [int(torch.randint(size, (), generator=generator))]
    scores = [] if labeled else [math.inf]
    bounds = torch.full((size,), math.inf, dtype=torch.float64)
    bounds[centres] = -math.inf
    centres_seen = torch.zeros(size, dtype=torch.long)

    while len(scores) < budget:
        block = bounds.topk(min(BLOCK, size), sorted=False).indices
        for start in range(int(centres_seen[block].min()), len(centres), CENTRES_AT_ONCE):
            unseen = torch.tensor(centres[start : start + CENTRES_AT_ONCE])
            stale = block[centres_seen[block] < start + len(unseen)]
            bounds[stale] = bounds[stale].minimum(distance(stale, unseen).amin(1))
        centres_seen[block] = len(centres)

        shortlist = block[bounds[block].topk(min(SHORTLIST, size)).indices]
        distances = bounds[shortlist]
        best_outside = float(bounds.index_fill(0, shortlist, -math.inf).max())
        if distances[0] < best_outside:
            continue
        pairwise = distance(shortlist, shortlist)
        while len(scores) < budget and distances.max() >= best_outside:
            best = int(distances.argmax())
            centres.append(int(shortlist[best]))
            scores.append(float(distances[best]))
            distances = distances.minimum(pairwise[best])
            distances[best] = -math.inf
        bounds[shortlist] = distances
        centres_seen[shortlist] = len(centres)

    largest = max(filter(math.isfinite, scores), default=0.0)
    return centres[len(labeled) :], [min(score, largest) for score in scores]
