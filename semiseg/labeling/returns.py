"""Reading the labels that come back from a tool, and tying them to the pool's images."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from semiseg.datasets.problems import Problems
from semiseg.datasets.source import MaskSettings
from semiseg.errors import UserError
from semiseg.io.archives import unpack
from semiseg.io.files import file_digest
from semiseg.labeling import label_studio, mask_folder
from semiseg.labeling.annotations import AnnotatedImage, Export
from semiseg.labeling.discovery import find_annotation_files
from semiseg.labeling.locating import ExportedName, match_exported
from semiseg.labeling.manifest import MANIFEST_NAME, Manifest, PackedImage
from semiseg.labeling.pre_annotations import PreAnnotations
from semiseg.labeling.reader import number_classes, read_annotation_files, without_repeats
from semiseg.runs.pool import Pool

log = logging.getLogger(__name__)


@dataclass
class Answers:
    """What came back, by each image's path from the root."""

    finished: dict[str, AnnotatedImage] = field(default_factory=dict)
    untouched: set[str] = field(default_factory=set)
    """Blank, or as they were pre-annotated."""
    skipped: set[str] = field(default_factory=set)
    pixels: np.ndarray = field(default_factory=lambda: np.zeros(256, np.int64))
    """The finished images' pixels of each of the export's indices."""


@dataclass
class _Target:
    """Where a name in an export leads."""

    path: str | None
    packed: PackedImage | None


def read_returned(
    path: Path, classes: Sequence[str], settings: MaskSettings, problems: Problems, with_dots: bool
) -> Export:
    """Read a tool's export, or else a folder of masks. Unpainted pixels are given no class."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the file, zip or folder that your tool exported.")
    if path.is_file() and path.suffix.lower() == ".zip":
        path = unpack(path)
        entries = list(path.iterdir())
        if len(entries) == 1 and (entries[0] / "masks").is_dir():
            path = entries[0]
    files = find_annotation_files(path)
    if (path / MANIFEST_NAME).exists():  # The archives in a pack are the ones that went out.
        files = [file for file in files if file.export_folder == path]
    if export := read_annotation_files(files, unpainted="ignore", with_dots=with_dots):
        if settings.classes or settings.mask_values or settings.ignore_values:
            raise UserError(
                f"{path} is a {export.format} export, which declares its own classes. "
                "Leave out --data.*, which is for a plain folder of masks."
            )
        if message := export.undrawn_message():
            problems.warnings.append(message)
        return export
    holds_images_alone = (path / "images").is_dir() and not (path / "masks").is_dir()
    if path.is_dir() and not holds_images_alone:
        export = mask_folder.read_mask_folder(path, classes, settings, problems)
        number_classes(export, unpainted="ignore")
        if export.images:
            return export
    raise UserError(
        f"{path} holds no labels. Give a CVAT, COCO, YOLO, VIA or Labelme export, Label Studio's JSON export "
        "with submitted annotations, or a folder whose masks/ holds PNG files named after the images."
    )


def sort_answers(
    export: Export,
    pool: Pool,
    problems: Problems,
    *,
    root: Path,
    images: Sequence[str],
    manifests: Sequence[Manifest],
    accept_unchanged: bool,
) -> Answers:
    """Find each annotation's image among `images`, and tell finished labels from untouched ones."""
    targets = _locate(export, pool, root, images, manifests)
    skipped_targets = targets[len(export.images) :]
    answers = Answers(skipped={target.path for target in skipped_targets if target.path})
    accepted, pre_annotations = [], PreAnnotations(manifests, export)
    for image, target in zip(export.images, targets, strict=False):
        may_be_untouched = not image.submitted and not accept_unchanged
        if may_be_untouched and image.is_blank():
            answers.untouched.add(target.path or image.name)
            continue
        if target.path is None:
            _report_missing(image, target, root, problems)
            continue
        image.image = root / target.path
        try:
            mask = image.paint()
        except UserError as error:
            problems.errors.append(str(error))
            continue
        if may_be_untouched and pre_annotations.include(image, mask, target.packed):
            answers.untouched.add(target.path)
        else:
            accepted.append(image)
            answers.finished[target.path] = image
            answers.pixels += np.bincount(mask.ravel(), minlength=256)
    try:
        without_repeats(accepted)
    except UserError as error:
        problems.errors.append(str(error))
    answers.untouched -= answers.finished.keys()
    return answers


def _report_missing(image: AnnotatedImage, target: _Target, root: Path, problems: Problems) -> None:
    if target.packed:
        log.warning(f"{root / target.packed.path} was removed or changed, so its label is not imported.")
    else:
        problems.errors.append(
            f"{image.name} is not an image in {root}. Copy it there, or remove it from the export."
        )


def _locate(
    export: Export, pool: Pool, root: Path, images: Sequence[str], manifests: Sequence[Manifest]
) -> list[_Target]:
    """Return a target for each of the export's images, then for each skipped name.

    They are sought among the packed images, which may have been renamed since, and then among `images`.
    """
    names = [ExportedName.of(image) for image in export.images]
    names += [ExportedName(name) for name in export.skipped]
    from_label_studio = label_studio.FORMAT in export.format
    packed_images = [_find_packed(name, manifests, from_label_studio) for name in names]
    matches = match_exported(
        [name for name, packed in zip(names, packed_images, strict=True) if packed is None],
        images,
        preferred=pool.entries,
        folders_must_agree=True,
        masks_have_affixes=export.format == mask_folder.FORMAT,
    )
    remaining_matches = iter(matches)
    path_by_digest = {entry.digest: path for path, entry in pool.entries.items()}
    packed_by_path = {image.path: image for manifest in manifests for image in manifest.images.values()}
    targets = []
    for packed in packed_images:
        if packed is None:
            path = next(remaining_matches)
            targets.append(_Target(path, packed_by_path.get(path or "")))
        elif (root / packed.path).is_file() and file_digest(root / packed.path) == packed.digest:
            targets.append(_Target(packed.path, packed))
        else:
            targets.append(_Target(path_by_digest.get(packed.digest), packed))
    return targets


def _find_packed(
    name: ExportedName, manifests: Sequence[Manifest], from_label_studio: bool
) -> PackedImage | None:
    # Label Studio sees the pack's images/ folder, and CVAT only what is inside it.
    spellings = [name.text, name.text.removeprefix("images/")]
    for spelling in reversed(spellings) if from_label_studio else spellings:
        found = [image for manifest in manifests if (image := manifest.find(spelling, is_mask=name.is_mask))]
        if len({image.digest for image in found}) == 1:
            return replace(found[0], suggestions=[digest for image in found for digest in image.suggestions])
    return None
