"""ActiveFT: centres that match the pool's distribution and repel each other, then their nearest images."""

import math
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.acquisition.clustering import (
    centred_directions,
    kmeans_plus_plus,
    nearest,
    representatives,
    rows_per_chunk,
)
from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.base import Selection, Strategy, required
from semiseg.errors import require_positive


def loss_and_gradient(
    features: Tensor, centres: Tensor, frozen: Tensor, covered: Tensor, temperature: float, balance: float
) -> tuple[Tensor, Tensor]:
    """Return ActiveFT's loss, and its gradient at the centres, [B, E].

    With c(i) the centre nearest to feature i, t the temperature and k running over all centres:

        L = mean_i softplus(log balance + log sum_k exp(centre_c(i) . centre_k / t) - f_i . centre_c(i) / t)

    The gradient is written out because autograd would hold several [N, E] and [B, B] tensors.

    Args:
        features: Unit vectors [N, E].
        centres: Unit vectors [B, E].
        frozen: Centres [L, E] that repel the others, but do not move.
        covered: Each feature's squared distance [N] to those. A feature nearer to one of them adds 0.
        temperature: Divides every cosine.
        balance: The weight of the repulsion.
    """
    all_centres = torch.cat([centres, frozen])
    log_partition, repulsion = [], []
    for chunk in centres.split(rows_per_chunk(len(all_centres))):
        logits = chunk @ all_centres.T / temperature
        log_partition.append(logits.logsumexp(1))
        repulsion.append(logits.softmax(1) @ all_centres)

    distances, assignments = nearest(features, centres)
    cosines = 1 - distances / 2
    exponents = math.log(balance) + torch.cat(log_partition)[assignments] - cosines / temperature
    exponents[covered < distances] = -math.inf
    weights = exponents.sigmoid() / (temperature * len(features))

    counts = assignments.bincount(minlength=len(centres))
    by_centre = assignments.argsort(stable=True)
    attraction = F.embedding_bag(
        by_centre,
        features,
        offsets=counts.cumsum(0) - counts,
        mode="sum",
        per_sample_weights=weights[by_centre],
    )
    total_weights = assignments.bincount(weights, minlength=len(centres))
    return F.softplus(exponents).mean(), total_weights[:, None] * torch.cat(repulsion) - attraction


@dataclass(frozen=True)
class ActiveFT(Strategy):
    """ActiveFT (Xie et al., Active Finetuning, arXiv 2303.14382), with the loss of the authors' code.

    It fits `budget` centres to the embeddings [N, E]. Each takes its most similar image, whose score is the
    share of the unlabelled pool that the centre stands for.

    Departures from the paper:

    - Embeddings are centred on the pool's mean.
    - Centres start by greedy k-means++, unless `start` is random as in the paper. That leaves whole
      scenes without one, and the loss does not move them that far.
    - Labelled images are frozen centres, which repel the others and claim the images near them.

    Args:
        steps: Full-batch Adam steps.
        lr: Their learning rate.
        temperature: Divides every cosine.
        balance: The weight of the repulsion.
        start: Where the centres begin.
    """

    needs_model = False
    steps: int = 300
    lr: float = 1e-3
    temperature: float = 0.07
    balance: float = 1.0
    start: Literal["kmeans++", "random"] = "kmeans++"

    def __post_init__(self) -> None:
        require_positive(steps=self.steps, lr=self.lr, temperature=self.temperature, balance=self.balance)

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Fit the centres, and take the image nearest to each."""
        directions = centred_directions(required(descriptors.embeddings, "embedding"))
        unlabeled = descriptors.unlabeled(labeled)
        frozen, features = directions[labeled], directions[unlabeled]
        covered, _ = nearest(features, frozen)
        if self.start == "random":
            start = features[torch.randperm(len(features), generator=generator)[:budget]]
        else:
            start = kmeans_plus_plus(features, covered, budget, generator)
        centres = self.fit_centres(features, start, frozen, covered)
        picks, shares = representatives(features, covered, centres)
        return Selection.best(unlabeled[picks], shares, budget)

    def fit_centres(self, features: Tensor, start: Tensor, frozen: Tensor, covered: Tensor) -> Tensor:
        """Return the unit centres [B, E] after full-batch Adam from `start`."""
        free_vectors = start.clone().requires_grad_()
        optimiser = torch.optim.Adam([free_vectors], lr=self.lr)
        for _ in range(self.steps):
            centres = F.normalize(free_vectors, dim=1)
            _, gradient = loss_and_gradient(
                features,
                centres.detach(),
                frozen,
                covered,
                temperature=self.temperature,
                balance=self.balance,
            )
            optimiser.zero_grad()
            centres.backward(gradient)
            optimiser.step()
        return F.normalize(free_vectors.detach(), dim=1)
