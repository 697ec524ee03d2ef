"""CDAL-RL: a Bi-LSTM that learns, by policy gradient, to draw sets with a high reward."""

import logging
import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.acquisition.clustering import centred_directions
from semiseg.acquisition.descriptors import Confusion, Descriptors
from semiseg.acquisition.rewards import balance_reward, coverage_reward, diversity_reward
from semiseg.acquisition.strategies.base import Selection, need, sample_pool, strategy
from semiseg.errors import UserError

log = logging.getLogger(__name__)

WINDOW = 32
MAX_INPUT_WIDTH = 512
MAX_FEATURE_WIDTH = 256


class Policy(nn.Module):
    """Maps inputs `[N, width]` to logits `[N]`, reading windows of the pool side by side."""

    def __init__(self, width: int, hidden: int, generator: torch.Generator) -> None:
        super().__init__()
        # Built empty and filled from `generator`, which leaves the global random state alone.
        with torch.device("meta"):
            self.lstm = nn.LSTM(width, hidden, batch_first=True, bidirectional=True)
            self.head = nn.Sequential(nn.Linear(2 * hidden, 2 * hidden), nn.Linear(2 * hidden, 1))
        self.to_empty(device="cpu").float()
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -(hidden**-0.5), hidden**-0.5, generator=generator)

    def forward(self, inputs: Tensor) -> Tensor:
        windows = F.pad(inputs, (0, 0, 0, -len(inputs) % WINDOW)).unflatten(0, (-1, WINDOW))
        return self.head(self.lstm(windows)[0]).flatten()[: len(inputs)]


def draw_sets(
    logits: Tensor, budget: int, episodes: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Sets `[episodes, budget]` drawn without replacement, and the log-probability of each in its order."""
    logits = logits.expand(episodes, -1)
    gumbel = -torch.empty(logits.shape).exponential_(generator=generator).log()
    sets = (logits.detach() + gumbel).topk(budget).indices
    drawn = logits.gather(1, sets)
    never_drawn = logits.scatter(1, sets, -1e30).logsumexp(1, keepdim=True)
    remaining = drawn.flip(1).logcumsumexp(1).flip(1).logaddexp(never_drawn)
    return sets, (drawn - remaining).sum(1)


def train_policy(
    inputs: Tensor,
    reward: Callable[[Tensor], float],
    budget: int,
    generator: torch.Generator,
    *,
    steps: int,
    episodes: int,
    lr: float,
    hidden: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """The best set seen `[budget]`, its members' last logits, and every reward `[steps, episodes]`."""
    policy = Policy(inputs.shape[1], hidden, generator)
    optimiser = torch.optim.Adam(policy.parameters(), lr=lr, weight_decay=1e-5)
    history = torch.empty(steps, episodes, dtype=torch.float64)
    best_reward = -math.inf
    for rewards in history:
        logits = policy(inputs)
        sets, log_probabilities = draw_sets(logits, budget, episodes, generator)
        rewards.copy_(rewards.new_tensor([reward(each) for each in sets]))
        if rewards.max() > best_reward:
            best_reward, best = float(rewards.max()), sets[rewards.argmax()]
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-12)
        optimiser.zero_grad()
        (-advantages.float() * log_probabilities).mean().backward()
        optimiser.step()
    return best, logits.detach()[best], history


def policy_inputs(confusion: Confusion, images: Tensor, generator: torch.Generator) -> Tensor:
    """Standardised confusion tables `[n, C * C]`, randomly projected class by class if that is too wide."""
    classes = confusion.shares.shape[1]
    inputs = torch.zeros(len(images), min(classes**2, MAX_INPUT_WIDTH))
    for index, (holders, rows) in enumerate(confusion.by_class(images)):
        table = torch.zeros(len(images), classes).index_copy_(0, holders, rows.float())
        table = (table - table.mean(0)) / (table.std(0, correction=0) + 1e-6)
        if classes**2 <= MAX_INPUT_WIDTH:
            inputs[:, index * classes : (index + 1) * classes] = table
        else:
            inputs.addmm_(table, torch.randn(classes, MAX_INPUT_WIDTH, generator=generator) / classes)
    return inputs


def _visual_features(features: Tensor, generator: torch.Generator) -> Tensor:
    if features.shape[1] > MAX_FEATURE_WIDTH:
        features = features @ torch.randn(features.shape[1], MAX_FEATURE_WIDTH, generator=generator)
    return centred_directions(features)


@strategy
def cdal_rl(
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    *,
    diversity: bool = True,
    coverage: bool = True,
    balance: bool = True,
    alpha: float = 0.75,
    steps: int = 60,
    episodes: int = 8,
    lr: float = 1e-3,
    hidden: int = 256,
    max_pool: int = 20_000,
) -> Selection:
    """CDAL-RL (Agarwal et al., Contextual Diversity for Active Learning, arXiv 2008.05723).

    A Bi-LSTM reads class confusion `[N, C, C]` and is rewarded by `alpha R_cd + (1 - alpha)(R_vr + R_sr)`,
    whose terms `diversity`, `coverage` and `balance` switch. R_vr uses the embeddings `[N, E]`, or without
    them the confusion. The best set seen is returned; the score is the policy's logit. As in the authors'
    code, labelled images are only left out.

    Departures: an episode draws exactly `budget` images by Gumbel top-k and is rewarded for that set (the
    authors' reward ignores the draw); rewards are standardised within a step; R_cd is a mean, R_vr uses
    centred unit vectors, and R_sr stops rising once a class has enough pixels; the LSTM reads shuffled
    windows of 32 images; wide inputs are randomly projected; a pool above `max_pool` is sampled.
    """
    confusion = need(descriptors.confusion, "class confusion")
    if not ((diversity and alpha > 0) or ((coverage or balance) and alpha < 1)):
        raise UserError(
            "cdal_rl has no reward left. Switch on diversity, coverage or balance, or move alpha."
        )
    free = sample_pool(descriptors.unlabeled(labeled), max(max_pool, budget), generator)
    inputs = policy_inputs(confusion, free, generator)
    embeddings = descriptors.embeddings
    features = _visual_features(inputs if embeddings is None else embeddings[free].float(), generator)

    def reward(positions: Tensor) -> float:
        contextual = diversity_reward(confusion, free[positions]) if diversity else 0.0
        visual = coverage_reward(features, positions) if coverage else 0.0
        semantic = balance_reward(confusion, free[positions]) if balance else 0.0
        return alpha * contextual + (1 - alpha) * (visual + semantic)

    if budget == len(free):
        steps = 1  # There is only one set to choose.
    best, logits, rewards = train_policy(
        inputs, reward, budget, generator, steps=steps, episodes=episodes, lr=lr, hidden=hidden
    )
    log.info("CDAL-RL's mean reward went from %.4f to %.4f.", rewards[0].mean(), rewards[-1].mean())
    return Selection.best(free[best], logits, budget)
