"""The quick model behind the questions: it learns the answers, scores itself, and chooses the next points."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.acquisition.descriptors import ClassConfusion, Descriptors, Regions
from semiseg.acquisition.strategies import KMeans, Random
from semiseg.acquisition.strategies.base import Strategy
from semiseg.clicks.tokens import Candidates, TokenSource
from semiseg.datasets.samples import Sample
from semiseg.errors import UserError
from semiseg.training.linear_probe import LinearProbe, Whitening, labeled_tokens
from semiseg.training.metrics import mean_iou, miou_interval

Place = tuple[str, int, int]
"""An image's path, and a pixel's x and y."""
FIRST_ANSWERS = 100
"""Until there are this many, and two classes among them, questions are spread over the pool by k-means."""
MOST_CANDIDATES = 60_000
FOLDS = 5
log = logging.getLogger(__name__)


class Score(NamedTuple):
    """The mIoU on some random points, with its 90% interval."""

    miou: float
    low: float
    high: float
    points: int


@dataclass
class Fit:
    """What one round of learning gives."""

    questions: list[Place]
    model: tuple[Whitening, LinearProbe] | None = None
    score: Score | None = None
    doubts: dict[Place, float] = field(default_factory=dict)
    """For each answer, one minus the probability that a model without it gives to its class."""


class Learner:
    """Holds the candidates of the images that have been encoded. One thread at a time may use it."""

    def __init__(self, source: TokenSource, strategy: Strategy, held_out: Sequence[str]) -> None:
        self.source, self.strategy, self.held_out = source, strategy, set(held_out)
        self.candidates: dict[str, Candidates] = {}
        self._tokens: dict[Place, Tensor] = {}
        self._from_masks: dict[str, list[tuple[Tensor, list[str]]]] = {"train": [], "val": []}
        self._whitening: Whitening | None = None
        self._whitened_at = 0
        self._features: dict[str, Tensor] = {}

    def add_image(self, path: str) -> None:
        """Encode a pool image. One that cannot be read is named and left out."""
        try:
            self.candidates[path] = self.source.candidates(path, self.source.grid(path))
        except UserError as error:
            log.warning(f"Skipping {path}: {error}")

    def add_mask(self, sample: Sample, classes: Sequence[str], split: str) -> None:
        """Take points from a mask: a few of each class to learn from, or random ones to score on."""
        grid, mask = self.source.grid(sample.path), torch.from_numpy(sample.read_mask())
        if split == "train":
            generator = self.source.generator(sample.path)
            positions, labels = labeled_tokens(mask, grid.tokens.shape[:2], len(classes), generator)
            tokens = grid.tokens.flatten(0, 1)[positions]
        else:
            candidates = self.source.candidates(sample.path, grid)
            labels = mask[candidates.pixels[:, 1], candidates.pixels[:, 0]]
            tokens, labels = candidates.tokens[labels != IGNORE], labels[labels != IGNORE]
        self._from_masks[split].append((tokens, [classes[index] for index in labels.tolist()]))

    def fit(self, answers: Mapping[Place, int], classes: Sequence[str], budget: int) -> Fit:
        """Learn from the answers, each a class index or 255, and choose `budget` new points."""
        paths = [path for path in self.candidates if path not in self.held_out]
        if not paths:
            return Fit(questions=[])
        whitening = self._whiten(paths)
        known = {place: index for place, index in answers.items() if index != IGNORE}
        trained = {place: index for place, index in known.items() if place[0] not in self.held_out}
        scored = {place: index for place, index in known.items() if place[0] in self.held_out}
        features, labels = self._examples(trained, "train", classes, whitening)
        if len(labels.unique()) < 2:
            return Fit(self._choose(paths, answers, budget, learnt=None))

        probe = LinearProbe.fit(features, labels, len(classes))
        is_started = len(labels) >= FIRST_ANSWERS
        questions = self._choose(
            paths, answers, budget, learnt=(probe, features, labels) if is_started else None
        )
        doubts = dict(zip(trained, _held_out_doubts(features, labels, len(classes)).tolist(), strict=False))
        val_features, truth = self._examples(scored, "val", classes, whitening)
        probabilities = probe(val_features).softmax(1)
        doubts |= zip(scored, (1 - probabilities.gather(1, truth[:, None])[:, 0]).tolist(), strict=False)
        return Fit(
            questions, (whitening, probe), _score(probabilities.argmax(1), truth, len(classes)), doubts
        )

    def _whiten(self, paths: Sequence[str]) -> Whitening:
        """Find new axes whenever the images have doubled, and project the candidates of each image once."""
        if self._whitening is None or len(paths) >= 2 * self._whitened_at:
            per_image = max(1, 20_000 // len(paths))
            self._whitening = Whitening.fit(
                torch.cat([self.candidates[path].tokens[:per_image] for path in paths])
            )
            self._whitened_at, self._features = len(paths), {}
        for path in set(paths) - self._features.keys():
            self._features[path] = self._whitening(self.candidates[path].tokens).half()
        return self._whitening

    def _examples(
        self, answers: Mapping[Place, int], split: str, classes: Sequence[str], whitening: Whitening
    ) -> tuple[Tensor, Tensor]:
        """Return the features and labels of some answers, and then of the masks' points."""
        tokens = [
            torch.empty(0, len(whitening.mean)),
            *(self._token(place)[None].float() for place in answers),
        ]
        labels = list(answers.values())
        for its_tokens, names in self._from_masks[split]:
            tokens.append(its_tokens.float())
            labels += [classes.index(name) for name in names]
        return whitening(torch.cat(tokens)), torch.tensor(labels, dtype=torch.long)

    def _token(self, place: Place) -> Tensor:
        if place not in self._tokens:
            path, x, y = place
            candidates = self.candidates.get(path)
            if candidates and len(found := (candidates.pixels == torch.tensor([x, y])).all(1).nonzero()):
                self._tokens[place] = candidates.tokens[found[0, 0]]
            else:
                self._tokens[place] = self.source.grid(path).token_at(x, y)
        return self._tokens[place]

    def _choose(
        self,
        paths: Sequence[str],
        answers: Mapping[Place, int],
        budget: int,
        learnt: tuple[LinearProbe, Tensor, Tensor] | None,
    ) -> list[Place]:
        generator = self.source.generator(len(answers))
        pixels = torch.cat([self.candidates[path].pixels for path in paths])
        images = torch.repeat_interleave(torch.tensor([len(self.candidates[path].pixels) for path in paths]))
        number_of = {path: number for number, path in enumerate(paths)}
        answered = torch.tensor([(number_of.get(path, -1), x, y) for path, x, y in answers]).view(-1, 3)
        is_new = ~torch.isin(_keys(torch.cat([images[:, None], pixels], dim=1)), _keys(answered))
        offered = is_new.nonzero()[:, 0]
        limit = MOST_CANDIDATES if learnt else MOST_CANDIDATES // 6
        offered = offered[torch.randperm(len(offered), generator=generator)[:limit]]
        features = torch.cat([self._features[path] for path in paths])[offered].float()

        strategy = self.strategy
        if learnt:
            descriptors = _describe(features, *learnt)
        else:
            strategy = strategy if isinstance(strategy, Random) else KMeans(steps=10)
            seen = [self._token(place)[None] for place in answers if place[0] not in self.held_out]
            assert self._whitening is not None
            descriptors = Descriptors.from_embeddings(torch.cat([features, *map(self._whitening, seen)]))
        picks = offered[
            strategy(descriptors, range(len(offered), len(descriptors)), budget, generator).indices
        ]
        # Only the first half is asked before the next fit, and rare classes' small clusters would come last.
        picks = picks[torch.randperm(len(picks), generator=generator)]
        return [
            (paths[image], x, y)
            for image, (x, y) in zip(images[picks].tolist(), pixels[picks].tolist(), strict=True)
        ]


