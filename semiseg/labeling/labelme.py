"""Labelme: one JSON file an image. Its own library needs Qt, so the shapes are drawn here, with Pillow."""

import base64
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from semiseg.io.files import atomic_path, cache_dir, file_digest, read_json
from semiseg.io.images import image_size
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.shapes import Bitmap, Patch, Shape, checked_points

LINE_WIDTH = 10
POINT_RADIUS = 5


@dataclass(frozen=True)
class Figure:
    kind: str
    points: list[list[float]]

    def rasterise(self, width: int, height: int) -> Patch:
        points = checked_points(self.points)
        canvas = Image.new("1", (width, height))
        pen = ImageDraw.Draw(canvas)
        match self.kind:
            case "polygon" | "oriented_rectangle":
                pen.polygon(points.ravel().tolist(), fill=1, outline=1)
            case "rectangle":
                pen.rectangle([*points.min(0), *points.max(0)], fill=1)
            case "line" | "linestrip":
                pen.line(points.ravel().tolist(), fill=1, width=LINE_WIDTH)
            case "circle" | "point":
                radius = math.dist(*points) if self.kind == "circle" else POINT_RADIUS
                pen.ellipse([*points[0] - radius, *points[0] + radius], fill=1, outline=1)
            case _:
                raise ValueError(f"the shape type {self.kind!r} is unknown")
        box = canvas.getbbox() or (0, 0, 1, 1)
        return Patch(box[0], box[1], np.asarray(canvas.crop(box)))


def read_labelme(path: Path) -> Export:
    content = read_json(path)
    name = content["imagePath"].replace("\\", "/")
    # A pair that was renamed or moved still holds the old path.
    if (beside := path.with_suffix(Path(name).suffix)).is_file():
        name = beside.name
    height, width = content.get("imageHeight"), content.get("imageWidth")
    if not (height and width):
        height, width = image_size(path.parent / name)
    shapes = [(str(shape["label"]), _shape(shape)) for shape in content["shapes"]]
    image = AnnotatedImage(name, path, Regions(int(width), int(height), shapes), submitted=True)
    return Export("Labelme", [], [image])


def embedded_image(path: Path) -> Path | None:
    """The copy of the image that Labelme keeps inside its file by default, written to the cache."""
    if not (data := read_json(path).get("imageData")):
        return None
    content = base64.b64decode(data)
    suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    image = cache_dir("labelme") / file_digest(path) / f"{path.stem}{suffix}"
    if not image.exists():
        with atomic_path(image) as partial:
            partial.write_bytes(content)
    return image


def _shape(shape: dict[str, Any]) -> Shape:
    if shape.get("shape_type") == "mask":
        left, top = checked_points(shape["points"]).min(0)
        return Bitmap(shape["mask"], int(left), int(top))
    return Figure(shape.get("shape_type") or "polygon", shape["points"])
