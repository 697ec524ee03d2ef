"""Seeds derived from where a draw is used, so that no generator state needs saving."""

import hashlib


def derive_seed(*context: int | str) -> int:
    return int.from_bytes(hashlib.blake2b(repr(context).encode(), digest_size=7).digest())
