"""The files that each tool takes. A writer gets `DESTINATION/query_NN`, and returns the next steps."""

import io
import json
import math
import os
import re
import shlex
import zipfile
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from semiseg import IGNORE
from semiseg.datasets.names import IGNORE_LABEL, find_background
from semiseg.io.files import atomic_path, write_json, write_text
from semiseg.io.images import write_mask
from semiseg.labeling import brush
from semiseg.labeling.mask_folder import BLACK, Colour, palette_colour, read_lines

IMPORT_COMMAND = "semiseg import {} --run_dir RUN"


class Item(NamedTuple):
    file: str
    content: bytes
    rank: int
    score: float
    mask: np.ndarray | None

    @property
    def stem(self) -> str:
        return os.path.splitext(self.file)[0]


def _labels(classes: Sequence[str], reserved: str) -> dict[int, tuple[str, Colour]]:
    """Each class as a tool can spell it. Black is kept for the background, even when class 0 is not that."""
    background = find_background(classes)
    return {
        index: (re.sub(reserved, "_", name), palette_colour(index or background or len(classes)))
        for index, name in enumerate(classes)
        if index != background
    }


def _hex(colour: Colour) -> str:
    return f"#{bytes(colour).hex()}"


def _copy_image(item: Item, folder: Path) -> None:
    if not (path := folder / "images" / item.file).exists():
        with atomic_path(path) as partial:
            partial.write_bytes(item.content)


def write_cvat(items: Iterable[Item], classes: Sequence[str], prefix: Path) -> str:
    labels = _labels(classes, reserved=r":|^#")
    legend = [("background", BLACK), *labels.values()]
    # CVAT refuses undeclared values, so ignored pixels are left unpainted.
    colours = np.zeros((256, 3), np.uint8)
    for index, (_, colour) in labels.items():
        colours[index] = colour
    images_zip, masks_zip = Path(f"{prefix}_images.zip"), Path(f"{prefix}_annotations.zip")
    stems = []
    with (
        atomic_path(images_zip) as images_path,
        atomic_path(masks_zip) as masks_path,
        zipfile.ZipFile(images_path, "w") as images,
        zipfile.ZipFile(masks_path, "w") as masks,
    ):
        for item in items:
            images.writestr(item.file, item.content)
            if item.mask is not None:
                png = io.BytesIO()
                Image.fromarray(colours[item.mask]).save(png, "PNG")
                masks.writestr(f"SegmentationClass/{item.stem}.png", png.getvalue())
                stems.append(item.stem)
        lines = [f"{name}:{','.join(map(str, colour))}::\n" for name, colour in legend]
        masks.writestr("labelmap.txt", "# label:color_rgb:parts:actions\n" + "".join(lines))
        masks.writestr("ImageSets/Segmentation/default.txt", "".join(f"{stem}\n" for stem in stems))
    if not stems:
        masks_zip.unlink()

    steps = [f"In CVAT, create a task from {images_zip.name}, with the sorting method 'Predefined'."]
    if classes:
        raw = [
            {"name": name, "color": _hex(colour), "type": "any", "attributes": []} for name, colour in legend
        ]
        write_json(Path(f"{prefix}_labels.json"), raw)
        steps.append(f"Paste {prefix.name}_labels.json into its labels' Raw tab.")
    if stems:
        steps.append(f"Upload annotations: {masks_zip.name}, as 'Segmentation mask 1.1'.")
    steps.append("Label the images, and export the task as 'Segmentation mask 1.1'.")
    return _numbered(*steps, IMPORT_COMMAND.format("EXPORT.zip"))


