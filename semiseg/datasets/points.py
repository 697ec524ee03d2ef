"""`points.csv`: labels that name the class of single pixels."""

import csv
import io
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from semiseg import IGNORE
from semiseg.datasets.lists import find_listed
from semiseg.datasets.names import is_ignore
from semiseg.errors import UserError
from semiseg.io.files import as_text_cell, from_text_cell, read_lines, short_hash, write_durably
from semiseg.io.images import read_header

FILE_NAME = "points.csv"
COLUMNS = ("path", "x", "y", "class")
RADIUS_SHARE = 0.003
"""Of the image's diagonal. In training a point is a disc, so that resizing keeps it."""


class Point(NamedTuple):
    """One answer: a pixel of the upright image, and its class or `__ignore__`."""

    path: str
    x: int
    y: int
    name: str


def has_points_header(file: Path) -> bool:
    """Tell a `points.csv` of ours from another file of that name."""
    return _find_header(read_lines(file)) is not None


def read_points(file: Path) -> list[Point]:
    """Read the answers in order. Of several for one pixel, the last counts."""
    lines = read_lines(file)
    if (header := _find_header(lines)) is None:
        raise UserError(f"{file} lacks the header {','.join(COLUMNS)}. Add it as the first line.")
    header_number, separator, titles = header
    points = {}
    for number, line in lines.items():
        cells = _cells(line, separator)
        if number <= header_number or not any(cells):
            continue
        try:
            path, x, y, name = (cells[titles.index(column)] for column in COLUMNS)
            if not path or not name:
                raise ValueError
            point = Point(from_text_cell(path), _pixel(x), _pixel(y), from_text_cell(name))
        except IndexError, ValueError, OverflowError:
            raise UserError(
                f"{file}, line {number}: {line!r} is not a path, two pixel positions and a class. "
                "Correct or remove the line."
            ) from None
        points[point[:3]] = point
    return list(points.values())


def write_points(file: Path, points: Iterable[Point]) -> None:
    """Replace the file, and return once it is on the disk."""
    text = io.StringIO()
    rows = [(as_text_cell(point.path), point.x, point.y, as_text_cell(point.name)) for point in points]
    csv.writer(text, lineterminator="\n").writerows([COLUMNS, *rows])
    write_durably(file, text.getvalue())


def points_by_image(file: Path, root: Path, images: set[str]) -> dict[str, list[Point]]:
    """Read a file's points, and find their images as a list's are found."""
    points = read_points(file)
    written = list(dict.fromkeys(point.path for point in points))
    image_of = dict(zip(written, find_listed(written, images, root=root), strict=True))
    by_image: dict[str, list[Point]] = {}
    for point in points:
        if len(image_of[point.path]) != 1:
            raise UserError(
                f"{file} has points on {point.path}, which is not exactly one image in {root}. "
                "Put the image back, or correct the path."
            )
        by_image.setdefault(image_of[point.path][0], []).append(point)
    return by_image


def disc_radius(height: int, width: int) -> int:
    """Return the radius of a point in training."""
    return max(1, round(RADIUS_SHARE * math.hypot(height, width)))


def paint_points(
    mask: np.ndarray, points: Sequence[Point], indices: Mapping[str, int], as_discs: bool
) -> None:
    """Give each point's pixels its class's index. "Cannot tell" changes nothing."""
    height, width = mask.shape
    radius = disc_radius(height, width) if as_discs else 0
    known = [point for point in points if not is_ignore(point.name)]
    for point in known:
        if not (0 <= point.x < width and 0 <= point.y < height):
            raise UserError(
                f"The point ({point.x}, {point.y}) lies outside {point.path}, which is {width} x {height}. "
                f"Correct it in {FILE_NAME}."
            )
        cv2.circle(mask, (point.x, point.y), radius, color=(indices[point.name],), thickness=cv2.FILLED)
    for point in known:  # A neighbour's disc may have covered it.
        mask[point.y, point.x] = indices[point.name]


@dataclass(eq=False)
class PointLabel:
    """An `Annotation` of points, in which every other pixel is unlabelled."""

    image: Path
    points: Sequence[Point]
    classes: tuple[str, ...]
    as_discs: bool = True
    """False for points that are scored, each of which counts once."""

    def __str__(self) -> str:
        return f"the points of {self.points[0].path}"

    def name_and_version(self) -> tuple[str, str]:
        """Return a name, and a hash of the points."""
        return f"points of {self.image}", short_hash([*self.points, *self.classes, self.as_discs])

    def render(self) -> np.ndarray:
        """Return uint8 [H, W] indices into `classes`."""
        mask = np.full(read_header(self.image).size, IGNORE, np.uint8)
        paint_points(
            mask, self.points, {name: index for index, name in enumerate(self.classes)}, self.as_discs
        )
        return mask


def _find_header(lines: Mapping[int, str]) -> tuple[int, str, list[str]] | None:
    for number, line in list(lines.items())[:5]:
        separator = max(",;\t", key=line.count)
        titles = [cell.lower() for cell in _cells(line, separator)]
        if set(COLUMNS) <= set(titles):
            return number, separator, titles
    return None


def _cells(line: str, separator: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]


def _pixel(cell: str) -> int:
    if re.fullmatch(r"[1-9]\d{0,2}[.,]\d{3}", cell):  # A thousand and some, or one and a bit?
        raise ValueError
    return math.floor(float(cell.replace(",", ".")))
