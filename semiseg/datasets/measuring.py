"""Measures many files in threads, and remembers the results on disk."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol, TypeVar

from tqdm import tqdm

from semiseg.errors import UserError
from semiseg.io.files import cache_dir, read_json, write_json

VERSION = 1
THREADS = min(8, os.cpu_count() or 1)


class Stamped(Protocol):
    def stamp(self) -> tuple[str, str]:
        """A name for the thing, and a text that changes whenever its content does."""


Item = TypeVar("Item", bound=Path | Stamped)


def _stamp(item: Path | Stamped) -> tuple[str, str]:
    if not isinstance(item, Path):
        return item.stamp()
    stat = item.stat()
    return str(item), f"{stat.st_size} {stat.st_mtime_ns}"


def measure_all(
    measure: Callable[[Item], Any], items: Iterable[Item], root: Path, title: str
) -> list[Any | UserError]:
    """`measure` of each item, or the error it raised. Results must be fit for JSON."""
    file = cache_dir("checks") / f"{short_hash([VERSION, title, root])}.json"
    try:
        known = read_json(file)
    except (OSError, ValueError):
        known = {}
    fresh = {}

    def recall(item: Item) -> Any:
        try:
            name, stamp = _stamp(item)
            if name in known and known[name][0] == stamp:
                return known[name][1]
            fresh[name] = (stamp, result := measure(item))
        except OSError as error:
            return UserError(f"Cannot read {error.filename}: {error.strerror}. Replace or remove it.")
        except UserError as error:
            return error
        return result

    items = list(items)
    with ThreadPoolExecutor(THREADS) as threads:
        results = list(tqdm(threads.map(recall, items), title, len(items), leave=False, delay=2))
    if fresh:
        with contextlib.suppress(OSError, UnicodeError):  # Without a cache, the next run is only slower.
            write_json(file, known | fresh)
    return results


def short_hash(parts: Iterable[object]) -> str:
    return hashlib.sha256("\n".join(map(str, parts)).encode(errors="surrogateescape")).hexdigest()[:12]
