"""The table of each class's area in each image."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from semiseg.errors import UserError
from semiseg.io.files import as_text_cell, write_text

FILE_NAME = "class_areas.csv"
HEADER = ("image", "class", "pixels", "share", "square_metres")


class Areas(NamedTuple):
    """What one mask holds."""

    pixels: np.ndarray  # of each value
    pixel_area: float | None = None  # in square metres, for a projected GeoTIFF


def write_areas(folder: Path, areas: Mapping[str, Areas], classes: Sequence[str]) -> None:
    """Write a row for each image and class, and keep the rows of other images from earlier calls."""
    path, names = folder / FILE_NAME, {as_text_cell(name) for name in areas}
    rows: list[Sequence[object]] = []
    if path.exists():
        header, *earlier = list(csv.reader(io.StringIO(path.read_text(encoding="utf-8-sig")))) or [[]]
        if tuple(header) != HEADER:
            raise UserError(
                f"The masks are written, but {path} is not semiseg's table. Move it, and predict again."
            )
        rows += [row for row in earlier if row and row[0] not in names]
    for name, (pixels, pixel_area) in areas.items():
        counts = pixels[: len(classes)].tolist()
        for kind, count in zip(classes, counts, strict=True):
            metres = "" if pixel_area is None else round(count * pixel_area, 4)
            rows.append(
                [as_text_cell(name), as_text_cell(kind), count, round(count / max(1, sum(counts)), 6), metres]
            )
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows([HEADER, *rows])
    write_text(path, "\ufeff" + text.getvalue())
