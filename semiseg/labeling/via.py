"""The VGG Image Annotator (VIA): the JSON exports of versions 1 and 2, and its project files."""

import math
from pathlib import Path

from semiseg.errors import first_few
from semiseg.io.files import JsonObject, read_json
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.shapes import Dot, Polygon, Polyline, Shape

CLASS_ATTRIBUTES = ("class", "label", "category", "name", "type")
"""Of several attributes, the first of these that is in use holds the class."""
UNNAMED = "object"


def read_regions(path: Path) -> Export:
    """Read each file's regions."""
    content = read_json(path)
    entries = content.get("_via_img_metadata", content).values() if isinstance(content, dict) else content
    regions_of = {}
    for entry in entries:
        regions = entry["regions"]
        regions_of[entry["filename"]] = list(regions.values()) if isinstance(regions, dict) else regions
    attribute = _class_attribute([region for regions in regions_of.values() for region in regions])
    images = []
    for name, regions in regions_of.items():
        shapes = []
        dots: list[tuple[str, Shape]] = []
        for region in regions:
            if shape := _shape(region["shape_attributes"]):
                shapes.append((_label(region, attribute, image=name), shape))
            else:
                place = region["shape_attributes"]
                dots.append((_label(region, attribute, image=name), Dot(place["cx"], place["cy"])))
        images.append(
            AnnotatedImage(name, source=path, drawing=Regions(0, 0, shapes, has_order=False), dots=dots)
        )
    return Export("VIA JSON", classes=[], images=images)


def _class_attribute(regions: list[JsonObject]) -> str | None:
    in_use = {
        key.lower(): key for each in regions for key, value in each["region_attributes"].items() if value
    }
    if len(in_use) <= 1:
        return next(iter(in_use.values()), None)
    if known := [in_use[key] for key in CLASS_ATTRIBUTES if key in in_use]:
        return known[0]
    raise ValueError(f"its regions have the attributes {first_few(in_use)}; call the class's one 'class'")


def _label(region: JsonObject, attribute: str | None, image: str) -> str:
    if attribute is None:
        return UNNAMED
    value = region["region_attributes"].get(attribute)
    names = [name for name, is_ticked in value.items() if is_ticked] if isinstance(value, dict) else [value]
    if len(names) != 1 or names[0] is None or not str(names[0]).strip():
        raise ValueError(f"a region of {image} does not have exactly one {attribute!r}")
    return str(names[0]).strip()


def _shape(shape: JsonObject) -> Shape | None:
    match shape["name"]:
        case "polygon" | "polyline":
            points = zip(shape["all_points_x"], shape["all_points_y"], strict=True)
            coordinates = [coordinate for point in points for coordinate in point]
            # Version 1 has no way to close a polyline but to end it where it began.
            is_closed = shape["name"] == "polygon" or coordinates[:2] == coordinates[-2:]
            return Polygon(coordinates) if is_closed else Polyline(coordinates)
        case "rect":
            return Polygon.box(
                shape["x"], shape["y"], shape["x"] + shape["width"], shape["y"] + shape["height"]
            )
        case "circle":
            return Polygon.ellipse(shape["cx"], shape["cy"], shape["r"], shape["r"])
        case "ellipse":
            upright = Polygon.ellipse(shape["cx"], shape["cy"], shape["rx"], shape["ry"])
            return upright.rotated(math.degrees(shape.get("theta", 0)), x=shape["cx"], y=shape["cy"])
        case "point":
            return None
    raise ValueError(f"the shape {shape['name']!r} is unknown")