def write_label_studio(items: Iterable[Item], classes: Sequence[str], prefix: Path) -> str:
    labels = _labels(classes, reserved=r"\$")
    tasks = []
    for item in items:
        _copy_image(item, prefix.parent)
        score = item.score if math.isfinite(item.score) else None
        address = "/data/local-files/?d=" + quote(f"images/{item.file}")
        task: dict[str, Any] = {
            "data": {"image": address, "name": item.file, "rank": item.rank, "score": score}
        }
        if item.mask is not None:
            regions = [
                _brush_region(f"r{item.rank}c{index}", name, inside)
                for index, (name, _) in labels.items()
                if (inside := item.mask == index).any()
            ]
            task["predictions"] = [{"model_version": "semiseg", "score": score, "result": regions}]
        tasks.append(task)
    write_text(Path(f"{prefix}_tasks.json"), json.dumps(tasks))

    offered = list(labels.values()) or [("object", palette_colour(1))]
    if (background := find_background(classes)) is not None:
        offered.append((classes[background], BLACK))
    write_text(Path(f"{prefix}_config.xml"), _labelling_config([*offered, (IGNORE_LABEL, (128, 128, 128))]))
    rename = "" if classes else " Replace the label 'object' with your classes."
    return _numbered(
        "Start Label Studio: LABEL_STUDIO_LOCAL_FILES_SERVING_ENABLED=true "
        f"LABEL_STUDIO_LOCAL_FILES_DOCUMENT_ROOT={shlex.quote(str(prefix.parent))} label-studio",
        f"Create a project, and paste {prefix.name}_config.xml as its labelling setup.{rename}",
        f"In Settings > Cloud Storage, add {prefix.parent / 'images'} as Local files. Do not sync it.",
        f"Import {prefix.name}_tasks.json, label and submit the tasks, and export them as JSON.",
        IMPORT_COMMAND.format("EXPORT.json"),
    )


def _brush_region(identifier: str, label: str, inside: np.ndarray) -> dict[str, Any]:
    return {
        "id": identifier,
        "type": "brushlabels",
        "from_name": "brush",
        "to_name": "image",
        "original_width": inside.shape[1],
        "original_height": inside.shape[0],
        "image_rotation": 0,
        "value": {"format": "rle", "rle": brush.encode(inside), "brushlabels": [label]},
    }


def _labelling_config(labels: Sequence[tuple[str, Colour]]) -> str:
    view = ElementTree.Element("View")
    ElementTree.SubElement(view, "Image", name="image", value="$image", zoom="true", zoomControl="true")
    for tag, name in (("BrushLabels", "brush"), ("PolygonLabels", "polygon")):
        ElementTree.SubElement(view, "Header", value=name.capitalize(), size="5")
        tool = ElementTree.SubElement(view, tag, name=name, toName="image")
        for label, colour in labels:
            ElementTree.SubElement(tool, "Label", value=label, background=_hex(colour))
    ElementTree.indent(view)
    return ElementTree.tostring(view, "unicode") + "\n"


def write_folder(items: Iterable[Item], classes: Sequence[str], prefix: Path) -> str:
    folder = prefix.parent
    # The masks of earlier packs depend on the order of this list, so it is only added to.
    listed = read_lines(folder / "classes.txt") if (folder / "classes.txt").is_file() else []
    listed += [name for name in classes if name not in listed]
    write_text(folder / "classes.txt", "".join(f"{name}\n" for name in listed))
    positions = np.full(256, IGNORE, np.uint8)
    positions[: len(classes)] = [listed.index(name) for name in classes]
    (folder / "masks").mkdir(exist_ok=True)
    for item in items:
        _copy_image(item, folder)
        if item.mask is not None and not (path := folder / "masks" / f"{item.stem}.png").exists():
            write_mask(path, positions[item.mask])
    legend = ", ".join(f"{index} {name} {_hex(palette_colour(index))}" for index, name in enumerate(listed))
    return _numbered(
        f"Label the files in images/, in the order of {prefix.name}.csv.",
        "For each, correct or create the PNG of the same name in masks/.",
        f"Paint class numbers or their colours: {legend}."
        if listed
        else "Paint class numbers, and name them in classes.txt, one a line from 0 (usually background).",
        IMPORT_COMMAND.format(shlex.quote(str(folder))),
    )


def _numbered(*steps: str) -> str:
    return "\n".join(f"{number}. {step}" for number, step in enumerate(steps, 1))
