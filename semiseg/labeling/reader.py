"""Reading an export of any format."""

import filecmp
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from semiseg import IGNORE
from semiseg.datasets.matching import Wanted, match_images
from semiseg.datasets.names import find_background, is_background, is_ignore, split_in
from semiseg.errors import UserError
from semiseg.io.files import cache_dir
from semiseg.io.images import find_images
from semiseg.labeling.annotations import UNPAINTED, AnnotatedImage, Export, Regions, reading
from semiseg.labeling.discovery import Source, find_sources
from semiseg.labeling.labelme import embedded_image, read_labelme
from semiseg.labeling.mask_folder import MaskFile, read_lines

log = logging.getLogger(__name__)


def read_export(
    path: Path,
    root: Path | None = None,
    unpainted: Literal["background", "ignore"] = "background",
    keep_blank: bool = False,
) -> Export | None:
    """Read the annotations in a file, zip or folder, or return None if it holds none.

    Args:
        path: An export, or a dataset that holds one or several.
        root: Where to look for images besides the export itself.
        unpainted: What the pixels outside every region are.
        keep_blank: Take images with nothing drawn on them as labelled. CVAT and COCO exports list
            the images that nobody has opened in just the same way, so by default they are left out.
    """
    sources = find_sources(path)
    export = read_sources(sources, unpainted)
    if export is None:
        return None
    if not keep_blank:
        _drop_blank(export, path)
    _find_images(export.images, {source.folder for source in sources} | ({root} if root else set()))
    if root:
        _prefer_originals(export.images, root)
    labelme_files = {source.file for source in sources if source.read is read_labelme}
    for image in export.images:
        if image.image is None and image.source in labelme_files:
            with reading(image.source):
                image.image = embedded_image(image.source)
    export.images = without_repeats(export.images)
    return export


def read_sources(sources: Sequence[Source], unpainted: Literal["background", "ignore"]) -> Export | None:
    """All the files as one export, whose images are not looked for yet."""
    parts = []
    for file, read, folder in sources:
        with reading(file):
            part = read(file)
        if part:
            parts.append(part)
            # A Labelme file is named after its image, so only its folders can name a split.
            place = (file.parent if part.format == "Labelme" else file).relative_to(folder)
            for image in part.images:
                image.split = image.split or split_in(place.as_posix())
    if not parts:
        return None
    undeclared = [source for source in sources if not parts[0].classes]
    listings = sorted({folder / "labels.txt" for s in undeclared for folder in (s.folder, s.file.parent)})
    declared = [name for listing in listings if listing.is_file() for name in read_lines(listing)]
    export = Export(
        " and ".join(dict.fromkeys(part.format for part in parts)),
        declared + [name for part in parts for name in part.classes],
        [image for part in parts for image in part.images],
        [name for part in parts for name in part.skipped],
    )
    number_classes(export, unpainted)
    return export


def number_classes(export: Export, unpainted: Literal["background", "ignore"]) -> None:
    """Settle `export.classes`: the declared ones in their order, then the other labels in use, sorted."""
    drawings = [image.drawing for image in export.images if isinstance(image.drawing, Regions)]
    used = {label for drawing in drawings for label, _ in drawing.shapes}
    labels = list(dict.fromkeys([*export.classes, *sorted(used, key=lambda n: (not is_background(n), n))]))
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
    for image in export.images:
        image.indices, image.unpainted = indices, IGNORE if fill is None else fill


def wanted(image: AnnotatedImage, near: Path | None = None) -> Wanted:
    return Wanted(image.name, near, isinstance(image.drawing, MaskFile))


def without_repeats(images: Sequence[AnnotatedImage]) -> list[AnnotatedImage]:
    kept: dict[object, AnnotatedImage] = {}
    for image in images:
        first = kept.setdefault(image.image or (image.source, image.name), image)
        if first.drawing != image.drawing:
            raise UserError(
                f"{image.image or image.name} has two different annotations: {first.name} in {first.source}, "
                f"and {image.name} in {image.source}. Name one file as the export, or remove one annotation."
            )
    return list(kept.values())


def _drop_blank(export: Export, path: Path) -> None:
    blank: dict[str, bool] = {}  # untouched masks are all the same file, which is decoded once
    kept = []
    for image in export.images:
        if isinstance(image.drawing, MaskFile):
            if (digest := image.drawing.digest) not in blank:
                blank[digest] = image.is_blank()
            if not blank[digest]:
                kept.append(image)
        elif image.submitted or not image.is_blank():
            kept.append(image)
    if dropped := len(export.images) - len(kept):
        log.info(f"{dropped} images in {path} have nothing drawn on them, and count as unlabelled.")
    export.images = kept


def _find_images(images: Sequence[AnnotatedImage], folders: set[Path]) -> None:
    tops = {Path(os.path.abspath(folder)) for folder in folders}
    for image in images:
        beside = Path(os.path.abspath(image.source.parent / image.name))
        inside = any(beside.is_relative_to(top) for top in tops)
        if inside and not isinstance(image.drawing, MaskFile) and os.path.isfile(beside):
            image.image = beside
    if not (missing := [image for image in images if image.image is None]):
        return
    files = dict.fromkeys(f"{top.as_posix()}/{name}" for top in sorted(tops) for name in find_images(top))
    paths = (
        file for file in files if "/SegmentationClass/" not in file and "/SegmentationObject/" not in file
    )
    names = [wanted(image, Path(os.path.abspath(image.source.parent))) for image in missing]
    for image, path in zip(missing, match_images(names, paths), strict=True):
        image.image = Path(path) if path else None


def _prefer_originals(images: Sequence[AnnotatedImage], root: Path) -> None:
    """An archive's copy of an image gives way to the user's own file, which would else seem unlabelled."""
    archives = os.path.abspath(cache_dir("archives"))
    copies = defaultdict(list)
    for image in images:
        if image.image and image.image.is_relative_to(archives):
            copies[image.image.name].append(image)
    for name in find_images(root) if copies else []:
        namesakes = copies.get(name.rpartition("/")[2], [])
        for image in namesakes:
            if image.image and filecmp.cmp(image.image, root / name, shallow=False):
                image.image = Path(os.path.abspath(root / name))
                namesakes.remove(image)
                break
