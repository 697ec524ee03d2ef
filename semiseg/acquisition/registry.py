"""Strategies by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.activeft import activeft
from semiseg.acquisition.strategies.base import Selection, Strategy, check_keywords
from semiseg.acquisition.strategies.baselines import coreset, entropy, kmeans, margin, random
from semiseg.acquisition.strategies.cdal_cs import cdal_cs
from semiseg.acquisition.strategies.cdal_rl import cdal_rl
from semiseg.acquisition.strategies.coverage import coverage
from semiseg.acquisition.strategies.revival import revival
from semiseg.errors import UserError

STRATEGIES: dict[str, Strategy] = {
    "coverage": coverage,
    "cdal_cs": cdal_cs,
    "cdal_rl": cdal_rl,
    "activeft": activeft,
    "revival": revival,
    "coreset": coreset,
    "kmeans": kmeans,
    "entropy": entropy,
    "margin": margin,
    "random": random,
}
WITHOUT_MODEL = ("coverage", "activeft", "coreset", "kmeans", "random")


def resolve(strategy: str, has_model: bool) -> str:
    """The name in `STRATEGIES` that `strategy` stands for, with or without a trained model's predictions."""
    if strategy == "auto":
        return "coverage" if has_model else "kmeans"
    if strategy not in STRATEGIES:
        raise UserError(f"Unknown strategy {strategy!r}. Choose from: auto, {', '.join(STRATEGIES)}.")
    if not has_model and strategy not in WITHOUT_MODEL:
        raise UserError(
            f"The strategy {strategy} needs a trained model's predictions. "
            f"Give --ckpt_path, or choose from: auto, {', '.join(WITHOUT_MODEL)}."
        )
    return strategy


def check_options(strategy: str, options: Mapping[str, Any]) -> None:
    """Refuse unknown options and impossible values. `auto` is checked as it resolves with a model."""
    check_keywords(STRATEGIES[resolve(strategy, has_model=True)], options)


def select(
    strategy: str,
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    **options: Any,
) -> Selection:
    """Choose `budget` distinct images outside `labeled`, or all that are left."""
    has_model = strategy != "auto" or descriptors.confusion is not None
    if strategy == "auto" and has_model and descriptors.patches is None:
        strategy = "cdal_cs"  # the caller's own descriptors may hold predictions alone
    return STRATEGIES[resolve(strategy, has_model)](descriptors, labeled, budget, generator, **options)
