"""The base class of all selection strategies."""

import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import torch
from torch import Tensor

from semiseg.acquisition.descriptors import Descriptors
from semiseg.errors import UserError, did_you_mean
from semiseg.io.files import JsonObject
from semiseg.io.parsing import Group, Settings, class_path, constructor_parameters, init_args

log = logging.getLogger(__name__)


class Selection(NamedTuple):
    """The chosen images in priority order, each with a finite score whose meaning is the strategy's."""

    indices: list[int]
    scores: list[float]

    @classmethod
    def best(cls, images: Tensor, scores: Tensor, budget: int) -> Selection:
        """Take the `budget` images [n] with the highest scores [n]. Ties keep their order."""
        order = scores.argsort(descending=True, stable=True)[:budget]
        return cls(images[order].tolist(), scores[order].tolist())


class Strategy(ABC):
    """A subclass writes `choose`. Its typed constructor arguments are its settings.

    It keeps each argument in an attribute of the same name, as a dataclass does.
    """

    needs_model: ClassVar[bool] = True
    """Whether it reads a trained model's predictions, and not only an encoder's features."""

    @abstractmethod
    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Choose `budget` distinct images outside `labeled`. There are at least that many.

        Args:
            descriptors: What is known of every image, labelled ones included.
            labeled: The indices of the images that have a label or were asked for, ascending.
            budget: How many to choose, at least 1.
            generator: The source of every random draw.
        """

    def __call__(
        self,
        descriptors: Descriptors,
        labeled: Sequence[int],
        budget: int,
        generator: torch.Generator,
        **options: object,
    ) -> Selection:
        """Check the request, `choose`, and check the choice. `options` replace some settings."""
        if options:
            return self.with_options(options)(descriptors, labeled, budget, generator)
        if budget < 0:
            raise UserError(f"The budget is {budget}. Give the number of images to choose.")
        taken = sorted({int(index) for index in labeled})
        if outside := [index for index in taken if not 0 <= index < len(descriptors)]:
            raise UserError(f"Labelled index {outside[0]} is not one of the {len(descriptors)} images.")
        budget = min(budget, len(descriptors) - len(taken))
        if budget == 0:
            return Selection([], [])
        # Some strategies train, and all need full precision, whatever mode the caller is in.
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast("cpu", enabled=False):
            indices, scores = self.choose(descriptors, taken, budget, generator)
        selection = Selection([int(index) for index in indices], [float(score) for score in scores])
        self._check(selection, set(descriptors.unlabeled(taken).tolist()), budget)
        return selection

    @classmethod
    def from_options(cls, options: Settings) -> Self:
        """Make the strategy from settings that are checked against its constructor."""
        known = constructor_parameters(cls)
        for name in options.keys() - known.keys():
            choices = f"Its options are: {', '.join(known)}." if known else "It takes none."
            raise UserError(f"{cls.__name__} has no option {name!r}.{did_you_mean(name, known)} {choices}")
        return Group("options", cls).instantiate(options) if known else cls()

    def with_options(self, options: Settings) -> Self:
        """Return the strategy with some settings replaced."""
        return self.from_options({**init_args(self), **options}) if options else self

    def as_settings(self) -> JsonObject:
        """Describe the strategy as a config would."""
        return {"class_path": class_path(type(self)), "init_args": init_args(self)}

    def _check(self, selection: Selection, unlabeled: set[int], budget: int) -> None:
        name = type(self).__name__
        new_images = unlabeled.intersection(selection.indices)
        if not len(selection.indices) == len(new_images) == budget:
            raise UserError(
                f"{name} returned {len(selection.indices)} images, of which {len(new_images)} are distinct "
                f"and unlabelled. Its `choose` must return {budget} such images."
            )
        if len(selection.scores) != budget or not all(math.isfinite(score) for score in selection.scores):
            raise UserError(f"{name} must return a finite score for each image that it chooses.")


def required[Part](part: Part | None, name: str) -> Part:
    """Return a part of the descriptors that a strategy cannot do without, or say that it is missing."""
    if part is None:
        raise UserError(
            f"This strategy needs each image's {name}, which the descriptors lack. "
            "Add that to them, or choose another strategy."
        )
    return part


def sample_pool(images: Tensor, limit: int, generator: torch.Generator) -> Tensor:
    """Return at most `limit` of the images, shuffled."""
    if len(images) > limit:
        log.warning(f"Choosing among a random {limit} of {len(images)} images. Raise max_pool for more.")
    return images[torch.randperm(len(images), generator=generator)[:limit]]
