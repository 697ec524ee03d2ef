"""Label Studio: its JSON and JSON-MIN exports, and the tasks and setup that it imports."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import parse_qs, quote, unquote, urlsplit
from xml.etree import ElementTree

import numpy as np

from semiseg.datasets.names import IGNORE_LABEL, find_background
from semiseg.io.files import JsonObject, read_json, write_text
from semiseg.labeling import brush
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.mask_files import Colour
from semiseg.labeling.pack_items import BLACK, PackItem, hex_colour, palette_colour, tool_labels
from semiseg.labeling.shapes import Bitmap, Dot, Patch, Polygon, Shape

FORMAT = "Label Studio JSON"
GREY = (128, 128, 128)


@dataclass(frozen=True)
class Brush:
    """A `Shape` painted with the brush or the magic wand."""

    rle: bytes

    def rasterise(self, width: int, height: int) -> Patch:
        """Take the pixels that are more than half opaque."""
        return Patch(0, 0, brush.decode_alpha(self.rle, width, height) > 127)


def read_tasks(path: Path) -> Export:
    """Read each task's ground truth, or else its latest annotation."""
    content = read_json(path)
    finished: dict[str, list[JsonObject]] = {}
    cancelled = []
    for task in content if isinstance(content, list) else [content]:
        if "annotation_id" in task:
            task = _from_json_min(task)
        name = _image_name(task)
        for annotation in task.get("annotations", []):
            if annotation.get("was_cancelled"):
                cancelled.append(name)
            else:
                finished.setdefault(name, []).append(annotation)
    images, undrawn = [], Counter[str]()
    for name, annotations in finished.items():
        results = max(reversed(annotations), key=_precedence)["result"]
        regions = _regions(results)
        marks = [kind for result in results if (kind := _kind_without_area(result))]
        dots = [dot for result in results if (dot := _dot(result))]
        undrawn.update(
            kind for result in results if not _dot(result) and (kind := _kind_without_area(result))
        )
        # A choice or a key point alone does not say that all of the image is background.
        is_finished = regions is not None or not marks
        images.append(AnnotatedImage(name, source=path, drawing=regions, submitted=is_finished, dots=dots))
    skipped = [name for name in cancelled if name not in finished]
    return Export(FORMAT, classes=[], images=images, skipped=skipped, undrawn=undrawn)


def _precedence(annotation: JsonObject) -> tuple[bool, str]:
    return bool(annotation.get("ground_truth")), annotation.get("updated_at") or ""


def _from_json_min(row: JsonObject) -> JsonObject:
    """JSON-MIN flattens a task's data and its regions into one object."""
    values = [value for values in row.values() if isinstance(values, list) for value in values]
    regions = [value for value in values if isinstance(value, dict)]
    # The magic wand's regions are listed twice, once without their label.
    labeled = {str(region["rle"]) for region in regions if "rle" in region and _label({"value": region})}
    regions = [each for each in regions if _label({"value": each}) or str(each.get("rle")) not in labeled]
    result = [{**region, "value": region} for region in regions]
    result += [{"type": "choices"} for key in ("choice", "choices") if row.get(key)]
    return {"data": row, "annotations": [{"result": result, "updated_at": row.get("updated_at")}]}


def _image_name(task: JsonObject) -> str:
    texts = [value for value in task["data"].values() if isinstance(value, str)]
    paths = [text for text in texts if "/" in text]
    url = urlsplit(task["data"].get("image") or (paths or texts)[0])
    if "local-files" in url.path:
        return parse_qs(url.query.replace("+", "%2B"))["d"][0]
    name = unquote(url.path)
    return name if Path(name).suffix else task.get("file_upload") or name


def _regions(results: list[JsonObject]) -> Regions | None:
    # With a separate <Labels> tag, a region's label is another result with the same id.
    labels = {result["id"]: label for result in results if "id" in result and (label := _label(result))}
    shapes, size = [], None
    for result in results:
        shape = None if result.get("type") == "labels" else _shape(result)
        if shape is None:
            continue
        label = _label(result) or labels.get(result.get("id"))
        if not label:
            raise ValueError(f"region {result.get('id')} has no label")
        shapes.append((label, shape))
        size = int(result["original_width"]), int(result["original_height"])
    return Regions(*size, shapes) if size else None


