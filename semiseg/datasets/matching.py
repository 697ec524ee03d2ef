"""Which file a name means. Mask folders, list files and exports all find their images through this.

Tools and people drop folders, add their own, change extensions and mark masks with affixes. So a
name is looked up by its keys, likeliest first, and its folders are compared from the end.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from semiseg.datasets.names import fold

MOST_NAMESAKES = 50
"""Keeps the search linear when thousands of files share a name."""
_MASK_AFFIX = re.compile(
    r"[-_. ](mask|labels?|gt|seg|segmentation|annotation)$|^(mask|label|gt|seg)([-_ ]|$)"
)
_DOUBTFUL_MASK_AFFIX = re.compile(
    r"[-_. ]([lmp]|lab|manual\d?|labelids)$|(?<=\d)mask$|^mask(?=\d)|\.(jpe?g|png|tiff?|bmp)$"
)
_IMAGE_AFFIX = re.compile(r"[-_. ](image|img|sat|rgb|training|test|leftimg8bit|0000)$|^(image|img)[-_ ]?")
_MASK_WORD_INSIDE = re.compile(r"[-_. ](mask|labels?|gt|seg|segmentation|annotation)[-_. \d]", re.IGNORECASE)
MOST_PREFIXES = 6
_MASK_FOLDER = re.compile(r"masks?|labels?|annotations?|gt|ground_?truth|segmentation(class|object).*")


class Key(NamedTuple):
    """Stands for the files whose `part`, once folded, is `text`."""

    part: Literal["name", "stem", "stem without affix", "stem as uploaded"]
    text: str


def stem_of(path: str) -> str:
    """Return a file's folded name, without its folders and extension."""
    return fold(os.path.splitext(path.rpartition("/")[2])[0])


def split_path(path: str) -> list[str]:
    """Return the folded folders and name of a path with either separator."""
    return [part for part in re.split(r"[/\\]", fold(path)) if part not in ("", ".", "..")]


def has_mask_affix(path: str) -> bool:
    """Tell whether a file's name marks it as a mask, as `1_mask.png` does."""
    return _MASK_AFFIX.search(stem_of(path)) is not None


def has_mask_word_inside(path: str) -> bool:
    """Tell whether a file may be one of an image's several masks, as `1_mask_2.png` is."""
    return _MASK_WORD_INSIDE.search(path, path.rfind("/") + 1, path.rfind(".")) is not None


def prefix_keys(mask: str) -> list[Key]:
    """Return a key for each start of a mask's name, longest first, and for its folder's name."""
    stem = stem_of(mask)
    prefixes = [stem[: gap.start()] for gap in re.finditer(r"(?<=.)[-_. ]", stem)][::-1][:MOST_PREFIXES]
    names = [*prefixes, *split_path(mask)[-2:-1]]
    return [Key("stem", name) for name in names] + [Key("stem without affix", name) for name in names]


def key_without_affix(stem: str) -> Key:
    """Return the key that `img_1`, `1_rgb` and `1` share."""
    return Key("stem without affix", _IMAGE_AFFIX.sub("", stem))


def mask_keys(stem: str) -> list[Key]:
    """Return the keys of the image that a mask with this stem belongs to."""
    unmarked = _MASK_AFFIX.sub("", stem)
    bare = _DOUBTFUL_MASK_AFFIX.sub("", unmarked)
    return [
        Key("stem", stem),
        Key("name", stem),  # The mask of x.tif may be called x.tif.png.
        Key("stem", unmarked),
        Key("stem", bare),
        key_without_affix(bare),
    ]


_PARTS: dict[str, Callable[[str], str]] = {
    "name": lambda path: fold(path.rpartition("/")[2]),
    "stem": stem_of,
    "stem without affix": lambda path: _IMAGE_AFFIX.sub("", stem_of(path)),
    # Label Studio stores an upload with underscores for spaces, and without punctuation.
    "stem as uploaded": lambda path: re.sub(r"[^-\w.]", "", stem_of(path).replace(" ", "_")),
}


