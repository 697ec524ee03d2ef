"""The catalogue: which images there are, which set each is in, and how its label is read."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path

import numpy as np

from semiseg import IGNORE
from semiseg.datasets import benchmarks
from semiseg.datasets.classes import ClassOrder, ClassTable, find_class_table
from semiseg.datasets.discovery import DatasetFiles
from semiseg.datasets.download import download_camvid
from semiseg.datasets.mask_values import infer_decoder, values_in_names
from semiseg.datasets.masks import Label, MaskDecoder, MaskStatistics, index_table, mask_statistics
from semiseg.datasets.names import find_background, is_background
from semiseg.datasets.pairing import EXPORT_SUFFIXES
from semiseg.datasets.problems import Problems
from semiseg.datasets.source import DataSource
from semiseg.datasets.splits import split_images
from semiseg.errors import UserError, first_few
from semiseg.io.files import short_hash
from semiseg.io.images import align_mask, read_header
from semiseg.labeling.reader import read_export
from semiseg.runs.pool import Pool

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Sample:
    """A labelled image."""

    path: str
    """Relative to the root."""
    file: Path
    label: Label
    decoder: MaskDecoder

    def read_mask(self) -> np.ndarray:
        """Read upright class indices, uint8 [H, W], with 255 where there is no label."""
        return align_mask(self.decoder.read(self.label), read_header(self.file))


@dataclass
class Catalog:
    """A dataset's classes and sets."""

    root: Path
    classes: list[str]
    labeled: list[Sample]
    val: list[Sample]
    test: list[Sample]
    unlabeled: list[str]
    """The pool, relative to the root. Nothing here leads to its masks."""
    problems: Problems = field(default_factory=Problems)
    """What was found wrong without opening the images."""
    with_hidden_mask: frozenset[str] = frozenset()
    """The pool images that have a mask on disk."""

    def hashes(self) -> dict[str, str]:
        """Hash each set: its paths and, for a labelled set, its masks and how they are read."""
        return {
            "labeled": self._hash(self.labeled),
            "val": self._hash(self.val),
            "test": self._hash(self.test),
            "unlabeled": short_hash(self.unlabeled),
        }

    def _hash(self, samples: Sequence[Sample]) -> str:
        masks = mask_statistics([sample.label for sample in samples], self.root)
        parts = []
        for sample, mask in zip(samples, masks, strict=True):
            if isinstance(mask, UserError):
                raise mask
            values = sorted(mask.histogram(by_colour=sample.decoder.by_colour))
            parts.append((sample.path, mask.digest, [sample.decoder.table.get(value) for value in values]))
        return short_hash(parts)


def build_catalog(
    source: DataSource,
    pool: Pool | None = None,
    *,
    revealed: Collection[str] | None = None,
    model_classes: Sequence[str] | None = None,
    for_training: bool = True,
    strict: bool = True,
) -> Catalog:
    """Find the data. Only the labels of labelled, validation and test images are opened.

    Args:
        source: The `--data.*` settings.
        pool: The record of a run. Images whose labels came back join the labelled set.
        revealed: Simulate labelling: hide all training labels but the starting set's and these images'.
        model_classes: A trained model's classes, to whose order the masks are mapped.
        for_training: False when a checkpoint is scored, which needs no training set.
        strict: Raise the errors that were found, instead of leaving them in `Catalog.problems`.
    """
    root, export = _locate_root(source)
    problems = Problems()
    files = DatasetFiles(root, source, problems, export)
    imported, query_rounds = {}, {}
    if pool and revealed is None:
        pool.follow_renames(root, files.images)
        imported, query_rounds = pool.imported_masks(), pool.answerable_rounds()
    split = split_images(
        files,
        query_rounds=query_rounds,
        imported=set(imported),
        revealed=None if revealed is None else set(revealed),
        for_training=for_training,
    )
    used = split.labeled | split.val | split.test
    if not used and not split.unlabeled and not problems.errors:
        remedy = "Check --data.root." if revealed is None else "A simulation needs images with masks."
        raise UserError(f"Found no usable image in {root}. {remedy}")
    _report_pairing(files, used - imported.keys())

    labels: dict[str, Label] = {}
    for image in sorted(used - imported.keys()):
        label = files.labels[image]
        labels[image] = root / label if isinstance(label, str) else label
    imported = {image: mask.absolute() for image, mask in imported.items() if image in used}
    classes, samples = _read_labels(files, labels, imported, pool.classes if pool else [], model_classes)
    if strict:
        problems.raise_errors()
    log.info(
        f"{len(split.labeled)} labelled, {len(split.unlabeled)} unlabelled, {len(split.val)} validation and "
        f"{len(split.test)} test images; {len(classes)} classes{': ' if classes else ''}"
        f"{first_few(classes, 12)}."
    )
    return Catalog(
        root=root,
        classes=classes,
        labeled=[samples[image] for image in sorted(split.labeled)],
        val=[samples[image] for image in sorted(split.val)],
        test=[samples[image] for image in sorted(split.test)],
        unlabeled=sorted(split.unlabeled),
        problems=problems,
        with_hidden_mask=frozenset(split.unlabeled & files.labels.keys()),
    )


