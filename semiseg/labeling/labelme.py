"""Labelme: one JSON file an image. Its own library needs Qt, so the shapes are drawn here, with Pillow."""

import base64
import math
from dataclasses import dataclass
from pathlib import Path

from PIL import Image, ImageDraw

from semiseg.io.cache import DiskCache
from semiseg.io.files import JsonObject, file_digest, read_json, write_bytes
from semiseg.io.images import is_image, read_header
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.shapes import Bitmap, Patch, Shape, checked_points

FORMAT = "Labelme"
CACHE_GB = 100
"""Runs read embedded images from the cache, so it must hold all of a dataset's."""
LINE_WIDTH = 10
POINT_RADIUS = 5


@dataclass(frozen=True)
class Figure:
    """A `Shape` of one of Labelme's kinds, given by its points."""

    kind: str
    points: list[list[float]]

    def rasterise(self, width: int, height: int) -> Patch:
        """Draw it as Labelme's own converter does."""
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
        return Patch.of(canvas)


def read_shapes(path: Path) -> Export:
    """Read one image's file."""
    content = read_json(path)
    name = content["imagePath"].replace("\\", "/")
    if not is_image(name):  # Some converters write the JSON file's own name.
        name = f"{Path(name).stem}.jpg"
    # A pair that was renamed or moved still holds the old path.
    if (beside := path.with_suffix(Path(name).suffix)).is_file():
        name = beside.name
    height, width = content.get("imageHeight"), content.get("imageWidth")
    if not (height and width):
        height, width = read_header(path.parent / name).size
    shapes = [(str(shape["label"]), _shape(shape)) for shape in content["shapes"]]
    regions = Regions(int(width), int(height), shapes)
    image = AnnotatedImage(name, source=path, drawing=regions, submitted=True)
    return Export(FORMAT, classes=[], images=[image])


def embedded_image(path: Path) -> Path | None:
    """Write the copy of the image that Labelme keeps inside its file to the cache, and return its path."""
    if not (data := read_json(path).get("imageData")):
        return None
    content = base64.b64decode(data)
    suffix = ".png" if content.startswith(b"\x89PNG") else ".jpg"
    cache, key = DiskCache("labelme", gigabytes=CACHE_GB), file_digest(path)
    if cache.get(key) is None:
        with cache.put(key, size=len(content)) as folder:
            folder.mkdir()
    image = cache.folder / key / f"{path.stem}{suffix}"
    if not image.exists():
        write_bytes(image, content)
    return image


def _shape(shape: JsonObject) -> Shape:
    if shape.get("shape_type") == "mask":
        left, top = checked_points(shape["points"]).min(0)
        return Bitmap(shape["mask"], int(left), int(top))
    return Figure(shape.get("shape_type") or "polygon", shape["points"])
