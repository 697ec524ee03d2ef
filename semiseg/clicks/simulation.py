"""Answering a session's questions from the masks on disk."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

import numpy as np
from tqdm import tqdm

from semiseg import IGNORE
from semiseg.clicks.session import Session
from semiseg.datasets.names import IGNORE_LABEL
from semiseg.datasets.points import Point
from semiseg.datasets.samples import Sample
from semiseg.runtime.seeding import derive_seed


def simulate_answers(
    session: Session, masks: Mapping[str, Sample], classes: Sequence[str], clicks: int, error_rate: float
) -> None:
    """Answer until there are `clicks` answers, or no point is left. An unlabelled pixel is "cannot tell"."""

    @lru_cache(maxsize=64)
    def mask_of(path: str) -> np.ndarray:
        return masks[path].read_mask()

    session.encode_all()
    for number in tqdm(range(len(session.answers.points), clicks), desc="Answering", mininterval=1):
        while session.work():
            pass
        if not (upcoming := session.upcoming(1)):
            break
        path, x, y = upcoming[0]
        index = int(mask_of(path)[y, x])
        rng = np.random.default_rng(derive_seed(session.source.seed, "error", number))
        if index != IGNORE and rng.random() < error_rate:
            index = (index + int(rng.integers(1, len(classes)))) % len(classes)
        session.answers.record(Point(path, x, y, IGNORE_LABEL if index == IGNORE else classes[index]))
    session.refit()
