"""ActiveFT: centres that match the pool's distribution and repel each other, then their nearest images."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.acquisition.clustering import (
    centred_directions,
    nearest,
    representatives,
    rows_at_once,
    spread_start,
)
from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.base import Selection, need, strategy


def loss_and_gradient(
    features: Tensor, centres: Tensor, frozen: Tensor, covered: Tensor, temperature: float, balance: float
) -> tuple[Tensor, Tensor]:
    """The loss of unit `features [N, E]`, and its gradient at the unit `centres [B, E]`.

    Features nearer to one of the `frozen [L, E]` centres, at squared distance `covered [N]`, give no gradient
    and add 0. The gradient is written out because autograd would hold several `[N, E]` and `[B, B]` tensors.
    """
    everyone = torch.cat([centres, frozen])
    log_partition, repulsion = [], []
    for chunk in centres.split(rows_at_once(len(everyone))):
        logits = chunk @ everyone.T / temperature
        log_partition.append(logits.logsumexp(1))
        repulsion.append(logits.softmax(1) @ everyone)

    distances, owners = nearest(features, centres)
    similarity = 1 - distances / 2
    excess = math.log(balance) + torch.cat(log_partition)[owners] - similarity / temperature
    excess[covered < distances] = -math.inf
    weights = excess.sigmoid() / (temperature * len(features))

    counts = owners.bincount(minlength=len(centres))
    members = owners.argsort(stable=True)
    attraction = F.embedding_bag(
        members, features, counts.cumsum(0) - counts, mode="sum", per_sample_weights=weights[members]
    )
    mass = owners.bincount(weights, minlength=len(centres))
    return F.softplus(excess).mean(), mass[:, None] * torch.cat(repulsion) - attraction


def optimise_centres(
    features: Tensor,
    start: Tensor,
    frozen: Tensor,
    covered: Tensor,
    *,
    steps: int,
    lr: float,
    temperature: float,
    balance: float,
) -> Tensor:
    """The unit centres `[B, E]` after full-batch Adam from `start`."""
    raw = start.clone().requires_grad_()
    optimiser = torch.optim.Adam([raw], lr=lr)
    for _ in range(steps):
        centres = F.normalize(raw, dim=1)
        _, gradient = loss_and_gradient(features, centres.detach(), frozen, covered, temperature, balance)
        optimiser.zero_grad()
        centres.backward(gradient)
        optimiser.step()
    return F.normalize(raw.detach(), dim=1)


@strategy
def activeft(
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    *,
    steps: int = 300,
    lr: float = 1e-3,
    temperature: float = 0.07,
    balance: float = 1.0,
) -> Selection:
    """ActiveFT (Xie et al., Active Finetuning, arXiv 2303.14382), with the loss of the authors' code.

    Fits `budget` centres to the embeddings `[N, E]`. Each takes its most similar image, whose score is the
    share of the unlabelled pool that the centre stands for.

    Departures: embeddings are centred on the pool's mean; centres start by greedy k-means++, since a random
    start leaves whole scenes without one and the loss does not move them that far; labelled images are
    frozen centres, which repel the others and claim the images near them.
    """
    features = centred_directions(need(descriptors.embeddings, "embedding"))
    free = descriptors.unlabeled(labeled)
    frozen, features = features[list(labeled)], features[free]
    covered, _ = nearest(features, frozen)
    start = spread_start(features, covered, budget, generator)
    centres = optimise_centres(
        features, start, frozen, covered, steps=steps, lr=lr, temperature=temperature, balance=balance
    )
    picks, shares = representatives(features, covered, centres)
    return Selection.best(free[picks], shares, budget)
