"""Tells images from masks in a folder, and pairs them, by name alone."""

import re
import unicodedata
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import filterfalse, product
from pathlib import Path
from typing import Literal, NamedTuple

from semiseg.datasets.classes import CLASS_FILES
from semiseg.datasets.lists import MOST_NAMESAKES
from semiseg.datasets.problems import Problems, some
from semiseg.io.images import is_image, walk

_MASK_WORDS = r"(mask|label|lbl|annotation|annot|ann|gt|groundtruth|seg|segmentation|target|trimap)s?|manual"
_IMAGE_WORDS = r"images?|imgs?|jpegimages|photos?|pictures?|inputs?|rgb|frames|originals?|raw|unlabell?ed"
_FILLER_WORDS = r"dir|jpeg|jpg|png|class|data|set|labell?ed"
# Folders of pictures that are neither images nor class masks.
_AUXILIARY = re.compile(
    r"segmentation(object|part)|visuali[sz]ation|^panoptic_|^overlays?$|^instance_?masks?$", re.I
)
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_MASK_AFFIX = re.compile(
    r"[-_. ](mask|labels?|gt|seg|segmentation|annotation)$|^(mask|label|gt|seg)([-_ ]|$)"
)
_LOOSE_AFFIX = re.compile(
    r"[-_. ]([lmp]|lab|manual\d?|labelids)$|(?<=\d)mask$|^mask(?=\d)|\.(jpe?g|png|tiff?|bmp)$"
)
_IMAGE_AFFIX = re.compile(r"[-_. ](image|img|sat|rgb|training|test)$|^(image|img)[-_ ]?")
_MASK_RANK = {"png": 3, "gif": 2, "tif": 1, "tiff": 1, "bmp": 1, "pgm": 1}
"""Of two files with one stem, the one that ranks higher is the mask."""
_LIST_FOLDERS = ("", "splits/", "imagesets/segmentation/")
_LIST_NAMES = _SPLITS | {name: name for name in ("labeled", "unlabeled")}


class Folder(NamedTuple):
    role: Literal["image", "mask", "auxiliary"]
    place: tuple[str, ...]
    """The path without the words that give its role: parallel folders have the same place."""
    split: str | None


@cache
def describe(prefix: str) -> Folder:
    role: Literal["image", "mask"] = "image"
    place, split = [], None
    for name in filter(None, prefix.split("/")):
        if _AUXILIARY.search(name):
            return Folder("auxiliary", (), None)
        spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=annot$)", " ", unicodedata.normalize("NFC", name))
        words = re.findall(r"[^\W_]+", re.sub(r"ground[-_ ]truth", "groundtruth", spaced.lower()))
        if any(re.fullmatch(_MASK_WORDS, word) for word in words) and not {"no", "with", "without"} & {
            *words
        }:
            role = "mask"
        elif any(re.fullmatch(_IMAGE_WORDS, word) for word in words):
            role = "image"
        rest = " ".join(
            word
            for word in words
            if word.startswith("unlabel")
            or not re.fullmatch(f"{_MASK_WORDS}|{_IMAGE_WORDS}|{_FILLER_WORDS}", word)
        )
        split = "pool" if rest.startswith("unlabel") and split in (None, "train") else split
        split = split or _SPLITS.get(re.sub(r" ?20\d\d$", "", rest))
        place += [_SPLITS.get(rest, rest)] if rest else []
    return Folder(role, tuple(place), split)


def folder_of(path: str) -> Folder:
    return describe(_parent(path))


def _stem(path: str) -> str:
    return unicodedata.normalize("NFC", path.rpartition("/")[2].rpartition(".")[0]).lower()


def _rank(path: str) -> int:
    return _MASK_RANK.get(path.rpartition(".")[2].lower(), 0)


@dataclass
class Layout:
    """What a folder holds. Paths are relative to it."""

    files: set[str] = field(default_factory=set)
    """Every picture, whether image or mask."""
    images: set[str] = field(default_factory=set)
    masks: dict[str, str] = field(default_factory=dict)
    """The mask of each image that has one."""
    orphans: list[str] = field(default_factory=list)
    """Masks without an image."""
    contested: dict[str, list[str]] = field(default_factory=dict)
    """Images whose names fit several masks, or share one."""
    lists: dict[str, list[str]] = field(default_factory=dict)
    """The list files of each split."""
    class_files: list[str] = field(default_factory=list)
    has_exports: bool = False
    """Whether there is any file that an annotation tool might have written."""

    def report_contested(self, used: set[str], problems: Problems) -> None:
        for image in sorted(used & self.contested.keys()):
            problems.errors.append(
                f"The names do not say which mask belongs to {image}: see {some(self.contested[image])}. "
                "Remove one, or pair them in a list file for --data.labeled."
            )


