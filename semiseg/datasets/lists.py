"""List files: an image a line, with or without its mask."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from semiseg.datasets.matching import Key, Match, Name, key_without_affix, match_names, split_path
from semiseg.datasets.names import fold
from semiseg.io.files import read_lines
from semiseg.io.images import IMAGE_SUFFIXES

_SUFFIX = "|".join(re.escape(suffix) for suffix in IMAGE_SUFFIXES)
# The first column ends at an image's suffix, so paths may hold spaces and commas.
_COLUMNS = re.compile(
    rf"""["']?(.+?(?:{_SUFFIX}))["']?(?:[\s,;|]+["']?(.+?(?:{_SUFFIX}|\.mat)\b)?.*)?""", re.IGNORECASE
)
_HEADER = re.compile(
    r'"?(?:image|img|file|path|name|id|(?P<mask_first>mask|label|annotation))s?'
    r'[ _]?(?:path|name|file|id|mask)?"?(?:[\t,;].*)?',
    re.IGNORECASE,
)
# Excel's note of its separator and a Markdown fence count too. A table's row may start with a colour.
_COMMENT = re.compile(r'#(?![0-9a-fA-F]{6}[\t,;])|"?sep=.?"?$|```')
_ABSOLUTE = re.compile(r"/|\w:/")


class Row(NamedTuple):
    """One line of a list, as it is written."""

    line_number: int
    image: str
    mask: str | None = None


def read_rows(path: Path) -> dict[int, str]:
    """Read a list's or table's rows by line number, without comments and a spreadsheet's empty cells."""
    rows = {number: line.strip(",;\t ") for number, line in read_lines(path).items()}
    return {number: row for number, row in rows.items() if row.strip('",;') and not _COMMENT.match(row)}


def read_list(path: Path) -> list[Row]:
    """Read the image and the mask of each line."""
    rows, mask_first = [], False
    for position, (number, line) in enumerate(read_rows(path).items()):
        if columns := _COLUMNS.fullmatch(line):
            image, mask = columns.groups()
            if mask_first and mask:
                image, mask = mask, image
            rows.append(Row(number, image, mask))
        elif position == 0 and (header := _HEADER.fullmatch(line)):
            mask_first = header["mask_first"] is not None
        else:
            rows.append(Row(number, line.strip('"')))
    return rows


def find_listed(
    written: Sequence[str],
    paths: Collection[str],
    *,
    root: Path,
    by_name_alone: bool = False,
    other_than: Sequence[str] | None = None,
) -> list[list[str]]:
    """Return the files, relative to `root`, that each entry of a list may mean.

    Args:
        written: The entries: paths from the root, absolute paths, the ends of paths, or bare ids.
        paths: The files that are known. A whole path may also lead to any other file.
        root: The dataset's folder.
        by_name_alone: Whether folders make no difference, as in the benchmarks' published lists.
        other_than: For each entry, a file that it cannot mean.
    """
    excluded: Sequence[str | None] = other_than or [None] * len(written)
    found = [[entry] for entry in written]
    inexact = {
        position: os.path.normpath(entry.replace("\\", "/")).replace(os.sep, "/")
        for position, entry in enumerate(written)
        if entry not in paths
    }
    names = [_name_of(path, by_name_alone, excluded[position]) for position, path in inexact.items()]
    for (position, path), match in zip(inexact.items(), match_names(names, paths), strict=True):
        found[position] = _files_meant(path, match, root, by_name_alone)
    return [[file for file in files if file != other] for files, other in zip(found, excluded, strict=True)]


def _has_suffix(path: str) -> bool:
    return path.lower().endswith((*IMAGE_SUFFIXES, ".mat"))


def _name_of(path: str, by_name_alone: bool, other_than: str | None) -> Name:
    *folders, file_name = split_path(path) or [""]
    stem, suffix = os.path.splitext(file_name) if _has_suffix(path) else (file_name, None)
    keys = [Key("stem", stem), key_without_affix(stem)] if by_name_alone else [Key("stem", stem)]
    return Name(keys, folders, suffix=suffix, other_than=other_than)


def _files_meant(path: str, match: Match, root: Path, by_name_alone: bool) -> list[str]:
    is_absolute = _ABSOLUTE.match(path) is not None
    relative = Path(os.path.relpath(path, root)).as_posix() if is_absolute else path
    if same_path := [file for file in match.files if fold(file) == fold(relative)]:
        return same_path
    if _has_suffix(path) and os.path.isfile(root / relative):
        return [relative]
    is_end_of_file = match.shared_folders == len(split_path(path)) - 1
    if is_end_of_file or (by_name_alone and match.files):
        return match.files
    if not is_absolute:
        return []
    # A path from another machine ends with the path from the root.
    parts = path.split("/")
    for start in range(1, len(parts)):
        ending = "/".join(parts[start:])
        if same_path := [file for file in match.files if fold(file) == fold(ending)]:
            return same_path
        if _has_suffix(path) and os.path.isfile(root / ending):
            return [ending]
    return []
