"""CDAL-RL: a Bi-LSTM that learns, by policy gradient, to draw sets with a high reward."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.acquisition.clustering import centred_directions, nearest
from semiseg.acquisition.descriptors import ClassConfusion, Descriptors
from semiseg.acquisition.strategies.base import Selection, Strategy, required, sample_pool
from semiseg.acquisition.strategies.cdal_cs import MIN_SHARE, kl_factors
from semiseg.errors import UserError, require_positive, require_within

log = logging.getLogger(__name__)

WINDOW = 32
MAX_INPUT_WIDTH = 512
MAX_FEATURE_WIDTH = 256
# Pixels are counted as if every image were 100x100, so that the decoder's resolution does not matter.
PIXELS_PER_IMAGE = 10_000
ENOUGH_PIXELS = 500
CALIBRATION_SETS = 32


class Policy(nn.Module):
    """Maps inputs [N, width] to logits [N], reading windows of the pool side by side."""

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
        """Score each image."""
        padding = -len(inputs) % WINDOW
        states, _ = self.lstm(F.pad(inputs, (0, 0, 0, padding)).unflatten(0, (-1, WINDOW)))
        return self.head(states).flatten()[: len(inputs)]


def draw_sets(
    logits: Tensor, budget: int, episodes: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Draw sets [episodes, budget] without replacement, and return each one's log-probability too.

    log p = sum over the draws of (the drawn logit - logsumexp of the logits not drawn before it)
    """
    logits = logits.expand(episodes, -1)
    gumbel = -torch.empty(logits.shape).exponential_(generator=generator).log()
    sets = (logits.detach() + gumbel).topk(budget).indices
    drawn = logits.gather(1, sets)
    never_drawn = logits.scatter(1, sets, -1e30).logsumexp(1, keepdim=True)
    remaining = drawn.flip(1).logcumsumexp(1).flip(1).logaddexp(never_drawn)
    return sets, (drawn - remaining).sum(1)


def diversity_reward(confusion: ClassConfusion, images: Tensor) -> float:
    """Return R_cd, the mean contextual distance over all ordered pairs of a set, in linear time."""
    total = 0.0
    for _, rows in confusion.by_class(images):
        left, right = kl_factors(rows.double())
        total += float(left.sum(0) @ right.sum(0))
    return total / len(images) ** 2


def coverage_reward(features: Tensor, images: Tensor) -> float:
    """Return R_vr = exp(-mean distance from each of the features [N, E] to the nearest one in the set)."""
    squared_distances, _ = nearest(features, features[images])
    return float(torch.exp(-squared_distances.sqrt().mean()))


def balance_reward(confusion: ClassConfusion, images: Tensor) -> float:
    """Return R_sr = mean over classes of min(0, log((1 + the set's pixels of the class) / 500))."""
    pixels = confusion.shares[images].sum(0) * PIXELS_PER_IMAGE
    return float(((1 + pixels) / ENOUGH_PIXELS).log().clamp_max(0).mean())


def policy_inputs(confusion: ClassConfusion, images: Tensor, generator: torch.Generator) -> Tensor:
    """Return standardised confusion tables [n, C * C], projected at random if that is too wide."""
    classes = confusion.shares.shape[1]
    inputs = torch.zeros(len(images), min(classes**2, MAX_INPUT_WIDTH))
    for index, (positions, rows) in enumerate(confusion.by_class(images)):
        table = torch.zeros(len(images), classes).index_copy_(0, positions, rows.float())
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


