"""COCO JSON: polygons, and run lengths both compressed and plain."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from pycocotools import mask as coco_mask

from semiseg.datasets.names import IGNORE_LABEL
from semiseg.io.files import JsonObject, read_json
from semiseg.io.predicted import NOTE
from semiseg.labeling.annotations import AnnotatedImage, Export, Regions
from semiseg.labeling.shapes import Patch, Polygon, Shape, decode_coco


@dataclass(frozen=True)
class RunLengths:
    """A `Shape` of column-major run lengths over the whole image."""

    size: list[int]
    counts: str | list[int]

    def rasterise(self, width: int, height: int) -> Patch:
        """Expand the runs."""
        if self.size != [height, width]:
            raise ValueError(f"run lengths of size {self.size} lie on an image of {[height, width]}")
        runs = self.counts if isinstance(self.counts, list) else _decompress(self.counts)
        if sum(runs) != width * height or min(runs) < 0:
            raise ValueError(f"run lengths add up to {sum(runs)}, not {width * height}")
        rle = coco_mask.frPyObjects({"size": self.size, "counts": runs}, height, width)
        return Patch(0, 0, decode_coco(rle))


def _decompress(text: str) -> list[int]:
    """pycocotools does not show these runs, and leaves memory uninitialised where they fall short.

    A number is groups of five bits from the lowest up. From the fourth on, it is added to the last but one.
    """
    runs: list[int] = []
    number = shift = 0
    for character in text:
        code = ord(character) - ord("0")
        number |= (code & 0b11111) << shift
        shift += 5
        is_last_group = not code & 0b100000
        if is_last_group:
            if code & 0b10000:
                number -= 1 << shift
            runs.append(number + (runs[-2] if len(runs) > 2 else 0))
            number = shift = 0
    return runs


def read_instances(path: Path) -> Export | None:
    """Read a COCO file. Return None if it holds a model's results, or boxes alone."""
    content = read_json(path)
    if not isinstance(content, dict) or not any(each.get("segmentation") for each in content["annotations"]):
        return None
    if NOTE in (content.get("info") or ()):  # `predict` wrote it.
        return None
    categories = sorted(content["categories"], key=lambda category: category["id"])
    names = {category["id"]: str(category["name"]) for category in categories}
    by_image = defaultdict(list)
    for annotation in content["annotations"]:
        if annotation["category_id"] not in names:
            raise ValueError(f"category {annotation['category_id']} is used but not declared")
        by_image[annotation["image_id"]].append(annotation)
    if unlisted := by_image.keys() - {image["id"] for image in content["images"]}:
        raise ValueError(f"image {unlisted.pop()!r} is annotated but not listed")

    # Roboflow exports only finished images, and adds a parent category that nothing belongs to.
    is_roboflow = path.name == "_annotations.coco.json"
    used = {annotation["category_id"] for annotation in content["annotations"]}
    parents = {each.get("supercategory") for each in categories if each.get("supercategory") != each["name"]}
    classes = [name for key, name in names.items() if key in used or name not in parents]

    images = []
    for image in content["images"]:
        if not isinstance(image["file_name"], str):
            raise ValueError(f"image {image['id']!r} has the file_name {image['file_name']!r}")
        shapes = _shapes(by_image[image["id"]], names)
        regions = Regions(int(image["width"]), int(image["height"]), shapes, has_order=False)
        images.append(AnnotatedImage(image["file_name"], source=path, drawing=regions, submitted=is_roboflow))
    return Export("COCO JSON", classes, images)


def _shapes(annotations: list[JsonObject], names: dict[int, str]) -> list[tuple[str, Shape]]:
    shapes: list[tuple[str, Shape]] = []
    for annotation in annotations:
        label, outline = names[annotation["category_id"]], annotation.get("segmentation")
        if isinstance(outline, dict):
            shapes.append((label, RunLengths(outline["size"], outline["counts"])))
        elif outline and outline[0]:
            parts = outline if isinstance(outline[0], list) else [outline]
            shapes += [(label, Polygon(part)) for part in parts]
        elif annotation.get("bbox"):
            # An object is somewhere in this box, so it cannot count as background.
            x, y, width, height = map(float, annotation["bbox"])
            shapes.insert(0, (IGNORE_LABEL, Polygon.box(x, y, x + width, y + height)))
    return shapes
