"""The bundled strategies with their default settings, and strategies by name."""

import pkgutil
from collections.abc import Sequence

import torch

from semiseg.acquisition import strategies
from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.base import Selection, Strategy
from semiseg.errors import UserError, did_you_mean
from semiseg.io.parsing import Group, Settings

coverage = strategies.Coverage()
cdal_cs = strategies.CDALCoreSet()
cdal_rl = strategies.CDALReinforce()
activeft = strategies.ActiveFT()
revival = strategies.Revival()
coreset = strategies.CoreSet()
kmeans = strategies.KMeans()
entropy = strategies.Entropy()
margin = strategies.Margin()
diverse_margin = strategies.DiverseMargin()
random = strategies.Random()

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
    "diverse_margin": diverse_margin,
    "random": random,
}
_ANY_STRATEGY = Group("strategy", Strategy, any_subclass=True)  # type: ignore[type-abstract]


def make_strategy(
    strategy: Strategy | str | Settings, options: Settings | None, *, has_model: bool
) -> Strategy:
    """Make a strategy, or say why it cannot be used.

    Args:
        strategy: `auto`, a bundled name, a class path, a `class_path` with `init_args`, or a strategy.
        options: Replace some of its settings.
        has_model: Whether there is a trained model's predictions to choose by.
    """
    if strategy == "auto":
        strategy = coverage if has_model else kmeans
    if isinstance(strategy, str) and strategy not in STRATEGIES:
        made = _import_strategy(strategy).from_options(options or {})
    elif isinstance(strategy, str):
        made = STRATEGIES[strategy].with_options(options or {})
    elif isinstance(strategy, Strategy):
        made = strategy.with_options(options or {})
    else:
        made = _ANY_STRATEGY.instantiate(strategy).with_options(options or {})
    if made.needs_model and not has_model:
        usable = [name for name, each in STRATEGIES.items() if not each.needs_model]
        raise UserError(
            f"The strategy {name_of(made)} needs a trained model's predictions. "
            f"Give --ckpt_path, or choose from: auto, {', '.join(usable)}."
        )
    return made


def name_of(strategy: Strategy) -> str:
    """Return a bundled strategy's short name, or another's class name."""
    names = {type(each): name for name, each in STRATEGIES.items()}
    return names.get(type(strategy), type(strategy).__name__)


def _import_strategy(path: str) -> type[Strategy]:
    if "." not in path:
        raise UserError(
            f"Unknown strategy {path!r}.{did_you_mean(path, STRATEGIES)} "
            f"Choose from auto, {', '.join(STRATEGIES)}, or give a class path."
        )
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"Cannot import the strategy {path}: {error}.") from error
    if not (isinstance(kind, type) and issubclass(kind, Strategy)):
        raise UserError(f"{path} is not a subclass of semiseg.acquisition.Strategy.")
    return kind


def select(
    strategy: Strategy | str,
    descriptors: Descriptors,
    labeled: Sequence[int],
    budget: int,
    generator: torch.Generator,
    **options: object,
) -> Selection:
    """Choose `budget` distinct images outside `labeled`, or all that are left."""
    if strategy == "auto" and descriptors.confusion is None:
        strategy = kmeans
    elif strategy == "auto" and descriptors.patches is None:
        strategy = cdal_cs
    return make_strategy(strategy, options, has_model=True)(descriptors, labeled, budget, generator)