def _locate_root(source: DataSource) -> tuple[Path, Path | None]:
    """Return the root folder, and the export if `--data.root` names one."""
    if source.root is None:
        raise UserError("--data.root is not set. Give the folder that holds the images.")
    root = Path(os.path.abspath(os.path.expanduser(source.root)))
    if source.download:
        if source.dataset not in (None, "camvid"):
            raise UserError(f"--data.download fetches CamVid only. Get {source.dataset} from its own site.")
        download_camvid(root)
    if root.is_dir():
        return root, None
    if not root.is_file() or root.suffix.lower() not in EXPORT_SUFFIXES:
        raise UserError(
            f"--data.root: there is no folder {source.root}. Give the folder that holds the images."
        )
    export = read_export(root, root.parent, keep_blank=True)
    annotated = export.images if export else []
    folders = [os.path.abspath(each.image.parent) for each in annotated if each.image]
    image_folder = Path(os.path.commonpath(folders or [str(root.parent)]))
    zip_brings_its_images = not image_folder.is_relative_to(root.parent)
    return image_folder if zip_brings_its_images else root.parent, root


def _report_pairing(files: DatasetFiles, used: set[str]) -> None:
    layout = files.layout
    for image in sorted(used & layout.ambiguous.keys()):
        files.problems.errors.append(
            f"The names do not say which mask belongs to {image}: see {first_few(layout.ambiguous[image])}. "
            "Remove one, or pair them in a list file for --data.labeled."
        )
    listed_masks = {label for label in files.labels.values() if isinstance(label, str)}
    if orphans := sorted(set(layout.orphans) - listed_masks - files.images):
        files.problems.warnings.append(
            f"{len(orphans)} masks have no image of the same name: {first_few(orphans)}."
        )


def _read_labels(
    files: DatasetFiles,
    labels: Mapping[str, Label],
    imported: Mapping[str, Path],
    pool_classes: Sequence[str],
    model_classes: Sequence[str] | None,
) -> tuple[list[str], dict[str, Sample]]:
    """Return the classes, and for each label a sample that reads as indices into them."""
    masks = [label for label in labels.values() if isinstance(label, Path)]
    annotated_classes = {label.classes for label in labels.values() if not isinstance(label, Path)}
    table = _class_table(files, has_masks=bool(masks))
    mask_decoder = MaskDecoder(table.names)
    if masks or (files.benchmark and not files.export_classes):
        mask_decoder = _mask_decoder(files, masks, table, model_classes)
        log.info(f"The masks hold {mask_decoder.description}.")
    if masks and annotated_classes and not (table.names or model_classes):
        files.problems.errors.append(
            f"{files.root} holds both mask files, such as {masks[0]}, and an annotation export. Name the "
            "masks' classes in classes.txt to use both, or choose one with --data.labeled."
        )

    has_labels = bool(labels or imported)
    exports = [each for each in files.export_classes if each in annotated_classes or not has_labels]
    imported_classes = pool_classes if imported else []
    names = [*mask_decoder.names, *chain(*exports), *imported_classes]
    if not masks and find_background(mask_decoder.names) is None:
        names.sort(key=lambda name: not is_background(name))
    order = ClassOrder(names or pool_classes, files.source.class_map or {}, model_classes)

    def in_final_order(decoder: MaskDecoder) -> MaskDecoder:
        return decoder.renumbered([order.index(name) for name in decoder.names], order.classes)

    for_masks = in_final_order(mask_decoder)
    for_train_ids = for_masks
    if (
        files.benchmark and not files.source.mask_values
    ):  # Cityscapes has such files beside its official ones.
        ignored = dict.fromkeys(files.source.parsed_ignore_values(), IGNORE)
        table_of_ids = index_table(range(len(mask_decoder.names))) | ignored
        for_train_ids = in_final_order(replace(mask_decoder, table=table_of_ids))
    for_annotations = {each: in_final_order(MaskDecoder.of_indices(each)) for each in annotated_classes}
    for_imports = in_final_order(MaskDecoder.of_indices(imported_classes))

    samples = {}
    for image, label in {**labels, **imported}.items():
        if image in imported:
            decoder = for_imports
        elif not isinstance(label, Path):
            decoder = for_annotations[label.classes]
        else:
            decoder = for_train_ids if label.stem.endswith("TrainIds") else for_masks
        samples[image] = Sample(path=image, file=files.root / image, label=label, decoder=decoder)
    return order.classes, samples


def _class_table(files: DatasetFiles, has_masks: bool) -> ClassTable:
    class_files = [] if files.benchmark else files.layout.class_files
    if files.export_classes and not has_masks:  # An export names its classes in files of its own.
        class_files = [path for path in class_files if path.lower() == "classes.txt"]
    return find_class_table(files.source.classes, files.root, class_files)


def _mask_decoder(
    files: DatasetFiles, masks: Sequence[Path], table: ClassTable, model_classes: Sequence[str] | None
) -> MaskDecoder:
    source = files.source
    measured = zip(masks, mask_statistics(masks, files.root), strict=True)
    readable = {path: result for path, result in measured if isinstance(result, MaskStatistics)}
    mask_values, ignore_values = source.parsed_mask_values(), source.parsed_ignore_values()

    if files.benchmark and not mask_values:
        decoder = benchmarks.official_decoder(files.benchmark, readable, files.problems)
        if source.classes and len(table.names) != len(decoder.names):
            raise UserError(
                f"{table.origin} names {len(table.names)} classes, "
                f"but {files.benchmark} has {len(decoder.names)}."
            )
        decoder.names = table.names or decoder.names
        decoder.table |= dict.fromkeys(ignore_values, IGNORE)
        return decoder

    if model_classes and not table.names and not source.class_map:
        table = ClassTable(list(model_classes), origin="the checkpoint")
        mask_values = mask_values or values_in_names(model_classes)
    return infer_decoder(
        list(readable.values()), table, files.problems, mask_values=mask_values, ignore_values=ignore_values
    )
