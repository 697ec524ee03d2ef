"""One labelling session, whether a person answers on the page or the masks on disk do."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from semiseg.acquisition import Strategy
from semiseg.clicks.answers import Answers
from semiseg.clicks.learner import Fit, Learner, Place
from semiseg.clicks.tokens import TokenSource
from semiseg.datasets.catalog import Catalog
from semiseg.datasets.holdout import uniform_hash
from semiseg.datasets.points import Point, PointLabel
from semiseg.io.files import write_json
from semiseg.runs.folder import read_record
from semiseg.runs.pool import Pool

MOST_IMAGES = 1000
"""Of a larger pool, a seeded sample is asked about, and shown."""
MOST_MASKS = 24
HELD_OUT_EVERY = 10
"""Without a validation set, one in this many images and questions is drawn at random, for the score."""
ANSWERS_PER_FIT = 25


class Session:
    """Asks questions from a queue, which `work` keeps filling. Hold `lock` around any other use.

    Args:
        catalog: The data, with the run's points.
        pool: The run's record.
        source: Encodes the images.
        strategy: Chooses the points.
    """

    def __init__(self, catalog: Catalog, pool: Pool, source: TokenSource, strategy: Strategy) -> None:
        self.lock = threading.Lock()
        self.run, self.source = pool.run, source
        samples = (*catalog.labeled, *catalog.val)
        with_points = {sample.path for sample in samples if isinstance(sample.label, PointLabel)}
        masks = {
            split: [sample for sample in members if sample.path not in with_points]
            for split, members in (("train", catalog.labeled), ("val", catalog.val))
        }
        ranked = sorted({*catalog.unlabeled, *with_points}, key=lambda path: uniform_hash(source.seed, path))
        self.images = list(dict.fromkeys([*ranked[:MOST_IMAGES], *sorted(with_points)]))
        if not masks["val"] and not pool.run.points.exists():
            unasked = [path for path in self.images if path not in with_points]
            pool.held_out = sorted(unasked[HELD_OUT_EVERY - 1 :: HELD_OUT_EVERY])
        self.held_out = [path for path in self.images if path in set(pool.held_out)]
        self.answers = Answers(pool, fixed_classes=catalog.classes_of_dataset)
        self.learner = Learner(source, strategy, self.held_out)
        self.fit = Fit(questions=[])
        self.fits = 0
        self.fitted_classes: list[str] = []
        """The classes as they were when `fit` was made."""
        self.history: list[list[float]] = (
            read_record(self.run.clicks)["scores"] if self.run.clicks.exists() else []
        )
        """Answers, mIoU, and its interval, at each fit that had a score."""

        def add_masks(split: str) -> list[Callable[[], None]]:
            chosen = masks[split][:: 1 + len(masks[split]) // (MOST_MASKS + 1)]
            return [partial(self.learner.add_mask, sample, catalog.classes, split) for sample in chosen]

        add_images = [partial(self.learner.add_image, path) for path in self.images]
        in_turn = zip_longest(add_images[::2], add_images[1::2], add_masks("train"), add_masks("val"))
        self._to_encode = deque(job for jobs in in_turn for job in jobs if job)
        self._queue: deque[Place] = deque()
        self._shown: Place | None = None
        self._fitted_version, self._fitted_images = -ANSWERS_PER_FIT, 0

    @property
    def is_encoding(self) -> bool:
        """Whether images are still waiting for the encoder."""
        return bool(self._to_encode)

    def upcoming(self, count: int) -> list[Place]:
        """Return the point to ask about now, and the likely next ones. The first stays until answered."""
        answered = {point[:3] for point in self.answers.points}
        self._queue = deque(place for place in self._queue if place not in answered and place != self._shown)
        if self._shown is None or self._shown in answered:
            self._shown = self._random_point(answered) or (self._queue.popleft() if self._queue else None)
        return [self._shown, *self._queue][:count] if self._shown else []

    def undo(self) -> Point | None:
        """Take back the latest answer, and ask about its point again."""
        point = self.answers.undo()
        if point and point.path in self.images:
            self._queue.extendleft([self._shown] if self._shown else [])
            self._shown = (point.path, point.x, point.y)
        return point

    @property
    def is_outdated(self) -> bool:
        """Whether the answers have changed enough for a new fit, which will bring new questions."""
        changes = self.answers.version - self._fitted_version
        return changes >= ANSWERS_PER_FIT or self.fitted_classes != self.answers.classes

    def work(self) -> bool:
        """Do one slow thing without the lock: learn anew if that is due, or else encode an image.

        Returns:
            False if there was nothing to do.
        """
        has_doubled = len(self.learner.candidates) >= max(2, 2 * self._fitted_images)
        has_all = not self._to_encode and len(self.learner.candidates) > self._fitted_images
        if has_doubled or has_all or (self._fitted_images and self.is_outdated):
            self.refit()
        elif self._to_encode:
            self._to_encode.popleft()()
        else:
            return False
        return True

    def encode_all(self) -> None:
        """Encode every image now."""
        while self._to_encode:
            self._to_encode.popleft()()

    def refit(self) -> None:
        """Learn from the answers so far, and replace the queue."""
        with self.lock:
            version, classes = self.answers.version, list(self.answers.classes)
            answers = {
                (each.path, each.x, each.y): self.answers.index_of(each) for each in self.answers.points
            }
        # Twice as many as a fit lasts for, so that the queue does not run out during the next one.
        fit = self.learner.fit(answers, classes, budget=2 * ANSWERS_PER_FIT)
        with self.lock:
            self.fit, self.fitted_classes, self._queue = fit, classes, deque(fit.questions)
            self.fits += 1
            self._fitted_version, self._fitted_images = version, len(self.learner.candidates)
            if fit.score:
                earlier = [entry for entry in self.history if entry[0] < len(answers)]
                self.history = [*earlier, [len(answers), fit.score.miou, fit.score.low, fit.score.high]]
                write_json(self.run.clicks, {"scores": self.history})

    def _random_point(self, answered: set[Place]) -> Place | None:
        """Every tenth question is a point that no model chose, on an image that none learns from."""
        ready: Sequence[str] = [path for path in self.held_out if path in self.learner.candidates]
        held_out = set(self.held_out)
        asked = sum(path in held_out for path, _, _ in answered)
        if not ready or asked >= (len(answered) + 1) // HELD_OUT_EVERY:
            return None
        path = ready[asked % len(ready)]
        places = ((path, x, y) for x, y in self.learner.candidates[path].pixels.tolist())
        return next((place for place in places if place not in answered), None)
