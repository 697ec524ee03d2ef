"""The contract that every strategy shares: its result, and the checks on its arguments."""

import functools
import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from semiseg.acquisition.descriptors import Descriptors
from semiseg.errors import UserError

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """The chosen images in priority order, each with a finite score whose meaning is the strategy's."""

    indices: list[int]
    scores: list[float]

    @classmethod
    def best(cls, images: Tensor, scores: Tensor, budget: int) -> "Selection":
        """The `budget` images with the highest scores. Ties keep their order."""
        order = scores.argsort(descending=True, stable=True)[:budget]
        return cls(images[order].tolist(), scores[order].tolist())


Strategy = Callable[..., Selection]
_Strategy = TypeVar("_Strategy", bound=Strategy)
_Part = TypeVar("_Part")

# Any other number must be positive.
_RANGES = {"alpha": (0, 1), "episodes": (2, math.inf), "weight_decay": (0, math.inf)}


def strategy(function: _Strategy) -> _Strategy:
    """Check a strategy's arguments, so that its body sees distinct labels and a budget it can meet."""

    @functools.wraps(function)
    def checked(
        descriptors: Descriptors,
        labeled: Sequence[int],
        budget: int,
        generator: torch.Generator,
        **options: Any,
    ) -> Selection:
        check_keywords(function, options)
        if budget < 0:
            raise UserError(f"The budget is {budget}. Give the number of images to choose.")
        labeled = sorted({int(index) for index in labeled})
        if outside := [index for index in labeled if not 0 <= index < len(descriptors)]:
            raise UserError(f"Labelled index {outside[0]} is not one of the {len(descriptors)} images.")
        budget = min(budget, len(descriptors) - len(labeled))
        if budget == 0:
            return Selection([], [])
        # Some strategies train, and all need full precision, whatever mode the caller is in.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            return function(descriptors, labeled, budget, generator, **options)

    return cast(_Strategy, checked)


def check_keywords(function: Strategy, options: Mapping[str, Any]) -> None:
    """Refuse options that `function` lacks, and values unlike its defaults."""
    parameters = inspect.signature(function).parameters.values()
    defaults = {each.name: each.default for each in parameters if each.kind is each.KEYWORD_ONLY}
    for name, value in options.items():
        if name not in defaults:
            valid = f"Its options are: {', '.join(defaults)}." if defaults else "It takes none."
            raise UserError(f"The strategy {function.__name__} has no option {name!r}. {valid}")
        if wanted := _unmet_rule(name, value, defaults[name]):
            raise UserError(f"The option {name} of {function.__name__} is {value!r}; it must be {wanted}.")


def _unmet_rule(name: str, value: Any, default: Any) -> str | None:
    if isinstance(default, bool):
        return None if isinstance(value, bool) else "true or false"
    kind, noun = (int, "a whole number") if isinstance(default, int) else (int | float, "a number")
    if isinstance(value, bool) or not isinstance(value, kind) or not math.isfinite(value):
        return noun
    if name not in _RANGES:
        return None if value > 0 else "above 0"
    low, high = _RANGES[name]
    if value < low:
        return f"at least {low}"
    return None if value <= high else f"at most {high}"


def need(part: _Part | None, name: str) -> _Part:
    """A part of the descriptors that the strategy cannot do without."""
    if part is None:
        raise UserError(
            f"This strategy needs each image's {name}, which the descriptors lack. "
            "Add that to them, or choose another strategy."
        )
    return part


def sample_pool(images: Tensor, limit: int, generator: torch.Generator) -> Tensor:
    """At most `limit` of the images, shuffled."""
    if len(images) > limit:
        log.warning("Choosing among a random %d of %d images; raise max_pool for more.", limit, len(images))
    return images[torch.randperm(len(images), generator=generator)[:limit]]
