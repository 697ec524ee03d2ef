"""What a dataset's folder holds, judged by names alone."""

import re
import unicodedata
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NamedTuple

from semiseg.datasets.names import SPLIT_WORDS
from semiseg.io.folders import PassedOver

MASK_WORDS = r"(mask|label|lbl|annotation|annot|ann|gt|groundtruth|seg|segmentation|target|trimap)s?|manual"
_IMAGE_WORDS = r"images?|imgs?|jpegimages|photos?|pictures?|inputs?|rgb|frames|originals?|raw|unlabell?ed"
_FILLER_WORDS = r"dir|jpeg|jpg|png|class|data|set|labell?ed"
_NEGATIONS = {"no", "with", "without"}
"""A folder called `with_mask` holds photos."""
_AUXILIARY = re.compile(
    r"segmentation(object|part)|visuali[sz]ation|^panoptic_|^overlays?$|^instance_?masks?$", re.IGNORECASE
)


@dataclass
class Layout:
    """The files of a folder, by what they are. Paths are relative to it."""

    pictures: set[str] = field(default_factory=set)
    """Every image file, whether it is a photo or a mask."""
    images: set[str] = field(default_factory=set)
    masks: dict[str, str] = field(default_factory=dict)
    """The mask of each image that has one."""
    object_masks: dict[str, list[str]] = field(default_factory=dict)
    """All the masks of an image that has one for each object."""
    class_masks: dict[str, dict[str, str]] = field(default_factory=dict)
    """All the masks of an image that has one for each class, with those classes."""
    class_order: list[str] = field(default_factory=list)
    """The order of those classes, if the user gave one."""
    orphans: list[str] = field(default_factory=list)
    """Masks without an image."""
    ambiguous: dict[str, list[str]] = field(default_factory=dict)
    """Images whose names fit several masks, or that share one, with the files in question."""
    lists: dict[str, list[str]] = field(default_factory=dict)
    """The list files of each split."""
    class_files: list[str] = field(default_factory=list)
    may_hold_exports: bool = False
    """Whether there is any file that an annotation tool might have written."""
    predictions: set[str] = field(default_factory=set)
    """What `predict` wrote and nobody edited. These are not among the `pictures`."""
    other_files: list[str] = field(default_factory=list)
    """Every visible file that is no image file."""
    passed_over: PassedOver = field(default_factory=PassedOver)

    def forget_pairs(self) -> None:
        """Undo the pairing of images and masks."""
        self.masks, self.object_masks, self.class_masks, self.ambiguous, self.orphans = {}, {}, {}, {}, []


class Folder(NamedTuple):
    """What a folder's path says about the pictures in it."""

    role: Literal["image", "mask", "auxiliary"]
    """Auxiliary pictures, such as overlays, are neither images nor class masks."""
    place: tuple[str, ...]
    """The path without the words that give its role. Parallel folders have the same place."""
    split: str | None
    """train, val, test or pool."""


def parent_of(path: str) -> str:
    """Return the folder of a relative path, which is empty at the top."""
    return path.rpartition("/")[0]


def folder_of(path: str) -> Folder:
    """Describe the folder that a file lies in."""
    return describe_folder(parent_of(path))


@lru_cache(maxsize=2**18)
def describe_folder(path: str) -> Folder:
    """Read a folder's role, place and split from the words of its relative path."""
    role: Literal["image", "mask"] = "image"
    place, split = [], None
    for name in filter(None, path.split("/")):
        if _AUXILIARY.search(name):
            return Folder(role="auxiliary", place=(), split=None)
        words = _words_of(name)
        if any(re.fullmatch(MASK_WORDS, word) for word in words) and _NEGATIONS.isdisjoint(words):
            role = "mask"
        elif any(re.fullmatch(_IMAGE_WORDS, word) for word in words):
            role = "image"
        rest = " ".join(word for word in words if _names_a_place(word))
        if rest.startswith("unlabel") and split in (None, "train"):
            split = "pool"
        without_year = re.sub(r" ?20\d\d$", "", rest)
        split = split or SPLIT_WORDS.get(without_year)
        if rest:
            place.append(SPLIT_WORDS.get(rest, rest))
    return Folder(role=role, place=tuple(place), split=split)


def _words_of(name: str) -> list[str]:
    """Split at punctuation, at capitals as in `SegmentationClass`, and as in CamVid's `trainannot`."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[a-z])(?=annot$)", " ", unicodedata.normalize("NFC", name))
    return re.findall(r"[^\W_]+", re.sub(r"ground[-_ ]truth", "groundtruth", spaced.lower()))


def _names_a_place(word: str) -> bool:
    gives_the_role = re.fullmatch(f"{MASK_WORDS}|{_IMAGE_WORDS}|{_FILLER_WORDS}", word)
    return word.startswith("unlabel") or not gives_the_role
