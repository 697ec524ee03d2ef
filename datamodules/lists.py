"""List files: an image a line, with or without its mask."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path

from semiseg.errors import UserError
from semiseg.images import IMAGE_SUFFIXES

_SUFFIX = "|".join(re.escape(suffix) for suffix in IMAGE_SUFFIXES)
# The first column ends at an image's suffix, so paths may hold spaces and commas.
_COLUMNS = re.compile(
    rf"""["']?(.+?(?:{_SUFFIX}))["']?(?:[\s,;|]+["']?(.+?(?:{_SUFFIX}|\.mat)\b)?.*)?""", re.I
)
_HEADER = re.compile(r"((image|img|mask|label|file|path|name|id|annotation)s?[\W_]*)+", re.I)


def read_lines(path: Path) -> list[tuple[int, str]]:
    """Numbered lines, without blank ones and comments."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    if lines and "\0" in lines[0]:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.")
    stripped = (line.strip().strip(",;\t ") for line in lines)
    return [(number, line) for number, line in enumerate(stripped, 1) if line.strip('",;') and line[0] != "#"]


def read_list(path: Path) -> list[tuple[int, str, str | None]]:
    """The line number, image and mask of each entry, as they are written."""
    rows = []
    for position, (number, line) in enumerate(read_lines(path)):
        if columns := _COLUMNS.fullmatch(line):
            rows.append((number, columns[1], columns[2]))
        elif position or not _HEADER.fullmatch(line.strip('"')):
            rows.append((number, line.strip('"'), None))
    return rows


def _fold(path: str) -> str:
    return unicodedata.normalize("NFC", path).casefold()


class FileIndex:
    """Finds the file that a list means, however the path is spelled."""

    def __init__(self, root: Path, paths: Collection[str], by_name: bool = False) -> None:
        """With `by_name`, a file's name alone identifies it, as it does in the benchmarks."""
        self.root, self.paths, self.by_name = root, paths, by_name

    @cached_property
    def _folded(self) -> dict[str, str]:
        return {_fold(path): path for path in self.paths}

    @cached_property
    def _by_stem(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for folded, path in self._folded.items():
            groups[self._stem(folded.rpartition(".")[0])].append(path)
        return groups

    @staticmethod
    def _stem(path: str) -> str:
        return path.rpartition("/")[2].removesuffix("_leftimg8bit")

    def _spellings(self, path: str) -> Iterable[str]:
        if not re.match(r"/|\w:/", path):
            yield path
            return
        yield os.path.relpath(path, self.root)
        parts = path.split("/")  # An absolute path from another machine.
        yield from ("/".join(parts[start:]) for start in range(1, len(parts)))

    def find(self, written: str) -> list[str]:
        """The files, relative to the root, that `written` may mean."""
        if written in self.paths:
            return [written]
        path = os.path.normpath(written.replace("\\", "/")).replace(os.sep, "/")
        for spelling in self._spellings(path):
            if spelling in self.paths or os.path.isfile(self.root / spelling):
                return [spelling if spelling in self.paths else self._folded.get(_fold(spelling), spelling)]
            if match := self._folded.get(_fold(spelling)):
                return [match]
        folded = _fold(path)
        has_suffix = folded.endswith(IMAGE_SUFFIXES)
        bare = folded.rpartition(".")[0] if has_suffix else folded
        matches = self._by_stem.get(self._stem(bare), [])
        if self.by_name:
            return matches
        # A bare id, or a path that starts inside the image folder.
        matches = [m for m in matches if f"/{_fold(m).rpartition('.')[0]}".endswith(f"/{bare}")]
        return sorted(matches, key=len)[:1] if self._nested(matches, bare) else matches

    @staticmethod
    def _nested(matches: list[str], bare: str) -> bool:
        """Whether the id `1` has one nearest match, as in `images/1.jpg` and `images/a/1.jpg`."""
        folders = sorted((_fold(match).rpartition(bare)[0] for match in matches), key=len)
        return all(folder.startswith(folders[0]) and folder != folders[0] for folder in folders[1:])