def _dot(result: JsonObject) -> tuple[str, Shape] | None:
    value = result.get("value", {})
    if not value.get("keypointlabels"):
        return None
    return str(value["keypointlabels"][0]), Dot(value["x"], value["y"], unit=0.01)


def _kind_without_area(result: JsonObject) -> str | None:
    if result.get("type") == "labels" or _shape(result):
        return None
    return str(result.get("type") or "keypoint")


def _label(result: JsonObject) -> str | None:
    values = result.get("value", {}).items()
    return next((str(names[0]) for key, names in values if key.endswith("labels") and names), None)


def _shape(result: JsonObject) -> Shape | None:
    """Return None for results without an area, such as choices and key points."""
    value = result.get("value", {})
    if "rle" in value:
        return Brush(bytes(list(value["rle"])))
    if "imageDataURL" in value:
        return Bitmap(value["imageDataURL"].partition(",")[2])
    if "vertices" in value:
        raise ValueError("vector regions are not supported; draw brushes or polygons")
    if value.keys().isdisjoint({"points", "radiusX", "height"}):
        return None
    # Coordinates are percentages of the image's sides.
    x_unit, y_unit = result["original_width"] / 100, result["original_height"] / 100
    if "points" in value:
        return Polygon([coordinate for x, y in value["points"] for coordinate in (x * x_unit, y * y_unit)])
    x, y = value["x"] * x_unit, value["y"] * y_unit
    if "radiusX" in value:
        shape = Polygon.ellipse(x, y, value["radiusX"] * x_unit, value["radiusY"] * y_unit)
    else:
        shape = Polygon.box(x, y, x + value["width"] * x_unit, y + value["height"] * y_unit)
    return shape.rotated(value.get("rotation", 0), x=x, y=y)


def write_pack(items: Iterable[PackItem], classes: Sequence[str], prefix: Path) -> list[str]:
    """Write the images, the tasks and the labelling setup, and return the steps to follow."""
    labels = tool_labels(classes, reserved=r"\$")
    tasks = []
    for item in items:
        item.copy_to(prefix.parent)
        tasks.append(_task(item, labels))
    write_text(Path(f"{prefix}_tasks.json"), json.dumps(tasks))

    offered = list(labels.values()) or [("object", palette_colour(1))]
    if (background := find_background(classes)) is not None:
        offered.append((classes[background], BLACK))
    write_text(Path(f"{prefix}_config.xml"), _labelling_setup([*offered, (IGNORE_LABEL, GREY)]))
    renaming = "" if classes else " Replace the label 'object' with your classes."
    return [
        "Start Label Studio: LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(prefix.parent))} label-studio",
        f"Create a project, and paste {prefix.name}_config.xml as its labelling setup.{renaming}",
        f"In Settings > Cloud Storage, add {prefix.parent / 'images'} as Local files. Do not sync it.",
        f"Import {prefix.name}_tasks.json, label and submit the tasks, and export them as JSON.",
    ]


def _task(item: PackItem, labels: dict[int, tuple[str, Colour]]) -> JsonObject:
    score = item.score if math.isfinite(item.score) else None
    address = "/data/local-files/?d=" + quote(f"images/{item.file}")
    task: JsonObject = {"data": {"image": address, "name": item.file, "rank": item.rank, "score": score}}
    if item.pre_annotation is not None:
        regions = [
            _brush_region(f"r{item.rank}c{index}", name, inside)
            for index, (name, _) in labels.items()
            if (inside := item.pre_annotation == index).any()
        ]
        task["predictions"] = [{"model_version": "semiseg", "score": score, "result": regions}]
    return task


def _brush_region(identifier: str, label: str, inside: np.ndarray) -> JsonObject:
    height, width = inside.shape
    return {
        "id": identifier,
        "type": "brushlabels",
        "from_name": "brush",
        "to_name": "image",
        "original_width": width,
        "original_height": height,
        "image_rotation": 0,
        "value": {"format": "rle", "rle": brush.encode(inside), "brushlabels": [label]},
    }


def _labelling_setup(labels: Sequence[tuple[str, Colour]]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    for tag, name in (("BrushLabels", "brush"), ("PolygonLabels", "polygon")):
        ElementTree.SubElement(view, "Header", value=name.capitalize(), size="5")
        tool = ElementTree.SubElement(view, tag, name=name, toName="image")
        for label, colour in labels:
            ElementTree.SubElement(tool, "Label", value=label, background=hex_colour(colour))
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"
