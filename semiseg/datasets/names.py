"""What the names of classes and splits mean, however they are spelled."""

import re
import unicodedata
from collections.abc import Sequence

IGNORE_LABEL = "__ignore__"
SPLIT_WORDS = {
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
    """Return what all spellings of one class share, such as `Background`, `bg` and `_background_`.

    The characters that a pack replaces, because a tool reserves them, count as spaces.
    """
    key = re.sub(r"[\s_:#$]+", " ", fold(name)).strip()
    return "background" if key == "bg" else key


def is_background(name: str) -> bool:
    """Tell whether a class is the background."""
    return class_key(name) == "background"


def is_ignore(name: str) -> bool:
    """Tell whether a label marks pixels that have no class."""
    return class_key(name) in ("ignore", "ignored")


def find_background(classes: Sequence[str]) -> int | None:
    """Return the index of the first background class, if there is one."""
    return next((index for index, name in enumerate(classes) if is_background(name)), None)


def find_class(name: str, classes: Sequence[str]) -> int | None:
    """Return the index of `name`, or else of the only other spelling of it."""
    if name in classes:
        return classes.index(name)
    if is_background(name):
        return find_background(classes)
    matches = [index for index, other in enumerate(classes) if class_key(other) == class_key(name)]
    return matches[0] if len(matches) == 1 else None


def split_named_in(text: str) -> str | None:
    """Return the last split in a path such as `valid/_annotations.coco.json` or `instances_val2017.json`."""
    words = re.findall(r"[a-z]+", text.lower())
    return next((SPLIT_WORDS[word] for word in reversed(words) if word in SPLIT_WORDS), None)
