"""Label Studio's JSON and JSON-MIN exports."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs, unquote, urlsplit

from semiseg.io.files import read_json
from semiseg.labeling import brush
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.shapes import Bitmap, Patch, Polygon, Shape

Json = dict[str, Any]


@dataclass(frozen=True)
class Brush:
    rle: bytes

    def rasterise(self, width: int, height: int) -> Patch:
        return Patch(0, 0, brush.decode_alpha(self.rle, width, height) > 127)


def read_label_studio(path: Path) -> Export | None:
    content = read_json(path)
    finished: dict[str, list[Json]] = {}
    skipped = []
    for task in content if isinstance(content, list) else [content]:
        if "annotation_id" in task:
            task = _from_minimal(task)
        name = _image_name(task)
        for annotation in task.get("annotations", []):
            if annotation.get("was_cancelled"):
                skipped.append(name)
            else:
                finished.setdefault(name, []).append(annotation)
    images = []
    for name, annotations in finished.items():
        best = max(
            reversed(annotations), key=lambda a: (bool(a.get("ground_truth")), a.get("updated_at") or "")
        )
        images.append(AnnotatedImage(name, path, _regions(best["result"]), submitted=True))
    return Export("Label Studio JSON", [], images, [name for name in skipped if name not in finished])


def _from_minimal(row: Json) -> Json:
    """JSON-MIN flattens a task's data and its regions into one object."""
    values = [value for values in row.values() if isinstance(values, list) for value in values]
    result = [{**value, "value": value} for value in values if isinstance(value, dict)]
    return {"data": row, "annotations": [{"result": result, "updated_at": row.get("updated_at")}]}


def _image_name(task: Json) -> str:
    texts = [value for value in task["data"].values() if isinstance(value, str)]
    address = task["data"].get("image") or next((text for text in texts if "/" in text), None) or texts[0]
    url = urlsplit(address)
    if "local-files" in url.path:
        return parse_qs(url.query.replace("+", "%2B"))["d"][0]
    name = unquote(url.path)
    return name if Path(name).suffix else task.get("file_upload") or name


def _regions(results: list[Json]) -> Regions | None:
    # With a separate <Labels> tag, a region's label is another result with the same id.
    labels = {result["id"]: label for result in results if "id" in result and (label := _label(result))}
    shapes, size = [], None
    for result in results:
        if result.get("type") != "labels" and (shape := _shape(result)):
            if not (label := _label(result) or labels.get(result.get("id"))):
                raise ValueError(f"region {result.get('id')} has no label")
            shapes.append((label, shape))
            size = int(result["original_width"]), int(result["original_height"])
    return Regions(*size, shapes) if size else None


def _label(result: Json) -> str | None:
    values = result.get("value", {}).items()
    return next((str(names[0]) for key, names in values if key.endswith("labels") and names), None)


def _shape(result: Json) -> Shape | None:
    """None for results without an area, such as choices and key points."""
    value = result.get("value", {})
    if "rle" in value:
        return Brush(bytes(list(value["rle"])))
    if "imageDataURL" in value:
        return Bitmap(value["imageDataURL"].partition(",")[2])
    if "vertices" in value:
        raise ValueError("vector regions are not supported; draw brushes or polygons")
    if not value.keys() & {"points", "radiusX", "height"}:
        return None
    per_x, per_y = result["original_width"] / 100, result["original_height"] / 100
    if "points" in value:
        return Polygon([coordinate for x, y in value["points"] for coordinate in (x * per_x, y * per_y)])
    x, y = value["x"] * per_x, value["y"] * per_y
    if "radiusX" in value:
        shape = Polygon.ellipse(x, y, value["radiusX"] * per_x, value["radiusY"] * per_y)
    else:
        shape = Polygon.box(x, y, x + value["width"] * per_x, y + value["height"] * per_y)
    return shape.rotated(value.get("rotation", 0), x, y)
