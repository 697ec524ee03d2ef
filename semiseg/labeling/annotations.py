"""What every format is read into."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.names import Split
from semiseg.errors import UserError
from semiseg.io import images
from semiseg.labeling.shapes import Shape

UNPAINTED = 254
"""Marks the pixels that no region covers, until it is decided what they mean."""


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn the failures that malformed content causes into a message that names it."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, SyntaxError, OSError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot read {what}: {reason}. Mend it, or export it again.") from error


class Drawing(Protocol):
    def paint(self, indices: Mapping[str, int]) -> np.ndarray:
        """uint8[H,W] of each label's index, and UNPAINTED elsewhere."""

    def is_blank(self) -> bool: ...


@dataclass(frozen=True)
class Regions:
    """Labelled shapes on a canvas. Later ones cover earlier ones."""

    width: int
    height: int
    shapes: list[tuple[str, Shape]]

    def is_blank(self) -> bool:
        return not self.shapes

    def paint(self, indices: Mapping[str, int]) -> np.ndarray:
        limit = int(os.environ.get("SEMISEG_MAX_PIXELS") or images.MAX_PIXELS)
        if not 0 < self.width * self.height <= limit:
            raise ValueError(f"its size is {self.width}x{self.height}, and the limit is {limit:,} pixels")
        canvas = np.full((self.height, self.width), UNPAINTED, np.uint8)
        for label, shape in self.shapes:
            shape.rasterise(self.width, self.height).paint(canvas, indices[label])
        return canvas


@dataclass
class AnnotatedImage:
    name: str
    """The image as the export calls it."""
    source: Path
    """The file that holds the annotation."""
    drawing: Drawing | None
    """None for an image that was submitted with nothing on it, and whose size is not recorded."""
    submitted: bool = False
    """Whether the format shows that a person finished this image."""
    split: Split | None = None
    image: Path | None = None
    indices: Mapping[str, int] = field(default_factory=dict)
    unpainted: int = IGNORE

    @property
    def fingerprint(self) -> str:
        """Changes whenever the annotation, or the meaning of its labels, does."""
        return hashlib.sha256(repr((self.drawing, self.indices, self.unpainted)).encode()).hexdigest()[:32]

    def is_blank(self) -> bool:
        with reading(self.source):
            return self.drawing is None or self.drawing.is_blank()

    def render(self) -> np.ndarray:
        """uint8[H,W] of indices into `Export.classes`, aligned with the upright image."""
        mask = self.paint()
        mask[mask == UNPAINTED] = self.unpainted
        return mask

    def paint(self) -> np.ndarray:
        """As `render`, with UNPAINTED left in."""
        with reading(f"the annotation of {self.name} in {self.source}"):
            if self.image is None:
                if self.drawing is None:
                    raise ValueError("the image is missing")
                return self.drawing.paint(self.indices)
            (height, width), orientation = images.image_header(self.image)
            mask = (self.drawing or Regions(width, height, [])).paint(self.indices)
            if mask.shape != (height, width) and mask.shape == (width, height):
                # Some tools draw on the pixels as stored, and pay no heed to the EXIF rotation.
                mask = images.upright(mask, orientation)
            if mask.shape != (height, width):
                raise ValueError(
                    f"it is {mask.shape[1]}x{mask.shape[0]}, but {self.image} is {width}x{height}"
                )
            return mask


@dataclass
class Export:
    format: str
    classes: list[str]
    images: list[AnnotatedImage]
    skipped: list[str] = field(default_factory=list)
    """Names of the images that the annotator chose to skip."""
