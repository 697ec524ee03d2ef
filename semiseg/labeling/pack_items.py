"""What the writers of all tools' packs share."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from semiseg.datasets.names import find_background
from semiseg.io.files import write_bytes
from semiseg.io.pictures import PALETTE
from semiseg.labeling.mask_files import Colour

BLACK = (0, 0, 0)


class PackItem(NamedTuple):
    """One image of a query, as it goes out."""

    file: str
    """Its name in the pack."""
    content: bytes
    rank: int
    score: float
    pre_annotation: np.ndarray | None

    @property
    def stem(self) -> str:
        """Its name in the pack, without the extension."""
        return os.path.splitext(self.file)[0]

    def copy_to(self, pack: Path) -> None:
        """Write the image into the pack's `images` folder, unless an earlier query put it there."""
        path = pack / "images" / self.file
        if not path.exists():
            write_bytes(path, self.content)


def palette_colour(index: int) -> Colour:
    """Return the colour that semiseg gives to a class."""
    return tuple(PALETTE[index].tolist())


def hex_colour(colour: Colour) -> str:
    """Write a colour as `#rrggbb`."""
    return f"#{bytes(colour).hex()}"


def tool_labels(classes: Sequence[str], reserved: str) -> dict[int, tuple[str, Colour]]:
    """Return the name and colour of each class but the background, by index.

    Args:
        classes: The class names.
        reserved: A pattern of the characters that the tool does not allow, which become underscores.
    """
    background = find_background(classes)
    # Black is kept for the background, so another class 0 takes a colour that is free.
    free_index = len(classes) if background is None else background
    return {
        index: (re.sub(reserved, "_", name), palette_colour(free_index if index == 0 else index))
        for index, name in enumerate(classes)
        if index != background
    }
