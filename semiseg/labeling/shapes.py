"""Shapes that rasterise themselves. Each gives a patch, so that small shapes are cheap on large images."""

import base64
import io
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image, ImageDraw
from pycocotools import mask as coco_mask

from semiseg.datasets.points import disc_radius

MAX_COORDINATE = 1e6
POLYLINE_WIDTH = 3
"""Pixels. The tools give a line no width, and people draw cracks and wires with it."""


class Patch(NamedTuple):
    """The pixels of a shape: a boolean array, and its corner in the image."""

    left: int
    top: int
    inside: np.ndarray

    @classmethod
    def of(cls, canvas: Image.Image) -> Patch:
        """Take what is drawn on a black and white picture of the whole image."""
        box = canvas.getbbox() or (0, 0, 1, 1)
        return cls(box[0], box[1], np.asarray(canvas.crop(box)))

    def paint(self, canvas: np.ndarray, value: int) -> None:
        """Set the pixels of `canvas` that the patch covers; it may hang over any edge."""
        inside = self.inside[max(-self.top, 0) :, max(-self.left, 0) :]
        window = canvas[max(self.top, 0) :, max(self.left, 0) :]
        rows, columns = np.minimum(inside.shape, window.shape)
        window[:rows, :columns][inside[:rows, :columns]] = value


class Shape(Protocol):
    """A region of an image."""

    def rasterise(self, width: int, height: int) -> Patch:
        """Return its pixels in an image of this size."""


def checked_points(coordinates: Sequence[float] | Sequence[Sequence[float]]) -> np.ndarray:
    """Return coordinates as [n, 2], and refuse those that lie absurdly far out."""
    points = np.array(coordinates, float).reshape(-1, 2)
    if not (np.abs(points) < MAX_COORDINATE).all():
        raise ValueError(f"a shape has the coordinate {np.abs(points).max()}")
    return points


def decode_coco(rle: Mapping[str, object]) -> np.ndarray:
    """Expand pycocotools' run lengths to a boolean array."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # pycocotools under NumPy 2
        return coco_mask.decode(rle).astype(bool)


@dataclass(frozen=True)
class Polygon:
    """A `Shape` that pycocotools fills, as CVAT and every reader of COCO files do."""

    coordinates: list[float]

    @classmethod
    def box(cls, left: float, top: float, right: float, bottom: float) -> Polygon:
        """Make an upright rectangle."""
        return cls([left, top, right, top, right, bottom, left, bottom])

    @classmethod
    def ellipse(cls, x: float, y: float, radius_x: float, radius_y: float) -> Polygon:
        """Make an upright ellipse about (x, y)."""
        angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)
        return cls(np.c_[x + radius_x * np.cos(angles), y + radius_y * np.sin(angles)].ravel().tolist())

    def rotated(self, degrees: float, x: float, y: float) -> Polygon:
        """Turn it clockwise about (x, y)."""
        cos, sin = np.cos(np.radians(degrees)), np.sin(np.radians(degrees))
        points = (checked_points(self.coordinates) - (x, y)) @ [[cos, sin], [-sin, cos]] + (x, y)
        return Polygon(points.ravel().tolist())

    def rasterise(self, width: int, height: int) -> Patch:
        """Fill it within its bounding box."""
        points = checked_points(self.coordinates)
        if len(points) < 3:
            return Patch(0, 0, np.zeros((0, 0), bool))
        corner = np.clip(np.floor(points.min(0)), 0, (width - 1, height - 1)).astype(int)
        columns, rows = np.clip(np.ceil(points.max(0)) + 1 - corner, 1, (width, height) - corner).astype(int)
        (rle,) = coco_mask.frPyObjects([(points - corner).ravel().tolist()], rows, columns)
        return Patch(corner[0], corner[1], decode_coco(rle))


@dataclass(frozen=True)
class Polyline:
    """A `Shape` along some points."""

    coordinates: list[float]

    def rasterise(self, width: int, height: int) -> Patch:
        """Draw the line."""
        canvas = Image.new("1", (width, height))
        points = checked_points(self.coordinates).ravel().tolist()
        ImageDraw.Draw(canvas).line(points, fill=1, width=POLYLINE_WIDTH, joint="curve")
        return Patch.of(canvas)


@dataclass(frozen=True)
class Dot:
    """A `Shape` around a point. With a `unit`, its place is counted in such shares of the image's sides."""

    x: float
    y: float
    unit: float | None = None

    def rasterise(self, width: int, height: int) -> Patch:
        """Fill a small disc."""
        x, y = (self.x * self.unit * width, self.y * self.unit * height) if self.unit else (self.x, self.y)
        radius = disc_radius(height, width) + 0.5
        return Polygon.ellipse(x, y, radius, radius).rasterise(width, height)


@dataclass(frozen=True)
class Bitmap:
    """A `Shape` given as a base64 PNG, whose opaque pixels, or else its non-black ones, are inside."""

    png: str
    left: int = 0
    top: int = 0

    def rasterise(self, width: int, height: int) -> Patch:
        """Decode the PNG."""
        with Image.open(io.BytesIO(base64.b64decode(self.png))) as image:
            if "A" in image.getbands():
                return Patch(self.left, self.top, np.asarray(image.getchannel("A")) > 127)
            return Patch(self.left, self.top, np.atleast_3d(np.asarray(image)).max(-1) > 0)
