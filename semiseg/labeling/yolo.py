"""YOLO segmentation: a text file of polygons for each image, in a `labels` folder beside `images`."""

import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from semiseg.datasets.classes import read_class_table
from semiseg.datasets.names import IGNORE_LABEL
from semiseg.io.files import read_lines
from semiseg.io.folders import find_files
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions, reading
from semiseg.labeling.shapes import Patch, Polygon, Shape, checked_points
from semiseg.runs.settings import read_settings

FOLDER = "labels"
LARGEST_SHARE = 1.5
"""Coordinates are shares of the image's sides. Tools let them stray a little past its edge."""
PROBED_FILES = 50
_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*\d+(\.0*)?([ \t]+[-+\d.eE]+){4,}")
_CLASS_LISTS = ("classes.txt", "obj.names")


@dataclass(frozen=True)
class RelativePolygon:
    """A `Shape` whose coordinates are shares of the image's width and height."""

    coordinates: list[float]

    def rasterise(self, width: int, height: int) -> Patch:
        """Scale and fill it."""
        points = checked_points(self.coordinates) * (width, height)
        return Polygon(points.ravel().tolist()).rasterise(width, height)


def holds_labels(folder: Path, names: list[str]) -> bool:
    """Tell whether one of a folder's first text files that are not empty starts as YOLO's do."""
    texts = (folder / name for name in names if name.lower().endswith(".txt"))
    filled = (path for path in texts if path.is_file() and path.stat().st_size)
    for _, path in zip(range(PROBED_FILES), filled, strict=False):
        with path.open("rb") as file:
            if _LINE.match(file.read(256)):
                return True
    return False


def read_labels(folder: Path) -> Export | None:
    """Read all below a `labels` folder. Return None if it holds boxes or key points, and no outline."""
    names_file, names = _find_names(folder)
    if names_file and names_file.name not in _CLASS_LISTS and "kpt_shape" in read_settings(names_file):
        return None
    rows_by_file = {}
    for name in find_files(folder):
        if name.lower().endswith(".txt") and Path(name).name.lower() not in _CLASS_LISTS:
            with reading(folder / name):
                rows_by_file[name] = [_numbers(line) for line in read_lines(folder / name).values()]
    rows = [row for rows in rows_by_file.values() for row in rows]
    if not any(len(coordinates) >= 6 for _, coordinates in rows):
        return None
    names = names or {index: f"class_{index}" for index in sorted({index for index, _ in rows})}

    images = []
    for name, rows in rows_by_file.items():
        with reading(folder / name):
            regions = Regions(0, 0, [_shape(*row, names) for row in rows], has_order=False)
        image_name = f"{folder.parent.name}/images/{name}"
        images.append(AnnotatedImage(image_name, source=folder / name, drawing=regions, submitted=True))
    return Export("YOLO polygons", list(names.values()), images, files=[names_file] if names_file else [])


def _numbers(line: str) -> tuple[int, list[float]]:
    index, *coordinates = map(float, line.split())
    if len(coordinates) < 4 or len(coordinates) % 2:
        raise ValueError(f"a line has {len(coordinates)} coordinates, which is neither a box nor a polygon")
    if np.abs(coordinates).max() > LARGEST_SHARE:
        raise ValueError(f"the coordinate {max(coordinates):g} is no share of the image's side")
    return int(index), coordinates


def _shape(index: int, coordinates: list[float], names: dict[int, str]) -> tuple[str, Shape]:
    if index not in names:
        raise ValueError(f"class {index} is used, but only {len(names)} are named")
    if len(coordinates) > 4:
        return names[index], RelativePolygon(coordinates)
    # An object is somewhere in this box, so it cannot count as background.
    x, y, width, height = coordinates
    box = Polygon.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
    return IGNORE_LABEL, RelativePolygon(box.coordinates)


def _find_names(folder: Path) -> tuple[Path | None, dict[int, str]]:
    """Look in the folder, beside it, and one level up, where `train/labels` has its data.yaml."""
    for place in (folder, *folder.parents[:2]):
        for path in sorted([*place.glob("[!.]*.yaml"), *place.glob("[!.]*.yml")]):
            if b"names" in path.read_bytes() and (names := read_settings(path).get("names")):
                pairs = sorted(names.items()) if isinstance(names, dict) else enumerate(names)
                return path, {int(index): str(name) for index, name in pairs}
        for path in (place / name for name in _CLASS_LISTS):
            if path.is_file():
                return path, dict(enumerate(read_class_table(path).names))
    return None, {}
