"""Packing a query for an annotation tool.

A destination only grows: every query gets files of its own number, and no mask is written twice.
"""

import csv
import hashlib
import io
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from semiseg import IGNORE
from semiseg.errors import UserError
from semiseg.io.files import file_digest, write_text
from semiseg.io.images import image_header, image_size, read_image, to_rgb
from semiseg.labeling.manifest import Manifest, mask_digest
from semiseg.labeling.pack_formats import Item, write_cvat, write_folder, write_label_studio

WRITERS = {"cvat": write_cvat, "label_studio": write_label_studio, "folder": write_folder}


def pack_query(
    format: Literal["cvat", "label_studio", "folder"],
    root: Path,
    query: Sequence[tuple[str, float]],
    classes: Sequence[str],
    predict: Callable[[str], np.ndarray] | None,
    destination: Path,
) -> str:
    """Pack images into the folder `destination`, and return instructions for the annotator.

    Args:
        format: The tool.
        root: The folder that the query's paths are relative to.
        query: Paths and scores, the most wanted first.
        classes: Class names, or none if they are not known yet.
        predict: Gives the pre-annotation of a path, as indices into `classes` on the upright image.
        destination: May hold earlier packs.
    """
    if format not in WRITERS:
        raise UserError(f"The format {format!r} is unknown. Choose one of {', '.join(WRITERS)}.")
    if not query:
        return "No images were chosen, so nothing was packed."
    manifest = Manifest.load(destination)
    manifest.classes = list(classes)
    identity = hashlib.sha256(repr([path for path, _ in query]).encode()).hexdigest()[:32]
    if identity not in manifest.queries:
        manifest.queries.append(identity)
    prefix = destination.resolve() / f"query_{manifest.queries.index(identity) + 1:02d}"
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    rows.writerow(["rank", "score", "image"])

    def items() -> Iterator[Item]:
        for rank, (path, score) in enumerate(query, 1):
            content, suffix = _viewable(root / path)
            packed = manifest.add(path, file_digest(root / path), suffix)
            mask = _suggestion(predict(path), root / path, len(classes)) if predict and classes else None
            if mask is not None and (digest := mask_digest(mask, classes)) not in packed.suggestions:
                packed.suggestions.append(digest)
                # Noted before it is written, or an interrupted pack would pass for a person's work.
                if format == "folder":
                    manifest.save(destination)
            # The prefix keeps a spreadsheet from taking a name such as =1+1.png for a formula.
            rows.writerow([rank, f"{score:.6g}", f"./{packed.file}"])
            yield Item(packed.file, content, rank, float(score), mask)
        manifest.save(destination)

    instructions = WRITERS[format](items(), classes, prefix)
    write_text(prefix.with_suffix(".csv"), "\ufeff" + table.getvalue())
    instructions = f"Packed {len(query)} images into {prefix.parent}\n{instructions}"
    write_text(prefix.with_suffix(".txt"), instructions + "\n")
    return instructions


def _viewable(image: Path) -> tuple[bytes, str]:
    """The file itself if every tool shows it alike; otherwise an upright 8-bit PNG of it."""
    suffix = os.path.splitext(image)[1]
    if image_header(image)[1] == 1 and suffix.lower() in (".jpg", ".jpeg", ".png"):
        with Image.open(image) as picture:
            plain = picture.mode in ("L", "RGB", "P") and ";16" not in str(picture.tile)
            if plain and picture.format in ("JPEG", "PNG"):
                return image.read_bytes(), suffix
    content = io.BytesIO()
    Image.fromarray(to_rgb(read_image(image))).save(content, "PNG", compress_level=3)
    return content.getvalue(), ".png"


def _suggestion(prediction: np.ndarray, image: Path, class_count: int) -> np.ndarray:
    if prediction.shape != image_size(image):
        raise ValueError(f"The prediction for {image} has shape {prediction.shape}, not {image_size(image)}.")
    return np.where(prediction < class_count, prediction, IGNORE).astype(np.uint8)