def files_by_key(paths: Collection[str], keys: Iterable[Key]) -> dict[Key, list[str]]:
    """Return the paths that each key stands for. Keys that fit no path are left out."""
    texts_by_part = defaultdict(set)
    for key in keys:
        texts_by_part[key.part].add(key.text)
    files = defaultdict(list)
    for part, texts in texts_by_part.items():
        for path in paths:
            if (text := _PARTS[part](path)) in texts:
                files[Key(part, text)].append(path)
    return dict(files)


class Name(NamedTuple):
    """A file as a list or an export refers to it."""

    keys: Sequence[Key]
    folders: Sequence[str]
    """Its folded folders, which the file's own should end with."""
    suffix: str | None = None
    """Between equal files, one with this folded extension is meant."""
    near: Sequence[str] = ()
    """After that, the one that shares most with the start of these folders."""
    other_than: str | None = None
    """A file that it cannot mean."""


class Match(NamedTuple):
    """The files that a name may mean. Several are a doubt, which the caller must report."""

    files: list[str]
    shared_folders: int = 0
    """How many folders the name and the files have in common, counted from the end."""


def match_names(
    names: Sequence[Name],
    paths: Collection[str],
    *,
    preferred: Collection[str] = (),
    avoid_mask_folders: bool = False,
) -> list[Match]:
    """Find what each name means among `paths`.

    Args:
        names: The names.
        paths: The files, with forward slashes.
        preferred: Files that win a tie.
        avoid_mask_folders: Whether `paths` holds masks too, which lose to an image of the same name.
    """
    files = files_by_key(paths, (key for name in names for key in name.keys))
    namesakes = {key: _Namesakes(sorted(group, key=len)) for key, group in files.items()}

    def match(name: Name) -> Match:
        key = next((key for key in name.keys if key in namesakes), None)
        if key is None:
            return Match([])
        candidates, shared_folders = namesakes[key].ending_with(name.folders)
        if not name.near and not preferred:
            candidates = candidates[:MOST_NAMESAKES]

        def rank(path: str) -> tuple[int, ...]:
            *folders, file_name = split_path(path)
            mask_folders = sum(_MASK_FOLDER.fullmatch(folder) is not None for folder in folders)
            return (
                -mask_folders if avoid_mask_folders else 0,
                os.path.splitext(file_name)[1] == name.suffix,
                len(os.path.commonprefix([list(name.near), folders])),  # noqa: RUF071 (whole folder names)
                path in preferred,
            )

        ranks = {path: rank(path) for path in candidates if path != name.other_than}
        top = max(ranks.values(), default=None)
        best = [path for path in ranks if ranks[path] == top]
        return Match(_uppermost(best, shared_folders), shared_folders)

    return [match(name) for name in names]


class _Namesakes:
    """Files of one name whose last `depth` folders are equal, sorted by the next folder when asked."""

    def __init__(self, files: list[str], depth: int = 0) -> None:
        self.files, self.depth = files, depth
        self._by_folder: dict[str, _Namesakes] | None = None

    def ending_with(self, folders: Sequence[str]) -> tuple[list[str], int]:
        if self._by_folder is None:
            groups = defaultdict(list)
            for file in self.files:
                if remaining := split_path(file)[: -1 - self.depth]:
                    groups[remaining[-1]].append(file)
            self._by_folder = {folder: _Namesakes(group, self.depth + 1) for folder, group in groups.items()}
        if folders and folders[-1] in self._by_folder:
            return self._by_folder[folders[-1]].ending_with(folders[:-1])
        return self.files, self.depth


def _uppermost(files: list[str], shared_folders: int) -> list[str]:
    """`1` means `images/1.jpg` rather than `images/a/1.jpg`, which would have been called `a/1`."""
    if len(files) < 2:
        return files
    upper, *others = sorted(files, key=lambda path: path.count("/"))
    base = split_path(upper)[: -1 - shared_folders]
    for other in others:
        lies_below = other.count("/") > upper.count("/") and split_path(other)[: len(base)] == base
        if not lies_below:
            return sorted(files)
    return [upper]
