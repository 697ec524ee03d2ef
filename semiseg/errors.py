"""The errors that semiseg raises on purpose, and helpers for their messages."""

import difflib
import math
import signal
from collections.abc import Collection, Iterable
from itertools import islice


class UserError(Exception):
    """A problem that the user can fix. The message names the file, the value and the remedy."""


class Interrupted(BaseException):
    """A signal stopped training, and the run was saved first.

    Like `KeyboardInterrupt`, it passes through `except Exception`.
    """

    def __init__(self, signal_number: int, step: int) -> None:
        super().__init__(f"Stopped by {signal.Signals(signal_number).name} after saving step {step}.")
        self.signal_number = signal_number


def require_within(low: float, high: float | None, /, **settings: float | None) -> None:
    """Refuse settings outside the closed range from `low` to `high`. Settings that are None pass."""
    for name, value in settings.items():
        if value is None:
            continue
        if high is None and not low <= value:
            raise UserError(f"{name}={value} is out of range. Give a value of at least {low}.")
        if high is not None and not low <= value <= high:
            raise UserError(f"{name}={value} is out of range. Give a value from {low} to {high}.")


def require_positive(**settings: float) -> None:
    """Refuse settings that are not finite numbers above 0."""
    for name, value in settings.items():
        if not 0 < value < math.inf:
            raise UserError(f"{name}={value} is out of range. Give a value above 0.")


def first_few(items: Collection[object], shown: int = 3) -> str:
    """List the first `shown` items for a message, and count the rest."""
    listed = ", ".join(str(item) for item in islice(items, shown))
    listed = listed.encode(errors="backslashreplace").decode()  # A file's name need not be UTF-8.
    return f"{listed} and {len(items) - shown} more" if len(items) > shown else listed


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?" for the known name closest to `name`, or nothing if none is close."""
    closest = difflib.get_close_matches(name, list(known), n=1)
    return f" Did you mean {closest[0]}?" if closest else ""