def _keys(places: Tensor) -> Tensor:
    return (places[:, 0].long() * 2**20 + places[:, 1].long()) * 2**20 + places[:, 2].long()


def _describe(candidates: Tensor, probe: LinearProbe, answered: Tensor, labels: Tensor) -> Descriptors:
    """Describe points as the strategies know images: each has one predicted class, and is one region."""
    features = torch.cat([candidates, answered])
    probabilities = probe(features).softmax(1)
    (best, runner_up), classes = probabilities.topk(2).values.T, probabilities.shape[1]
    histograms = torch.cat([torch.zeros(len(candidates), classes), F.one_hot(labels, classes).float()])
    return Descriptors(
        size=len(features),
        embeddings=features,
        confusion=ClassConfusion(F.one_hot(probabilities.argmax(1), classes).float(), rows=probabilities),
        entropy=torch.special.entr(probabilities).sum(1),
        margin=best - runner_up,
        regions=Regions(F.normalize(features, dim=1), torch.arange(len(features)), histograms),
    )


def _held_out_doubts(features: Tensor, labels: Tensor, classes: int) -> Tensor:
    """A model that has learnt a wrong answer agrees with it, so each is judged by one that has not."""
    folds, doubts = torch.arange(len(labels)) % FOLDS, torch.zeros(len(labels))
    for fold in folds.unique():
        probe = LinearProbe.fit(features[folds != fold], labels[folds != fold], classes)
        probabilities = probe(features[folds == fold]).softmax(1)
        doubts[folds == fold] = 1 - probabilities.gather(1, labels[folds == fold, None])[:, 0]
    return doubts


def _score(predicted: Tensor, truth: Tensor, classes: int) -> Score | None:
    if not len(truth):
        return None
    confusion = (truth * classes + predicted).bincount(minlength=classes**2).view(classes, classes)
    return Score(mean_iou(confusion), *miou_interval(confusion), points=len(truth))
