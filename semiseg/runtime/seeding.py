"""Seeds derived from where a draw is used, so that no generator's state needs saving."""

import hashlib
import random

import numpy as np
import torch

from semiseg.errors import require_within


def derive_seed(*context: int | str) -> int:
    """Hash a run's seed with what a draw is for, such as the step."""
    return int.from_bytes(hashlib.blake2b(repr(context).encode(), digest_size=7).digest())


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch."""
    require_within(0, 2**32 - 1, seed_everything=seed)
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
