"""List files: an image a line, with or without its mask."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath

from semiseg.errors import UserError
from semiseg.io.images import IMAGE_SUFFIXES

MOST_NAMESAKES = 50
"""Keeps the search linear when thousands of files share a name."""
_SUFFIX = "|".join(re.escape(suffix) for suffix in IMAGE_SUFFIXES)
# The first column ends at an image's suffix, so paths may hold spaces and commas.
_COLUMNS = re.compile(
    rf"""["']?(.+?(?:{_SUFFIX}))["']?(?:[\s,;|]+["']?(.+?(?:{_SUFFIX}|\.mat)\b)?.*)?""", re.I
)
_HEADER = re.compile(
    r'"?(?:image|img|file|path|name|id|(mask|label|annotation))s?'
    r'[ _]?(?:path|name|file|id|mask)?"?(?:[\t,;].*)?',
    re.I,
)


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
    rows, mask_first = [], False
    for position, (number, line) in enumerate(read_lines(path)):
        if columns := _COLUMNS.fullmatch(line):
            image, mask = columns.groups()
            rows.append((number, mask, image) if mask_first and mask else (number, image, mask))
        elif position == 0 and (header := _HEADER.fullmatch(line)):
            mask_first = bool(header[1])
        else:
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
    def _by_ending(self) -> dict[str, list[str]]:
        groups = defaultdict(list)
        for folded, path in sorted(self._folded.items(), key=lambda item: len(item[0])):
            for ending in self._endings(folded.rpartition(".")[0]):
                groups[ending].append(path)
        return groups

    def _endings(self, bare: str) -> list[str]:
        """`a/b/c`, `b/c` and `c`."""
        parts = bare.removesuffix("_leftimg8bit").split("/")
        return parts[-1:] if self.by_name else ["/".join(parts[start:]) for start in range(len(parts))]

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
        folded = _fold(path)
        has_suffix = folded.endswith((*IMAGE_SUFFIXES, ".mat"))
        for spelling in self._spellings(path) if has_suffix else ():
            if match := spelling if spelling in self.paths else self._folded.get(_fold(spelling)):
                return [match]
            if os.path.isfile(f"{self.root}/{spelling}"):
                return [spelling]
        bare = folded.rpartition(".")[0] if has_suffix else folded
        # A bare id, or a path that starts inside the image folder.
        matches = self._by_ending.get(self._endings(bare)[0], [])[:MOST_NAMESAKES]
        matches = [match for match in matches if _fold(match).endswith(folded)] or matches
        if len(matches) < 2:
            return matches
        # The id `1` means `images/1.jpg` rather than `images/a/1.jpg`.
        nearest, *others = matches
        home = PurePosixPath(nearest).parent
        return [nearest] if all(home in PurePosixPath(other).parent.parents for other in others) else matches
