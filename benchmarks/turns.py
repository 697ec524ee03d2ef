"""Lets processes get ready side by side, which compiling makes worthwhile, and times each of them alone."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

_held: list[IO[str]] = []


@contextmanager
def getting_ready(lock: Path) -> Iterator[None]:
    with lock.open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        _held.append(file)
        try:
            yield
        finally:
            fcntl.flock(_held.pop(), fcntl.LOCK_UN)


def wait_until_alone() -> None:
    """Return once every other process has ended or waits here too."""
    for file in _held:
        fcntl.flock(file, fcntl.LOCK_EX)
