"""What every tool's format is read into.

A run's `splits.json` holds a hash of each annotation's `repr`. So the names and fields of the
drawings and shapes are part of the stored format, and stopped runs resume only while they stay.
"""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Protocol

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.names import IGNORE_LABEL
from semiseg.errors import UserError
from semiseg.io.files import short_hash
from semiseg.io.images import align_mask, pixel_limit, read_header
from semiseg.labeling.shapes import Shape

UNPAINTED = 254
"""Marks the pixels that no region covers, until it is decided what they mean."""
POINTS = "points"


@contextmanager
def reading(what: object) -> Iterator[None]:
    """Turn the failures that malformed content causes into a message that names it."""
    try:
        yield
    except RecursionError as error:
        raise UserError(f"Cannot read {what}: it is nested too deeply. Export it again.") from error
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, SyntaxError, OSError) as error:
        reason = f"{error} is missing" if isinstance(error, KeyError) else error
        raise UserError(f"Cannot read {what}: {reason}. Correct it, or export it again.") from error


class Drawing(Protocol):
    """What was drawn on one image."""

    def paint(self, indices: Mapping[str, int]) -> np.ndarray:
        """Return uint8 [H, W] with the index of each pixel's label, and UNPAINTED elsewhere."""

    def is_blank(self) -> bool:
        """Tell whether nothing was drawn."""


@dataclass(frozen=True)
class Regions:
    """A `Drawing` of labelled shapes. A width of 0 stands for the image's own size."""

    width: int
    height: int
    shapes: list[tuple[str, Shape]]
    has_order: bool = field(default=True, repr=False)
    """Whether later shapes cover earlier ones. Otherwise smaller ones cover larger ones."""

    def is_blank(self) -> bool:
        """Tell whether there is no shape."""
        return not self.shapes

    def paint(self, indices: Mapping[str, int]) -> np.ndarray:
        """Rasterise the shapes, from the bottom up."""
        if not 0 < self.width * self.height <= pixel_limit():
            raise ValueError(
                f"its size is {self.width}x{self.height}, and the limit is {pixel_limit():,} pixels"
            )
        canvas = np.full((self.height, self.width), UNPAINTED, np.uint8)
        for label, shape in self.shapes if self.has_order else sorted(self.shapes, key=self._layer):
            shape.rasterise(self.width, self.height).paint(canvas, indices[label])
        return canvas

    def _layer(self, labeled_shape: tuple[str, Shape]) -> tuple[bool, int]:
        """Boxes around objects that nobody outlined lie under all the outlines."""
        label, shape = labeled_shape
        area = np.count_nonzero(shape.rasterise(self.width, self.height).inside)
        return label != IGNORE_LABEL, -int(area)


@dataclass(eq=False)
class AnnotatedImage:
    """One image's annotation in an export. The last three fields are set once all classes are known."""

    name: str
    """The image as the export calls it."""
    source: Path
    """The file that holds the annotation."""
    drawing: Drawing | None
    """None for an image that was submitted with nothing on it, and whose size is not recorded."""
    submitted: bool = False
    """Whether the format shows that a person finished this image."""
    split: str | None = None
    dots: list[tuple[str, Shape]] = field(default_factory=list)
    """Labelled points, which are drawn only where the unpainted pixels are unlabelled."""
    image: Path | None = None
    classes: tuple[str, ...] = ()
    indices: Mapping[str, int] = field(default_factory=dict)
    """The index in `classes` of each label."""
    unpainted: int = IGNORE

    def __str__(self) -> str:
        return f"the annotation of {self.name}"

    def name_and_version(self) -> tuple[str, str]:
        """Return a name, and a hash that changes whenever the annotation or its labels' meaning does."""
        content = repr((self.drawing, self.indices, self.unpainted))
        digest = hashlib.sha256(content.encode()).hexdigest()[:32]
        return f"{self.image} {self.name}", short_hash([digest, *self.classes])

    def is_blank(self) -> bool:
        """Tell whether nothing was drawn."""
        return self.drawing is None or self.drawing.is_blank()

    def render(self) -> np.ndarray:
        """Return uint8 [H, W] indices into `classes`, aligned with the upright image."""
        mask = self.paint()
        mask[mask == UNPAINTED] = self.unpainted
        return mask

    def areas(self) -> dict[str, tuple[int, int]]:
        """Count the pixels that each class's shapes cover, and those of them that no other class hides."""
        if not isinstance(self.drawing, Regions):
            return {}
        areas, together = {}, self.paint()
        for index in {self.indices[label] for label, _ in self.drawing.shapes} - {IGNORE}:
            own = [(label, shape) for label, shape in self.drawing.shapes if self.indices[label] == index]
            alone = replace(self, drawing=replace(self.drawing, shapes=own, has_order=True))
            drawn, visible = (int(np.count_nonzero(mask == index)) for mask in (alone.paint(), together))
            areas[self.classes[index]] = drawn, visible
        return areas

    def paint(self) -> np.ndarray:
        """Do as `render`, but leave UNPAINTED in."""
        with reading(f"{self} in {self.source}"):
            if self.image is None:
                if self.drawing is None or (isinstance(self.drawing, Regions) and not self.drawing.width):
                    raise ValueError("the image is missing")
                return self.drawing.paint(self.indices)
            header = read_header(self.image)
            height, width = header.size
            drawing = self.drawing or Regions(width, height, shapes=[])
            if isinstance(drawing, Regions) and not drawing.width:
                drawing = replace(drawing, width=width, height=height)
            drawn = drawing.paint(self.indices)
            mask = align_mask(drawn, header)
            if mask.shape != header.size:
                raise ValueError(
                    f"it is {drawn.shape[1]}x{drawn.shape[0]}, but {self.image} is {width}x{height}"
                )
            return mask


@dataclass
class Export:
    """The content of an annotation tool's export."""

    format: str
    classes: list[str]
    images: list[AnnotatedImage]
    skipped: list[str] = field(default_factory=list)
    """Names of the images that the person chose to skip."""
    undrawn: Counter[str] = field(default_factory=Counter)
    """How many marks of each kind have no place, such as tags."""
    files: list[Path] = field(default_factory=list)
    """The files that were read, besides each image's `source`."""

    def draw_dots(self) -> None:
        """Make the points part of each image's drawing."""
        for image in self.images:
            regions = image.drawing or Regions(0, 0, [])
            if image.dots and isinstance(regions, Regions):
                image.drawing = replace(regions, shapes=[*regions.shapes, *image.dots])

    def undrawn_message(self) -> str | None:
        """Say which marks are not used, if there are any."""
        if not self.undrawn:
            return None
        kinds = ", ".join(f"{count} {kind}" for kind, count in self.undrawn.most_common())
        remedy = " Points are used if unpainted pixels are set to ignore." if POINTS in self.undrawn else ""
        return f"The {self.format} export has marks without an area, which are not used: {kinds}.{remedy}"
