"""Measuring many files in threads, and remembering the results in the disk cache."""

import json
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from tqdm import tqdm

from semiseg.errors import UserError
from semiseg.io.cache import DiskCache
from semiseg.io.files import JsonObject, file_digest, read_json, short_hash
from semiseg.runtime.process import usable_cores

VERSION = 3
"""Part of each cache key. Raise it when a measurement changes."""
CACHE_GB = 4


class Versioned(Protocol):
    """Something other than a file whose measurements can be cached."""

    def name_and_version(self) -> tuple[str, str]:
        """Return a name for the thing, and a text that changes whenever its content does."""


def measure_all[Item: Path | Versioned, Result](
    measure: Callable[[Item], Result], items: Iterable[Item], *, root: Path, title: str
) -> list[Result | UserError]:
    """Return `measure` of each item, or the error that it raised.

    Args:
        measure: Must give what JSON can hold.
        items: A file is measured again when its size or modification time has changed.
        root: The dataset that the items belong to.
        title: Names the progress bar, and with `root` the cache entry.
    """
    if not (items := list(items)):
        return []
    cache = DiskCache("checks", gigabytes=CACHE_GB)
    key = f"{short_hash([VERSION, title, root])}.json"
    cached = _load(cache.get(key))
    fresh = {}

    def measure_once(item: Item) -> Result | UserError:
        try:
            name, version = _name_and_version(item)
            cached_version, result = cached.get(name, (None, None))
            if cached_version != version:
                result = measure(item)
                fresh[name] = version, result
        except OSError as error:
            return UserError(f"Cannot read {error.filename}: {error.strerror}. Replace or remove it.")
        except UserError as error:
            return error
        return result

    with ThreadPoolExecutor(min(8, usable_cores())) as threads:
        in_order = threads.map(measure_once, items)
        results = list(tqdm(in_order, desc=title, total=len(items), leave=False, delay=2))
    if fresh:
        text = json.dumps(cached | fresh)
        with suppress(OSError), cache.put(key, size=len(text)) as path:  # Without it, runs are only slower.
            path.write_text(text)
    return results


def file_digests(root: Path, images: Collection[str]) -> dict[str, str]:
    """Hash each file. An unreadable one keeps its path in place of a digest, and the checks report it."""
    digests = measure_all(
        file_digest, [root / image for image in images], root=root, title="Comparing images"
    )
    pairs = zip(images, digests, strict=True)
    return {image: digest if isinstance(digest, str) else image for image, digest in pairs}


def _load(entry: Path | None) -> JsonObject:
    try:
        return read_json(entry) if entry else {}
    except OSError, ValueError:
        return {}


def _name_and_version(item: Path | Versioned) -> tuple[str, str]:
    if not isinstance(item, Path):
        return item.name_and_version()
    status = item.stat()
    return str(item), f"{status.st_size} {status.st_mtime_ns}"
