"""Log messages, and the words with which the user starts semiseg."""

import io
import logging
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from semiseg.runtime.process import is_first_rank


class _Handler(logging.Handler):
    """Prints above any progress bar. Only the first rank prints what is not a warning."""

    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        if record.levelno >= logging.WARNING:
            tqdm.write(f"warning: {record.getMessage()}", file=sys.stderr)
        elif is_first_rank():
            tqdm.write(record.getMessage(), file=sys.stderr)


@contextmanager
def printing_messages() -> Iterator[None]:
    """Print semiseg's log messages during the block."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logger, handler = logging.getLogger("semiseg"), _Handler()
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate


def python_command() -> list[str]:
    """Return the shortest words that start this Python."""
    return [_shortest(sys.executable)]


def semiseg_command() -> list[str]:
    """Return the words that start semiseg as the user did."""
    script = sys.argv[0]
    if os.path.basename(script) == "train.py":
        return [*python_command(), script]
    return [_shortest(script)] if os.path.basename(script) == "semiseg" else ["semiseg"]


def _shortest(program: str) -> str:
    name = os.path.basename(program)
    return name if shutil.which(name) == program else program
