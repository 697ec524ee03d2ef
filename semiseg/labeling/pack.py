"""Packing a query for an annotation tool.

A pack only grows: every query gets files of its own number, and no mask is written twice.
"""

import csv
import hashlib
import io
import shlex
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from semiseg import IGNORE
from semiseg.io.files import file_digest, write_text
from semiseg.io.images import is_plain_photo, read_header, read_image
from semiseg.io.pictures import to_rgb
from semiseg.labeling import cvat, label_studio, mask_folder
from semiseg.labeling.manifest import Manifest, mask_digest
from semiseg.labeling.pack_items import PackItem
from semiseg.runs.folder import RunFolder

PackFormat = Literal["cvat", "label_studio", "folder"]
WRITERS = {"cvat": cvat.write_pack, "label_studio": label_studio.write_pack, "folder": mask_folder.write_pack}


def expected_export(format: PackFormat, run: RunFolder) -> Path:
    """Return where the instructions ask for the finished labels to be."""
    return {"cvat": run.path / "export.zip", "label_studio": run.path / "export.json"}.get(format, run.pack)


def pack_query(
    format: PackFormat,
    query: Sequence[tuple[str, float]],
    *,
    root: Path,
    classes: Sequence[str],
    predict: Callable[[Path], np.ndarray] | None,
    run: RunFolder,
) -> str:
    """Pack images into the run's `to_label` folder, and return instructions for labelling them.

    Args:
        format: The tool.
        query: Paths and scores, the most wanted first.
        root: The folder that the paths are relative to.
        classes: Class names, or none if they are not known yet.
        predict: Gives the pre-annotation of an image file, as indices into `classes`.
        run: The run that the labels will be imported into.
    """
    manifest = Manifest.load(run.pack)
    manifest.classes = list(classes)
    identity = hashlib.sha256(repr([path for path, _ in query]).encode()).hexdigest()[:32]
    if identity not in manifest.queries:
        manifest.queries.append(identity)
    prefix = run.pack.resolve() / f"query_{manifest.queries.index(identity) + 1:02d}"
    table = io.StringIO()
    rows = csv.writer(table, lineterminator="\n")
    rows.writerow(["rank", "score", "image"])

    def items() -> Iterator[PackItem]:
        for rank, (path, score) in enumerate(query, 1):
            content, suffix = _viewable(root / path)
            packed = manifest.add(path, file_digest(root / path), suffix)
            mask = None
            if predict and classes:
                mask = _pre_annotation(predict(root / path), root / path, len(classes))
                if (digest := mask_digest(mask, classes)) not in packed.suggestions:
                    packed.suggestions.append(digest)
                # Noted before it is written, or an interrupted pack would pass for a person's work.
                if format == "folder":
                    manifest.save(run.pack)
            # The prefix keeps a spreadsheet from taking a name such as =1+1.png for a formula.
            rows.writerow([rank, f"{score:.6g}", f"./{packed.file}"])
            yield PackItem(packed.file, content, rank=rank, score=float(score), pre_annotation=mask)
        manifest.save(run.pack)

    steps = WRITERS[format](items(), classes, prefix)
    write_text(prefix.with_suffix(".csv"), "\ufeff" + table.getvalue())

    export = expected_export(format, run).resolve()
    if format != "folder":
        steps.append(f"Save the export as {export}.")
    numbered = [f"{number}. {step}" for number, step in enumerate(steps, 1)]
    instructions = "\n".join([f"Packed {len(query)} images into {prefix.parent}", *numbered])
    command = shlex.join(["semiseg", "import", str(export), "--run_dir", str(run.path.resolve())])
    write_text(prefix.with_suffix(".txt"), f"{instructions}\n{len(steps) + 1}. {command}\n")
    return instructions


def _viewable(image: Path) -> tuple[bytes, str]:
    """Return the file itself if every tool shows it alike, or else an upright 8-bit PNG, with its suffix."""
    if is_plain_photo(image):
        return image.read_bytes(), image.suffix
    content = io.BytesIO()
    Image.fromarray(to_rgb(read_image(image))).save(content, "PNG", compress_level=3)
    return content.getvalue(), ".png"


def _pre_annotation(prediction: np.ndarray, image: Path, class_count: int) -> np.ndarray:
    size = read_header(image).size
    if prediction.shape != size:
        raise ValueError(f"The prediction for {image} has shape {prediction.shape}, not {size}.")
    return np.where(prediction < class_count, prediction, IGNORE).astype(np.uint8)