def scan(folder: Path) -> Layout:
    layout = Layout()
    for prefix, names in sorted(walk(folder)):
        for name in names:
            lower = name.lower()
            if is_image(lower):
                layout.files.add(prefix + name)
            elif lower in CLASS_FILES and prefix.count("/") <= 2:
                layout.class_files.append(prefix + name)
            elif lower.endswith(".txt") and lower[:-4] in _LIST_NAMES and prefix.lower() in _LIST_FOLDERS:
                layout.lists.setdefault(_LIST_NAMES[lower[:-4]], []).append(prefix + name)
            layout.has_exports |= lower.endswith((".json", ".xml", ".zip", "labelmap.txt"))
    _pair(layout)
    return layout


def _pair_side_by_side(paths: list[str]) -> dict[str, str]:
    """Pair `x.jpg` with `x.png`."""
    twins = defaultdict(list)
    for path in paths:
        twins[path.rpartition(".")[0]].append(path)
    ranked = (sorted(group, key=_rank) for group in twins.values() if len(group) > 1)
    return {group[0]: group[-1] for group in ranked if _rank(group[0]) < _rank(group[-1])}


def _parent(path: str) -> str:
    return path.rpartition("/")[0]


def _mask_keys(stem: str) -> tuple[str, ...]:
    """The names that this mask's image may have, likeliest first. `~` marks one without its own affix."""
    unmarked = _MASK_AFFIX.sub("", stem)
    bare = _LOOSE_AFFIX.sub("", unmarked)
    return stem, unmarked, bare, "~" + _IMAGE_AFFIX.sub("", bare)


def _pair_by_name(images: list[str], masks: list[str], layout: Layout) -> list[str]:
    """Give each mask to the image with its name, and return the masks that found none."""
    if not masks:
        return []
    keys = {mask: _mask_keys(_stem(mask)) for mask in masks}
    wanted, named = set().union(*keys.values()), defaultdict(list)
    for image in images:
        for key in (stem := _stem(image), "~" + _IMAGE_AFFIX.sub("", stem)):
            if key in wanted:
                folder = folder_of(image)
                named[key, folder.place].append(image)
                named[key, ("?", "pool" if folder.split == "pool" else "")].append(image)
    places = {describe(parent).place for parent in {*map(_parent, images)}}
    candidates: dict[str, list[tuple[int, str, list[str]]]] = defaultdict(list)
    left = []
    for mask in masks:
        folder = folder_of(mask)
        # A mask folder with no parallel image folder may serve images anywhere in the same split.
        roams = folder.role == "mask" and not (folder.place and folder.place in places)
        scopes = [folder.place, ("?", ""), ("?", "pool")] if roams else [folder.place]
        for distance, (scope, key) in enumerate(product(scopes, keys[mask])):
            found = named.get((key, scope), [])[:MOST_NAMESAKES]
            if found := [
                i for i in found if not folder.split or folder_of(i).split in (None, "pool", folder.split)
            ]:
                for image in found:
                    candidates[image].append((distance, mask, found))
                break
        else:
            left.append(mask)
    for image, options in candidates.items():
        (distance, mask, namesakes), *others = sorted(options)
        layout.masks[image] = mask
        rivals = [other[1] for other in others if other[0] == distance] + [i for i in namesakes if i != image]
        if rivals:
            layout.contested[image] = [mask, *rivals]
    return left


def _pair_in_place(paths: list[str], layout: Layout) -> list[str]:
    """Pair masks that lie beside their images, and return the rest of `paths`."""
    marked = [path for path in paths if _MASK_AFFIX.search(_stem(path))]
    plain = list(filterfalse({*marked}.__contains__, paths))
    left = _pair_by_name(plain, marked, layout)
    # Where no such file found an image, `seg_1.png` is only what the images are called.
    folders = {_parent(path) for path in {*marked} - {*left}}
    layout.orphans += [path for path in left if _parent(path) in folders]
    return plain + [path for path in left if _parent(path) not in folders]


def _pair(layout: Layout) -> None:
    roles = defaultdict(list)
    for path in sorted(layout.files):
        roles[folder_of(path).role].append(path)
    images = _pair_in_place(roles["image"], layout)
    left = _pair_by_name(images, roles["mask"], layout)
    # A folder such as `segmentation/` or `face_masks/` may only be named after the project.
    proven = {_parent(path) for path in {*roles["mask"]} - {*left}}
    layout.orphans += [path for path in left if _parent(path) in proven]
    doubtful = _pair_in_place([path for path in left if _parent(path) not in proven], layout)
    twins = _pair_side_by_side([path for path in images + doubtful if path not in layout.masks])
    if len(layout.files) == len(images) == 2 and not twins:  # One scene and its mask.
        scene, mask = sorted(images, key=lambda path: "mask" in _stem(path))
        twins = {scene: mask} if "mask" in _stem(mask) and "mask" not in _stem(scene) else {}
    layout.masks |= twins
    inhabited = {_parent(path) for path in layout.masks}
    for path in doubtful:
        only_masks = {*folder_of(path).place} <= {*_SPLITS} and _parent(path) not in inhabited
        (layout.orphans if only_masks and _rank(path) else images).append(path)
    layout.images = {*images} - {*twins.values()}
