"""Bounded caches for results that can be computed again: one on disk, and one in memory."""

import os
import shutil
import uuid
from collections.abc import Hashable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs


class DiskCache:
    """Files or folders by name, under `$SEMISEG_CACHE` or the user's cache folder.

    Args:
        name: The subfolder for this kind of entry.
        gigabytes: The size above which the least recently used entries are dropped.
    """

    def __init__(self, name: str, gigabytes: float) -> None:
        top = os.environ.get("SEMISEG_CACHE") or platformdirs.user_cache_path("semiseg")
        self.folder = Path(top) / name
        self.limit = int(gigabytes * 2**30)

    def get(self, key: str) -> Path | None:
        """Return the entry's path and mark it as used, or return None if there is no such entry."""
        path = self.folder / key
        with suppress(OSError):  # A read-only cache can still be read.
            os.utime(path)
        return path if os.path.exists(path) else None

    @contextmanager
    def put(self, key: str, size: int) -> Iterator[Path]:
        """Yield a path for a new file or folder of about `size` bytes, which then becomes the entry."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self._make_room(size)
        temporary, entry = self.folder / f".{uuid.uuid4().hex}.partial", self.folder / key
        try:
            yield temporary
            try:
                temporary.replace(entry)
            except OSError:
                if not entry.is_dir():  # Otherwise another process stored the same folder first.
                    raise
        finally:
            _remove(temporary)

    def _make_room(self, size: int) -> None:
        if size > _free_bytes.get((self.folder, self.limit), 0):
            # Other processes fill the folder too, so it is measured again after each tenth of the limit.
            reserved = max(self.limit // 10, size)
            self._shrink_to(self.limit - reserved)
            _free_bytes[self.folder, self.limit] = reserved
        _free_bytes[self.folder, self.limit] -= size

    def _shrink_to(self, size: int) -> None:
        entries = []
        for path in self.folder.glob("[!.]*"):
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime_ns, _size_of(path), path))
        kept = 0
        for _, entry_size, path in sorted(entries, reverse=True):
            kept += entry_size
            if kept > size:
                _remove(path)


_free_bytes: dict[tuple[Path, int], int] = {}
"""What this process may still write to a cache's folder before it measures the folder again."""


def _size_of(entry: Path) -> int:
    files = entry.rglob("*") if entry.is_dir() else [entry]
    return sum(file.stat().st_size for file in files)


def _remove(entry: Path) -> None:
    with suppress(OSError):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


class MemoryCache[Value]:
    """Keeps the first values that fit in `gigabytes`.

    Training reads its items in a cycle, where dropping the oldest would drop the next one needed.
    """

    def __init__(self, gigabytes: float) -> None:
        self._values: dict[Hashable, Value] = {}
        self._free_bytes = int(gigabytes * 2**30)

    def get(self, key: Hashable) -> Value | None:
        """Return the value, or None if it was not kept."""
        return self._values.get(key)

    def has_room(self, size: int) -> bool:
        """Tell whether a value of `size` bytes would be kept."""
        return size <= self._free_bytes

    def put(self, key: Hashable, value: Value, size: int) -> None:
        """Keep a value of `size` bytes, if there is room."""
        if self.has_room(size):
            self._free_bytes -= size
            self._values[key] = value
