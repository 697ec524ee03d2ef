"""CVAT for images 1.1: one XML file of polygons, masks, boxes and ellipses."""

from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from semiseg.datasets.names import split_in
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.shapes import Patch, Polygon, Shape


@dataclass(frozen=True)
class BoxedRuns:
    """Row-major run lengths within a box, starting outside the mask."""

    runs: str
    left: int
    top: int
    width: int
    height: int

    def rasterise(self, width: int, height: int) -> Patch:
        runs = [int(run) for run in self.runs.split(",")]
        if not sum(runs) == self.width * self.height <= (width + 1) * (height + 1):
            raise ValueError(f"a mask of {sum(runs)} pixels has a box of {self.width}x{self.height}")
        inside = np.repeat(np.arange(len(runs)) % 2 == 1, runs)
        return Patch(self.left, self.top, inside.reshape(self.height, self.width))


def read_cvat_xml(path: Path) -> Export | None:
    root = ElementTree.parse(path).getroot()
    if root.find("track") is not None:
        raise ValueError("it holds video tracks, whereas 'CVAT for images 1.1' is needed")
    images = []
    for image in root.findall("image"):
        layers = sorted(image, key=lambda element: int(element.get("z_order", 0)))
        shapes = [(element.attrib["label"], shape) for element in layers if (shape := _shape(element))]
        regions = Regions(int(image.attrib["width"]), int(image.attrib["height"]), shapes)
        images.append(
            AnnotatedImage(image.attrib["name"], path, regions, split=split_in(image.get("subset", "")))
        )
    labels = [label for label in root.findall("meta//labels/label") if label.findtext("type") != "tag"]
    return Export("CVAT XML", [label.findtext("name", "") for label in labels], images) if images else None


def _shape(element: ElementTree.Element) -> Shape | None:
    """None for tags, points, lines and skeletons, which have no area."""

    def numbers(*keys: str) -> list[float]:
        return [float(element.attrib[key]) for key in keys]

    rotation = float(element.get("rotation", 0))
    match element.tag:
        case "polygon":
            return Polygon([float(value) for value in element.attrib["points"].replace(";", ",").split(",")])
        case "mask":
            return BoxedRuns(element.attrib["rle"], *map(int, numbers("left", "top", "width", "height")))
        case "box":
            left, top, right, bottom = numbers("xtl", "ytl", "xbr", "ybr")
            return Polygon.box(left, top, right, bottom).rotated(
                rotation, (left + right) / 2, (top + bottom) / 2
            )
        case "ellipse":
            return Polygon.ellipse(*numbers("cx", "cy", "rx", "ry")).rotated(rotation, *numbers("cx", "cy"))
    return None