@dataclass(frozen=True)
class CDALReinforce(Strategy):
    """CDAL-RL (Agarwal et al., Contextual Diversity for Active Learning, arXiv 2008.05723).

    A Bi-LSTM reads class confusion [N, C, C], and is rewarded by `alpha R_cd + (1 - alpha)(R_vr + R_sr)`.
    The best set seen is returned, and the score is the policy's logit. As in the authors' code, labelled
    images are only left out.

    Departures from the paper:

    - An episode draws exactly `budget` images by Gumbel top-k, and is rewarded for that set. The authors'
      reward ignores the draw.
    - Rewards are standardised within a step.
    - `min_share` and `equalise` are ours.
    - R_cd is a mean, R_vr uses centred unit vectors, and R_sr stops rising once a class has enough pixels.
    - The LSTM reads shuffled windows of 32 images, and wide inputs are randomly projected.
    - A pool above `max_pool` is sampled.

    Args:
        diversity: Use R_cd, the mean CDAL distance within the set.
        coverage: Use R_vr, how near each image's embedding, or else its confusion, is to one in the set.
        balance: Use R_sr, a penalty for each class that the set lacks.
        alpha: The weight of R_cd.
        steps: Adam steps.
        episodes: Sets drawn in each step.
        lr: The learning rate.
        hidden: LSTM units in each direction.
        max_pool: A larger pool is randomly sampled to this size.
        min_share: A class counts as present in an image from this share of its pixels.
        equalise: Divide each term by its spread over random sets. Otherwise R_cd, which has no bound,
            drowns the others and the policy seeks outliers.
    """

    diversity: bool = True
    coverage: bool = True
    balance: bool = True
    alpha: float = 0.75
    steps: int = 60
    episodes: int = 8
    lr: float = 1e-3
    hidden: int = 256
    max_pool: int = 20_000
    min_share: float = MIN_SHARE
    equalise: bool = True

    def __post_init__(self) -> None:
        require_within(0, 1, alpha=self.alpha, min_share=self.min_share)
        require_within(2, None, episodes=self.episodes)
        require_positive(steps=self.steps, lr=self.lr, hidden=self.hidden, max_pool=self.max_pool)
        uses_diversity = self.diversity and self.alpha > 0
        uses_the_others = (self.coverage or self.balance) and self.alpha < 1
        if not uses_diversity and not uses_the_others:
            raise UserError(
                "cdal_rl has no reward left. Switch on diversity, coverage or balance, or change alpha."
            )

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Train the policy, and take the best set that it drew."""
        confusion = required(descriptors.confusion, "class confusion").without_specks(self.min_share)
        unlabeled = sample_pool(descriptors.unlabeled(labeled), max(self.max_pool, budget), generator)
        inputs = policy_inputs(confusion, unlabeled, generator)
        embeddings = inputs if descriptors.embeddings is None else descriptors.embeddings[unlabeled].float()
        features = _visual_features(embeddings, generator)

        def terms(positions: Tensor) -> Tensor:
            contextual = diversity_reward(confusion, unlabeled[positions]) if self.diversity else 0.0
            visual = coverage_reward(features, positions) if self.coverage else 0.0
            semantic = balance_reward(confusion, unlabeled[positions]) if self.balance else 0.0
            return torch.tensor([contextual, visual, semantic], dtype=torch.float64)

        weights = torch.tensor([self.alpha, 1 - self.alpha, 1 - self.alpha], dtype=torch.float64)
        if self.equalise:
            sets, _ = draw_sets(torch.zeros(len(unlabeled)), budget, CALIBRATION_SETS, generator)
            spreads = torch.stack([terms(each) for each in sets]).std(0)
            weights /= spreads.where(spreads > 1e-6, 1.0)

        def reward(positions: Tensor) -> float:
            return float(weights @ terms(positions))

        best, logits, rewards = self.train_policy(inputs, reward, budget, generator)
        log.info(f"CDAL-RL's mean reward went from {rewards[0].mean():.4f} to {rewards[-1].mean():.4f}.")
        return Selection.best(unlabeled[best], logits, budget)

    def train_policy(
        self, inputs: Tensor, reward: Callable[[Tensor], float], budget: int, generator: torch.Generator
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run REINFORCE. Return the best set [budget], its last logits, and all rewards [steps, episodes]."""
        policy = Policy(inputs.shape[1], self.hidden, generator)
        optimiser = torch.optim.Adam(policy.parameters(), lr=self.lr, weight_decay=1e-5)
        steps = 1 if budget == len(inputs) else self.steps  # There may be only one set to choose.
        history, best_reward = [], -math.inf
        for _ in range(steps):
            logits = policy(inputs)
            sets, log_probabilities = draw_sets(logits, budget, self.episodes, generator)
            rewards = torch.tensor([reward(each) for each in sets], dtype=torch.float64)
            history.append(rewards)
            if rewards.max() > best_reward:
                best_reward, best = float(rewards.max()), sets[rewards.argmax()]
            advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-12)
            optimiser.zero_grad()
            (-advantages.float() * log_probabilities).mean().backward()
            optimiser.step()
        return best, logits.detach()[best], torch.stack(history)
