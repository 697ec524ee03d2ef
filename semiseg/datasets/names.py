"""What the names of classes, splits and files mean."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Literal

Split = Literal["train", "val", "test"]
IGNORE_LABEL = "__ignore__"
SPLIT_WORDS: dict[str, Split] = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
}


def fold(text: str) -> str:
    """Drop the differences between file systems: letter case, and macOS's decomposed letters."""
    return unicodedata.normalize("NFC", text).casefold()


def class_key(name: str) -> str:
    """Equal for spellings of one class, also after a pack has replaced characters that a tool reserves."""
    return re.sub(r"[\s_:#$]+", " ", fold(name)).strip()


def is_background(name: str) -> bool:
    return class_key(name) in ("background", "bg")


def is_ignore(name: str) -> bool:
    return class_key(name) in ("ignore", "ignored")


def find_background(classes: Sequence[str]) -> int | None:
    return next((index for index, name in enumerate(classes) if is_background(name)), None)


def find_class(name: str, classes: Sequence[str]) -> int | None:
    """The index of `name`, or else of the only other spelling of it."""
    if name in classes:
        return classes.index(name)
    if is_background(name):
        return find_background(classes)
    matches = [index for index, other in enumerate(classes) if class_key(other) == class_key(name)]
    return matches[0] if len(matches) == 1 else None


def split_in(text: str) -> Split | None:
    """The last split named in a path such as `valid/_annotations.coco.json` or `instances_val2017.json`."""
    words = reversed(re.findall(r"[a-z]+", text.lower()))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)
