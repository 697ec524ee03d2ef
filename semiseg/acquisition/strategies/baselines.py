"""Simple strategies, against which the published ones are measured."""

from dataclasses import dataclass

import torch
from torch import Tensor

from semiseg.acquisition.clustering import kmeans_plus_plus, lloyd, nearest, representatives
from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.k_centre import k_centre_greedy
from semiseg.acquisition.strategies.base import Selection, Strategy, required
from semiseg.errors import require_positive


@dataclass(frozen=True)
class Random(Strategy):
    """A uniform draw. The scores are the random numbers that ranked the images."""

    needs_model = False

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Draw the images."""
        unlabeled = descriptors.unlabeled(labeled)
        scores = torch.rand(len(unlabeled), generator=generator, dtype=torch.float64)
        return Selection.best(unlabeled, scores, budget)


@dataclass(frozen=True)
class Entropy(Strategy):
    """The highest mean pixel entropy, in nats, which is the score."""

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Rank the images by their entropy."""
        unlabeled = descriptors.unlabeled(labeled)
        return Selection.best(unlabeled, required(descriptors.entropy, "mean entropy")[unlabeled], budget)


@dataclass(frozen=True)
class Margin(Strategy):
    """The smallest mean gap between a pixel's two likeliest classes. The score is 1 minus the gap."""

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Rank the images by their margin."""
        unlabeled = descriptors.unlabeled(labeled)
        return Selection.best(unlabeled, 1 - required(descriptors.margin, "mean margin")[unlabeled], budget)


@dataclass(frozen=True)
class CoreSet(Strategy):
    """Core-set (Sener and Savarese, 2018): greedy k-centre on the embeddings, with no integer program.

    The score is the Euclidean distance to the nearest labelled or earlier image.
    """

    needs_model = False

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Take the image farthest from all others so far, `budget` times."""
        embeddings = required(descriptors.embeddings, "embedding")
        # Distances come from products, which lose precision far from the origin.
        mean = embeddings.mean(0)

        def distance(first: Tensor, second: Tensor) -> Tensor:
            return torch.cdist(embeddings[first] - mean, embeddings[second] - mean)

        return Selection(*k_centre_greedy(distance, len(descriptors), labeled, budget, generator))


@dataclass(frozen=True)
class KMeans(Strategy):
    """The images nearest to the k-means centres of the embeddings. Labelled images are fixed centres.

    The score is the share of the unlabelled pool in the image's cluster.

    Args:
        steps: The most iterations of Lloyd's algorithm.
    """

    needs_model = False
    steps: int = 30

    def __post_init__(self) -> None:
        require_positive(steps=self.steps)

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Cluster the pool, and take the image nearest to each centre."""
        embeddings = required(descriptors.embeddings, "embedding")
        unlabeled, mean = descriptors.unlabeled(labeled), embeddings.mean(0)
        points = embeddings[unlabeled].sub_(mean)
        covered, _ = nearest(points, embeddings[labeled] - mean)
        start = kmeans_plus_plus(points, covered, budget, generator)
        centres = lloyd(points, start, steps=self.steps, covered=covered)
        picks, shares = representatives(points, covered, centres)
        return Selection.best(unlabeled[picks], shares, budget)
