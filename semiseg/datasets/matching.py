"""Which image file an export means by a name.

Tools drop folders, add their own, change extensions and prefix uploads, so names are compared from
their end. A doubt is an error: a label on the wrong image would go unnoticed.
"""

import operator
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from semiseg.datasets.names import fold
from semiseg.errors import UserError

UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
MASK_FOLDER = re.compile(r"masks?|labels?|annotations?|gt|ground_?truth|segmentation(class|object).*")
CONTAINER_FOLDER = re.compile(r"(jpeg)?images?|imgs?|data")


class Wanted(NamedTuple):
    name: str
    near: Path | None = None
    """Between equal names, the file closest to this folder is meant."""
    is_mask: bool = False
    """The name is a mask's, so its extension says nothing about the image's."""


class _Match(NamedTuple):
    path: str
    shared_folders: int
    conflicts: bool


def match_images(
    wanted: Sequence[Wanted], paths: Iterable[str], preferred: Collection[str] = (), strict: bool = False
) -> list[str | None]:
    """For each name, the one of the posix `paths` that it means, or None.

    `preferred` settles ties. Unless `strict`, all the images may have moved to a folder of another name.
    """
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[_stem(fold(path.rpartition("/")[2]))].append(path)
    if any("/upload/" in one.name for one in wanted):
        for stem in [stem for stem in by_stem if _as_uploaded(stem) not in by_stem]:
            by_stem[_as_uploaded(stem)] += by_stem[stem]
    matches = [_match(one, by_stem, preferred) for one in wanted]
    # Where some names' folders exist as written, b/1.jpg is missing rather than another name of a/1.jpg.
    strict = strict or any(match.shared_folders for match in matches if match)
    return [match.path if match and not (strict and match.conflicts) else None for match in matches]


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def _parts(path: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", fold(path)) if part not in ("", ".", "..")]


def _shared(first: Sequence[str], second: Sequence[str]) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(operator.eq, first, second)))


def _candidates(name: str, is_mask: bool, by_stem: dict[str, list[str]]) -> list[str]:
    for spelling in (name, UPLOAD_PREFIX.sub("", name), name.replace("_mask.", ".")):
        stem = _stem(spelling)
        # A mask or a converted copy of x.tif may be called x.png or x.tif.png.
        whole = [path for path in by_stem.get(_stem(stem), []) if _parts(path)[-1] == stem]
        if found := by_stem.get(stem) or whole or (not is_mask and by_stem.get(spelling)):
            return found
    return []


def _match(wanted: Wanted, by_stem: dict[str, list[str]], preferred: Collection[str]) -> _Match | None:
    *folders, name = _parts(wanted.name) or [""]
    if "/upload/" in wanted.name:
        folders = []  # Label Studio's own
    near = _parts(str(wanted.near or ""))

    def rank(path: str) -> tuple[int, ...]:
        *its_folders, its_name = _parts(path)
        return (
            _shared(folders[::-1], its_folders[::-1]),
            -sum(bool(MASK_FOLDER.fullmatch(folder)) for folder in its_folders),
            not wanted.is_mask and name.endswith(its_name),
            _shared(near, its_folders),
            path in preferred,
        )

    ranks = {path: rank(path) for path in _candidates(name, wanted.is_mask, by_stem)}
    if not ranks:
        return None
    top = max(ranks.values())
    best, *others = sorted((path for path in ranks if ranks[path] == top), key=lambda path: path.count("/"))
    base = _parts(best)[: -1 - top[0]]
    for other in others:
        # Of two files below one folder, the name can be the whole path of the upper one only.
        if other.count("/") == best.count("/") or _parts(other)[: len(base)] != base:
            raise UserError(
                f"The export's {wanted.name!r} could be {best} or {other}. "
                "Give the image its folder in the export, or move the other file away."
            )
    conflicts = bool(folders and base) and not top[0] and not CONTAINER_FOLDER.fullmatch(folders[-1])
    return _Match(best, top[0], conflicts)


def _as_uploaded(stem: str) -> str:
    """Label Studio stores an upload with underscores for spaces, and without punctuation."""
    return re.sub(r"[^-\w.]", "", stem.replace(" ", "_"))
