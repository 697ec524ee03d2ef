"""k-means among points [N, E]: where to start the centres, and which points they stand for.

`covered` [N] is always each point's squared distance to the nearest centre that exists already and
cannot move, such as a labelled image.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

TABLE_SIZE = 2**21
"""The entries of a table of products held at once: few enough to stay in the processor's cache."""


class Nearest(NamedTuple):
    """Each point's nearest centre."""

    squared_distances: Tensor
    indices: Tensor


def rows_per_chunk(columns: int) -> int:
    """Return how many rows of a table of this width to compute at once."""
    return max(64, TABLE_SIZE // max(columns, 1))


def centred_directions(embeddings: Tensor) -> Tensor:
    """Return unit vectors from the pool's mean. Uncentred, one domain's images all have cosines near 1."""
    centred = embeddings - embeddings.mean(0)
    return F.normalize(centred, dim=1, out=centred)


def nearest(points: Tensor, centres: Tensor) -> Nearest:
    """Find each point's nearest centre. With no centres, the distances are infinite."""
    distances = points.new_full((len(points),), math.inf)
    indices = torch.zeros(len(points), dtype=torch.long)
    if not len(centres):
        return Nearest(distances, indices)
    centre_norms = centres.square().sum(1)
    step = rows_per_chunk(len(centres))
    for start in range(0, len(points), step):
        rows = slice(start, start + step)
        # |p - c|^2 = |c|^2 - 2 p.c + |p|^2, whose last term is the same for every centre.
        table = torch.addmm(centre_norms, points[rows], centres.T, alpha=-2)
        # NumPy's argmin is vectorised, and several times faster than torch's.
        indices[rows] = torch.from_numpy(table.numpy().argmin(1))
        distances[rows] = table.gather(1, indices[rows, None])[:, 0] + points[rows].norm(dim=1).square()
    return Nearest(distances.clamp_min_(0), indices)


def kmeans_plus_plus(points: Tensor, covered: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """Choose `count` of the points as first centres, by greedy k-means++ on a sample of them."""
    sample = torch.randperm(len(points), generator=generator)[: max(10 * count, 10_000)]
    points = points[sample]
    norms = points.square().sum(1)
    covered = covered[sample].clamp_max(4 * norms.max())
    trials_per_centre = 4 + int(math.log(count))
    chosen = []
    for _ in range(count):
        trials = torch.multinomial(covered + 1e-20, trials_per_centre, replacement=True, generator=generator)
        distances = torch.addmm(norms + norms[trials, None], points[trials], points.T, alpha=-2)
        covered_after = distances.clamp_min_(0).minimum(covered)
        best = covered_after.sum(1).argmin()
        chosen.append(int(trials[best]))
        covered = covered_after[best]
    return points[chosen]


def lloyd(points: Tensor, centres: Tensor, *, steps: int, covered: Tensor | None = None) -> Tensor:
    """Move each centre to the mean of its points, leaving out those that a fixed centre covers better."""
    count, width = centres.shape
    for _ in range(steps):
        distances, assignments = nearest(points, centres)
        if covered is not None:
            assignments[covered < distances] = count  # An extra cluster, which is dropped.
        sums = points.new_zeros(count + 1, width).index_add_(0, assignments, points)[:count]
        sizes = assignments.bincount(minlength=count + 1)[:count, None]
        previous, centres = centres, torch.where(sizes > 0, sums / sizes, centres)
        if torch.equal(previous, centres):
            break
    return centres


def representatives(points: Tensor, covered: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Give each centre in turn its nearest point not yet taken. Return those, and each cluster's share."""
    norms = points.norm(dim=1).square()
    taken = torch.zeros(len(points), dtype=torch.bool)
    picks = []
    for chunk in centres.split(rows_per_chunk(len(points))):
        for distances in torch.addmm(norms, chunk, points.T, alpha=-2):
            picks.append(int(distances.masked_fill_(taken, math.inf).argmin()))
            taken[picks[-1]] = True
    distances, assignments = nearest(points, centres)
    sizes = assignments[distances <= covered].bincount(minlength=len(centres))
    return torch.tensor(picks), sizes / len(points)
