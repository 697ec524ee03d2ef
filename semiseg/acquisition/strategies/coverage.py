"""Covering the kinds of patch in a pool, so that small things count as much as large ones."""

import math
from collections.abc import Sequence
from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.acquisition.clustering import lloyd, nearest
from semiseg.acquisition.descriptors import Descriptors, Patches
from semiseg.acquisition.strategies.base import Selection, need, strategy

GROUPS = 32
WIDTH = 128
FEWEST_KINDS, MOST_KINDS = 256, 2048
SAMPLE = 30_000


@torch.no_grad()
def group_patches(feature_map: Tensor) -> dict[str, Tensor]:
    """Sum up an encoder map `[D, h, w]` as 32 groups of like cells: `patches [32, 128]` and their `areas`.

    The groups start from cells that are far apart, so that a small object gets one of its own.
    """
    with torch.autocast("cpu", enabled=False):
        cells = F.normalize(feature_map.flatten(1).T.float().cpu(), dim=1) @ _projection(len(feature_map))
        gaps, starts = (cells - cells.mean(0)).square().sum(1), []
        for _ in range(GROUPS):
            starts.append(int(gaps.argmax()))
            gaps = gaps.minimum((cells - cells[starts[-1]]).square_().sum(1))
        centres = lloyd(cells, torch.full_like(gaps, math.inf), cells[starts], steps=3)
        counts = nearest(cells, centres)[1].bincount(minlength=GROUPS)
    return {"patches": centres.half(), "areas": counts / len(cells)}


@lru_cache
def _projection(channels: int) -> Tensor:
    """Fixed orthogonal directions, which keep distances roughly and an image's summary at 8 KB."""
    return torch.nn.init.orthogonal_(torch.empty(channels, WIDTH), generator=torch.Generator().manual_seed(0))


@strategy
def coverage(
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    *,
    kinds_per_image: int = 10,
    area: float = 0.002,
    candidates: int = 4096,
) -> Selection:
    """Greedily raise the mean, over kinds of patch, of log(1 + the labelled area of that kind / `area`).

    The kinds are k-means clusters of the pool's patches. The score is what an image added to that mean.
    """
    patches = need(descriptors.patches, "patches")
    count = min(max(kinds_per_image * (len(labeled) + budget), FEWEST_KINDS), MOST_KINDS)
    kinds = _kinds(patches, count, generator)
    areas = patches.areas / area
    covered = torch.zeros(count).index_add_(0, kinds[list(labeled)].flatten(), areas[list(labeled)].flatten())
    areas = _merged(kinds, areas)
    free, picks, gains = descriptors.unlabeled(labeled), [], []
    for _ in range(budget):
        # Looking at a random part of a large pool loses little (Mirzasoleiman et al., 2015).
        seen = (
            free
            if len(free) <= candidates
            else free[torch.randint(len(free), (candidates,), generator=generator)]
        )
        gain, best = (areas[seen] / (1 + covered[kinds[seen]])).log1p().sum(1).max(0)
        pick = seen[best]
        covered.index_add_(0, kinds[pick], areas[pick])
        free = free[free != pick]
        picks.append(pick)
        gains.append(gain / count)
    return Selection.best(torch.stack(picks), torch.stack(gains), budget)


def _kinds(patches: Patches, count: int, generator: torch.Generator) -> Tensor:
    """The cluster of each group of each image, `[N, G]`. Clusters are fitted to a sample drawn by area."""
    images = torch.randint(len(patches.areas), (SAMPLE,), generator=generator)
    groups = torch.multinomial(patches.areas[images], 1, generator=generator)[:, 0]
    sample, vectors = patches.vectors[images, groups].float(), patches.vectors.flatten(0, 1)
    mean = sample.mean(0)
    sample = F.normalize(sample - mean, dim=1)
    centres = lloyd(sample, torch.full((len(sample),), math.inf), sample[:count], steps=10)
    owners = [nearest(F.normalize(part - mean, dim=1), centres)[1] for part in vectors.split(SAMPLE)]
    return torch.cat(owners).view_as(patches.areas)


def _merged(kinds: Tensor, areas: Tensor) -> Tensor:
    """Move the area of an image's groups of one kind to the first of them."""
    first = [(part[:, :, None] == part[:, None]).byte().argmax(2) for part in kinds.split(4096)]
    return torch.zeros_like(areas).scatter_add_(1, torch.cat(first), areas)
