"""Simple strategies, against which the published ones are measured."""

from collections.abc import Sequence

import torch
from torch import Tensor

from semiseg.acquisition.clustering import lloyd, nearest, representatives, spread_start
from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.k_centre import farthest_first
from semiseg.acquisition.strategies.base import Selection, need, strategy


@strategy
def random(
    descriptors: Descriptors, labeled: Sequence[int], budget: int, generator: torch.Generator
) -> Selection:
    """A uniform draw. The scores are the random numbers that ranked the images."""
    free = descriptors.unlabeled(labeled)
    return Selection.best(free, torch.rand(len(free), generator=generator, dtype=torch.float64), budget)


@strategy
def entropy(
    descriptors: Descriptors, labeled: Sequence[int], budget: int, generator: torch.Generator
) -> Selection:
    """The highest mean pixel entropy `[N]`, in nats, which is the score."""
    free = descriptors.unlabeled(labeled)
    return Selection.best(free, need(descriptors.entropy, "mean entropy")[free], budget)


@strategy
def margin(
    descriptors: Descriptors, labeled: Sequence[int], budget: int, generator: torch.Generator
) -> Selection:
    """The smallest mean gap `[N]` between a pixel's two likeliest classes. The score is 1 minus the gap."""
    free = descriptors.unlabeled(labeled)
    return Selection.best(free, 1 - need(descriptors.margin, "mean margin")[free], budget)


@strategy
def coreset(
    descriptors: Descriptors, labeled: Sequence[int], budget: int, generator: torch.Generator
) -> Selection:
    """Core-set (Sener and Savarese): greedy k-centre on the embeddings `[N, E]`, with no integer program.

    The score is the Euclidean distance to the nearest labelled or earlier image.
    """
    embeddings = need(descriptors.embeddings, "embedding")
    # Distances come from products, which lose precision far from the origin.
    mean = embeddings.mean(0)

    def distance(first: Tensor, second: Tensor) -> Tensor:
        return torch.cdist(embeddings[first] - mean, embeddings[second] - mean)

    return farthest_first(distance, len(descriptors), labeled, budget, generator)


@strategy
def kmeans(
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    *,
    steps: int = 30,
) -> Selection:
    """The images nearest to the k-means centres of the embeddings `[N, E]`; labelled ones are fixed centres.

    The score is the share of the unlabelled pool in the image's cluster.
    """
    embeddings = need(descriptors.embeddings, "embedding")
    free, mean = descriptors.unlabeled(labeled), embeddings.mean(0)
    points = embeddings[free].sub_(mean)
    covered, _ = nearest(points, embeddings[list(labeled)] - mean)
    centres = lloyd(points, covered, spread_start(points, covered, budget, generator), steps)
    picks, shares = representatives(points, covered, centres)
    return Selection.best(free[picks], shares, budget)
