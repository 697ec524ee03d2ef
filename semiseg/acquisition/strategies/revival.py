"""REVIVAL: the images whose graph-propagated labels a small perturbation changes most."""

import logging
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.graph import GraphNetwork, nearest_neighbours, normalised_adjacency
from semiseg.acquisition.strategies.activeft import activeft
from semiseg.acquisition.strategies.base import Selection, need, sample_pool, strategy

log = logging.getLogger(__name__)


def adversarial_scores(
    network: Callable[[Tensor], Tensor],
    vectors: Tensor,
    movable: Tensor,
    generator: torch.Generator,
    *,
    epsilon: float,
    xi: float,
) -> Tensor:
    """Each node's KL divergence `[n]` when all `movable [n]` nodes take a worst step of length `epsilon`.

    The direction comes from one power iteration, probed at length `xi`.
    """
    clean = network(vectors).log_softmax(1)

    def divergence(step: Tensor) -> Tensor:
        moved = network(vectors + step * movable[:, None]).log_softmax(1)
        return F.kl_div(moved, clean, reduction="none", log_target=True).sum(1)

    probe = xi * F.normalize(torch.randn(vectors.shape, generator=generator, dtype=vectors.dtype), dim=1)
    (gradient,) = torch.autograd.grad(divergence(probe.requires_grad_())[movable].sum(), probe)
    return divergence(epsilon * F.normalize(gradient, dim=1, eps=1e-20))


@strategy
def revival(
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    *,
    neighbours: int = 20,
    hidden: int = 128,
    steps: int = 200,
    lr: float = 1e-2,
    weight_decay: float = 5e-4,
    epsilon: float = 0.1,
    xi: float = 0.01,
    shortlist: int = 4,
    max_pool: int = 40_000,
) -> Selection:
    """REVIVAL (Guo et al., Semi-Supervised Active Learning for Semi-Supervised Models, ICCV 2021).

    A graph network learns the labelled regions' histograms `[R, C]` from region vectors `[R, D]`. Of the
    `shortlist * budget` images with the least stable virtual labels, those with the highest entropy are
    chosen; that entropy is the score. No code was published, so this is a reconstruction.

    Departures: a node is one predicted class of one image, and an image averages its nodes; neighbours are
    approximate above 30,000 nodes; a pool above `max_pool` is sampled; with no mask yet, ActiveFT chooses.
    """
    regions = need(descriptors.regions, "region vectors")
    is_labeled = torch.isin(regions.images, torch.tensor(labeled, dtype=torch.long))
    has_target = is_labeled & regions.histograms.any(1)
    if not has_target.any():
        log.warning("REVIVAL has no labelled pixels to learn from, so ActiveFT chooses this batch.")
        return activeft(descriptors, labeled, budget, generator)
    free = sample_pool(descriptors.unlabeled(labeled), max(max_pool, budget), generator)
    kept = is_labeled | torch.isin(regions.images, free)
    vectors, images, targets = regions.vectors[kept], regions.images[kept], regions.histograms[has_target]
    has_target = has_target[kept]

    edges = nearest_neighbours(vectors, min(neighbours, len(vectors) - 1), generator)
    network = GraphNetwork(
        normalised_adjacency(*edges), vectors.shape[1], hidden, targets.shape[1], generator
    )
    network.fit(vectors, has_target.nonzero()[:, 0], targets, steps=steps, lr=lr, weight_decay=weight_decay)

    def image_means(values: Tensor) -> Tensor:
        return values.new_zeros(len(descriptors)).scatter_reduce_(
            0, images, values, "mean", include_self=False
        )

    instability = adversarial_scores(network, vectors, ~has_target, generator, epsilon=epsilon, xi=xi)
    entropy = torch.special.entr(network(vectors).softmax(1)).sum(1)
    unstable = torch.tensor(Selection.best(free, image_means(instability)[free], shortlist * budget).indices)
    return Selection.best(unstable, image_means(entropy)[unstable], budget)
