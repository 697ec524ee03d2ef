"""Reading an export of any format."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from semiseg import IGNORE
from semiseg.datasets.classes import read_class_table
from semiseg.datasets.names import find_background, is_background, is_ignore, split_named_in
from semiseg.errors import UserError
from semiseg.labeling import labelme
from semiseg.labeling.annotations import POINTS, UNPAINTED, AnnotatedImage, Export, Regions, reading
from semiseg.labeling.discovery import AnnotationFile, find_annotation_files
from semiseg.labeling.locating import locate_images, prefer_originals

Unpainted = Literal["background", "ignore"]
log = logging.getLogger(__name__)


def read_export(
    path: Path, root: Path | None = None, *, unpainted: Unpainted = "background", keep_blank: bool = False
) -> Export | None:
    """Read the annotations in a file, zip or folder, or return None if it holds none.

    Args:
        path: An export, or a dataset that holds one or several.
        root: Where to look for images besides the export itself.
        unpainted: What the pixels outside every region are.
        keep_blank: Take images with nothing drawn on them as labelled. CVAT and COCO exports list
            the images that nobody has opened in just the same way, so by default they are left out.
    """
    files = find_annotation_files(path)
    export = read_annotation_files(files, unpainted, with_dots=unpainted == "ignore")
    if export is None:
        return None
    if not keep_blank:
        drawn = [image for image in export.images if image.submitted or not image.is_blank()]
        if blank := len(export.images) - len(drawn):
            log.info(f"{blank} images in {path} have nothing drawn on them, and count as unlabelled.")
        export.images = drawn

    folders = [file.export_folder for file in files]
    locate_images(export.images, [*folders, root] if root else folders)
    if root:
        prefer_originals(export.images, root)
    labelme_files = {file.path for file in files if file.read is labelme.read_shapes}
    for image in export.images:
        if image.image is None and image.source in labelme_files:
            with reading(image.source):
                image.image = labelme.embedded_image(image.source)
    export.images = without_repeats(export.images)
    return export


def read_annotation_files(
    files: Sequence[AnnotationFile], unpainted: Unpainted, with_dots: bool
) -> Export | None:
    """Read all the files as one export, without looking for its images."""
    parts = []
    for file in files:
        with reading(file.path):
            part = file.read(file.path)
        if part is None:
            continue
        # A Labelme file is named after its image, so only its folders can name a split.
        place = file.path.parent if part.format == labelme.FORMAT else file.path
        split = split_named_in(place.relative_to(file.export_folder).as_posix())
        for image in part.images:
            image.split = image.split or split
        part.files += [file.archive or file.path, *(image.source for image in part.images)]
        parts.append(part)
    if not parts:
        return None
    export = Export(
        format=" and ".join(dict.fromkeys(part.format for part in parts)),
        classes=[name for part in parts for name in part.classes],
        images=[image for part in parts for image in part.images],
        skipped=[name for part in parts for name in part.skipped],
        undrawn=sum((part.undrawn for part in parts), Counter()),
        files=[file for part in parts for file in part.files],
    )
    if with_dots:
        export.draw_dots()
    elif dots := sum(len(image.dots) for image in export.images):
        export.undrawn[POINTS] = dots
    if not parts[0].classes:  # Labelme and Label Studio declare none, but a labels.txt can give their order.
        folders = {folder for file in files for folder in (file.export_folder, file.path.parent)}
        listings = sorted(folder / "labels.txt" for folder in folders if (folder / "labels.txt").is_file())
        tables = [read_class_table(path, known=_labels_in_use(export), keep_ignore=True) for path in listings]
        export.classes = [name for table in tables for name in table.names] + export.classes
        export.files += listings
    number_classes(export, unpainted)
    return export


def _labels_in_use(export: Export) -> set[str]:
    drawings = [image.drawing for image in export.images if isinstance(image.drawing, Regions)]
    return {label for drawing in drawings for label, _ in drawing.shapes}


def number_classes(export: Export, unpainted: Unpainted) -> None:
    """Settle `export.classes`: the declared ones in their order, then the other labels in use, sorted."""
    in_use = sorted(_labels_in_use(export), key=lambda label: (not is_background(label), label))
    labels = list(dict.fromkeys([*export.classes, *in_use]))
    if unpainted == "background" and find_background(labels) is None:
        labels.insert(0, "background")
    classes: list[str] = []
    indices = {}
    for label in labels:
        if is_ignore(label):
            indices[label] = IGNORE
        elif is_background(label) and (background := find_background(classes)) is not None:
            indices[label] = background
        else:
            indices[label] = len(classes)
            classes.append(label)
    if len(classes) > UNPAINTED:
        raise UserError(
            f"The {export.format} export has {len(classes)} classes. Merge them to {UNPAINTED} or fewer."
        )
    export.classes = classes
    fill = find_background(classes) if unpainted == "background" else None
    shared_classes = tuple(classes)
    for image in export.images:
        image.classes, image.indices = shared_classes, indices
        image.unpainted = IGNORE if fill is None else fill


def without_repeats(images: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
    """Keep one of each image's equal annotations, and refuse different ones."""
    kept: dict[object, AnnotatedImage] = {}
    for image in images:
        first = kept.setdefault(image.image or (image.source, image.name), image)
        if first.drawing != image.drawing:
            raise UserError(
                f"{image.image or image.name} has two different annotations: {first.name} in {first.source}, "
                f"and {image.name} in {image.source}. Name one file as the export, or remove one annotation."
            )
    return list(kept.values())
