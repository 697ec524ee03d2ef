"""REVIVAL: the images whose graph-propagated labels a small perturbation changes most."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.activeft import ActiveFT
from semiseg.acquisition.strategies.base import Selection, Strategy, required, sample_pool
from semiseg.acquisition.strategies.graph import GraphNetwork, nearest_neighbours, normalised_adjacency
from semiseg.errors import require_positive, require_within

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
    """Return each node's KL(p(r) || p(r + step)), [n], when all `movable` nodes take their worst step.

    The step has length `epsilon`. Its direction comes from one power iteration, probed at length `xi`.
    """
    clean = network(vectors).log_softmax(1)

    def divergence(step: Tensor) -> Tensor:
        moved = network(vectors + step * movable[:, None]).log_softmax(1)
        return F.kl_div(moved, clean, reduction="none", log_target=True).sum(1)

    probe = xi * F.normalize(torch.randn(vectors.shape, generator=generator, dtype=vectors.dtype), dim=1)
    (gradient,) = torch.autograd.grad(divergence(probe.requires_grad_())[movable].sum(), probe)
    return divergence(epsilon * F.normalize(gradient, dim=1, eps=1e-20))


@dataclass(frozen=True)
class Revival(Strategy):
    """REVIVAL (Guo et al., Semi-Supervised Active Learning for Semi-Supervised Models, ICCV 2021).

    A graph network learns the labelled regions' histograms [R, C] from region vectors [R, D]. Of the
    `shortlist * budget` images with the least stable virtual labels, those with the highest entropy are
    chosen, and that entropy is the score. No code was published, so this is a reconstruction.

    Departures from the paper:

    - A node is one predicted class of one image, and an image averages its nodes.
    - Neighbours are approximate above 30,000 nodes, and a pool above `max_pool` is sampled.
    - With no labelled pixel yet, ActiveFT chooses.

    Args:
        neighbours: Edges sought for each node.
        hidden: The graph network's width.
        steps: Its Adam steps.
        lr: Their learning rate.
        weight_decay: Their weight decay.
        epsilon: The length of the adversarial step.
        xi: The length of the probe that finds its direction.
        shortlist: The entropy chooses among this many times `budget` images.
        max_pool: A larger pool is randomly sampled to this size.
    """

    neighbours: int = 20
    hidden: int = 128
    steps: int = 200
    lr: float = 1e-2
    weight_decay: float = 5e-4
    epsilon: float = 0.1
    xi: float = 0.01
    shortlist: int = 4
    max_pool: int = 40_000

    def __post_init__(self) -> None:
        require_within(0, None, weight_decay=self.weight_decay)
        require_positive(**{name: value for name, value in vars(self).items() if name != "weight_decay"})

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Propagate the labels over the graph, and take the images nearest to its class boundaries."""
        regions = required(descriptors.regions, "region vectors")
        in_labeled_image = torch.isin(regions.images, torch.tensor(labeled, dtype=torch.long))
        has_target = in_labeled_image & regions.histograms.any(1)
        if not has_target.any():
            log.warning("REVIVAL has no labelled pixels to learn from, so ActiveFT chooses this batch.")
            return ActiveFT().choose(descriptors, labeled, budget, generator)
        unlabeled = sample_pool(descriptors.unlabeled(labeled), max(self.max_pool, budget), generator)
        is_node = in_labeled_image | torch.isin(regions.images, unlabeled)
        vectors, images = regions.vectors[is_node], regions.images[is_node]
        targets, has_target = regions.histograms[has_target], has_target[is_node]

        edges = nearest_neighbours(vectors, min(self.neighbours, len(vectors) - 1), generator)
        network = GraphNetwork(
            normalised_adjacency(*edges),
            width=vectors.shape[1],
            hidden=self.hidden,
            classes=targets.shape[1],
            generator=generator,
        )
        labeled_nodes = has_target.nonzero()[:, 0]
        network.fit(
            vectors, labeled_nodes, targets, steps=self.steps, lr=self.lr, weight_decay=self.weight_decay
        )

        def mean_per_image(values: Tensor) -> Tensor:
            means = values.new_zeros(len(descriptors))
            return means.scatter_reduce_(0, images, values, "mean", include_self=False)

        divergence = adversarial_scores(
            network, vectors, ~has_target, generator, epsilon=self.epsilon, xi=self.xi
        )
        entropy = torch.special.entr(network(vectors).softmax(1)).sum(1)
        least_stable = Selection.best(
            unlabeled, mean_per_image(divergence)[unlabeled], self.shortlist * budget
        )
        shortlist = torch.tensor(least_stable.indices)
        return Selection.best(shortlist, mean_per_image(entropy)[shortlist], budget)
