"""Covering the kinds of patch in a pool, so that small things count as much as large ones."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.acquisition.clustering import lloyd, nearest
from semiseg.acquisition.descriptors import Descriptors, Patches
from semiseg.acquisition.strategies.base import Selection, Strategy, required
from semiseg.errors import require_positive

FEWEST_CLUSTERS, MOST_CLUSTERS = 256, 2048
SAMPLE_SIZE = 30_000


@dataclass(frozen=True)
class Coverage(Strategy):
    """Greedily raises the mean, over kinds of patch, of log(1 + the labelled area of that kind / `area`).

    The kinds are k-means clusters of the pool's patches. The score is what an image added to that mean.

    Args:
        kinds_per_image: Clusters for each labelled or chosen image, with 256 to 2,048 in all.
        area: The share of one image from which more of a kind counts less and less.
        candidates: In a larger pool, each pick is the best of a new random sample of this size.
    """

    needs_model = False
    kinds_per_image: int = 10
    area: float = 0.002
    candidates: int = 4096

    def __post_init__(self) -> None:
        require_positive(**vars(self))

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Take the image that adds most coverage, `budget` times."""
        patches = required(descriptors.patches, "patches")
        count = min(max(self.kinds_per_image * (len(labeled) + budget), FEWEST_CLUSTERS), MOST_CLUSTERS)
        clusters = _cluster(patches, count, generator)
        areas = patches.areas / self.area
        covered = torch.zeros(count).index_add_(0, clusters[labeled].flatten(), areas[labeled].flatten())
        areas = _merge_areas(clusters, areas)
        unlabeled, picks, gains = descriptors.unlabeled(labeled), [], []
        for _ in range(budget):
            candidates = unlabeled
            # Looking at a random part of a large pool loses little (Mirzasoleiman et al., 2015).
            if len(unlabeled) > self.candidates:
                candidates = unlabeled[torch.randint(len(unlabeled), (self.candidates,), generator=generator)]
            # log(1 + covered + area) - log(1 + covered)
            gain, best = (areas[candidates] / (1 + covered[clusters[candidates]])).log1p().sum(1).max(0)
            pick = candidates[best]
            covered.index_add_(0, clusters[pick], areas[pick])
            unlabeled = unlabeled[unlabeled != pick]
            picks.append(pick)
            gains.append(gain / count)
        return Selection.best(torch.stack(picks), torch.stack(gains), budget)


def _cluster(patches: Patches, count: int, generator: torch.Generator) -> Tensor:
    """Return the cluster of each group of each image, [N, G]. They are fitted to a sample drawn by area."""
    images = torch.randint(len(patches.areas), (SAMPLE_SIZE,), generator=generator)
    groups = torch.multinomial(patches.areas[images], 1, generator=generator)[:, 0]
    sample = patches.vectors[images, groups].float()
    mean = sample.mean(0)
    sample = F.normalize(sample - mean, dim=1)
    centres = lloyd(sample, sample[:count], steps=10)
    chunks = patches.vectors.flatten(0, 1).split(SAMPLE_SIZE)
    assignments = [nearest(F.normalize(chunk - mean, dim=1), centres).indices for chunk in chunks]
    return torch.cat(assignments).view_as(patches.areas)


def _merge_areas(clusters: Tensor, areas: Tensor) -> Tensor:
    """Move the area of an image's groups of one cluster to the first of them."""
    first = [(chunk[:, :, None] == chunk[:, None]).byte().argmax(2) for chunk in clusters.split(4096)]
    return torch.zeros_like(areas).scatter_add_(1, torch.cat(first), areas)
