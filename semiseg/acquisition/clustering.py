"""Cluster centres among points `[N, E]`: where to start them, and which points they stand for."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

# The entries of a table of products held at once: small enough to stay in the processor's cache.
TABLE_SIZE = 2**21


def rows_at_once(columns: int) -> int:
    return max(64, TABLE_SIZE // max(columns, 1))


def centred_directions(embeddings: Tensor) -> Tensor:
    """Unit vectors from the pool's mean. Without centring, one domain's images all have cosines near 1."""
    centred = embeddings - embeddings.mean(0)
    return F.normalize(centred, dim=1, out=centred)


def nearest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance `[N]` to its nearest centre, infinite with none, and that centre."""
    if not len(centres):
        return points.new_full((len(points),), math.inf), torch.zeros(len(points), dtype=torch.long)
    lengths = centres.square().sum(1)
    distances, owners = points.new_empty(len(points)), torch.empty(len(points), dtype=torch.long)
    step = rows_at_once(len(centres))
    for chunk, distance, owner in zip(
        *(each.split(step) for each in (points, distances, owners)), strict=True
    ):
        table = torch.addmm(lengths, chunk, centres.T, alpha=-2)
        # NumPy's argmin is vectorised, and several times faster than torch's.
        owner.copy_(torch.from_numpy(table.numpy().argmin(1)))
        distance.copy_(table.gather(1, owner[:, None])[:, 0] + chunk.norm(dim=1).square())
    return distances.clamp_min_(0), owners


def spread_start(points: Tensor, covered: Tensor, count: int, generator: torch.Generator) -> Tensor:
    """`count` of the points, by greedy k-means++ on a sample of them.

    `covered [N]` is each point's squared distance to the centres that exist already.
    """
    sample = torch.randperm(len(points), generator=generator)[: max(10 * count, 10_000)]
    points = points[sample]
    lengths = points.square().sum(1)
    covered = covered[sample].clamp_max(4 * lengths.max())
    chosen = []
    for _ in range(count):
        trials = torch.multinomial(covered + 1e-20, 4 + int(math.log(count)), True, generator=generator)
        distances = torch.addmm(lengths + lengths[trials, None], points[trials], points.T, alpha=-2)
        outcomes = distances.clamp_min_(0).minimum(covered)
        best = outcomes.sum(1).argmin()
        chosen.append(int(trials[best]))
        covered = outcomes[best]
    return points[chosen]


def lloyd(points: Tensor, covered: Tensor, centres: Tensor, steps: int) -> Tensor:
    """Move each centre to the mean of its points, leaving out those that a fixed centre covers better."""
    for _ in range(steps):
        distances, owners = nearest(points, centres)
        owners[covered < distances] = len(centres)
        sums = points.new_zeros(len(centres) + 1, points.shape[1]).index_add_(0, owners, points)[:-1]
        counts = owners.bincount(minlength=len(centres) + 1)[:-1, None]
        previous, centres = centres, torch.where(counts > 0, sums / counts, centres)
        if torch.equal(previous, centres):
            break
    return centres


def representatives(points: Tensor, covered: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """Each centre in turn takes its nearest point not yet taken. Also gives its share of the points."""
    lengths = points.norm(dim=1).square()
    taken = torch.zeros(len(points), dtype=torch.bool)
    picks = []
    for chunk in centres.split(rows_at_once(len(points))):
        for distances in torch.addmm(lengths, chunk, points.T, alpha=-2):
            picks.append(int(distances.masked_fill_(taken, math.inf).argmin()))
            taken[picks[-1]] = True
    distances, owners = nearest(points, centres)
    return torch.tensor(picks), owners[distances <= covered].bincount(minlength=len(centres)) / len(points)
