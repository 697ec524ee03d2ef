"""From labels as they are stored to samples that read as indices into one list of classes."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from semiseg import IGNORE
from semiseg.datasets import benchmarks
from semiseg.datasets.classes import ClassOrder, ClassTable, find_class_table
from semiseg.datasets.discovery import DatasetFiles
from semiseg.datasets.mask_values import infer_decoder, values_in_names
from semiseg.datasets.masks import Label, MaskDecoder, MaskStatistics, RawMask, index_table, mask_statistics
from semiseg.datasets.names import find_background, find_class, is_background
from semiseg.datasets.points import PointLabel, paint_points
from semiseg.errors import UserError
from semiseg.io.images import align_mask, read_header, read_stored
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
    unknown_classes: tuple[int, ...] = ()
    """The classes that were added after this label was made, so that it cannot say where they are."""
    corrections: PointLabel | None = None
    """Points that are laid over the label."""

    def read_mask(self) -> np.ndarray:
        """Read upright class indices, uint8 [H, W], with 255 where there is no label."""
        header = read_header(self.file)
        mask = align_mask(self.decoder.read(self.label), header)
        if self.corrections:
            indices = {name: find_class(name, self.decoder.names) for name in self.corrections.classes}
            known = {name: IGNORE if index is None else index for name, index in indices.items()}
            paint_points(mask, self.corrections.points, known, as_discs=True)
        if header.no_data is not None and (missing := read_stored(self.file).missing()) is not None:
            mask[missing] = IGNORE
        return mask


def read_samples(
    files: DatasetFiles,
    labels: Mapping[str, Label],
    imported: Mapping[str, Path],
    points: Mapping[str, PointLabel],
    pool: Pool | None,
    model_classes: Sequence[str] | None,
) -> tuple[list[str], list[str], dict[str, Sample]]:
    """Return the classes, those of them that the dataset itself names, and each image's sample."""
    pool_classes = pool.classes if pool else []
    masks: dict[str, Label] = {}
    classes_of: dict[str, tuple[str, ...]] = {}
    for image, label in labels.items():
        if isinstance(label, Path | RawMask):
            masks[image] = label
        else:
            classes_of[image] = label.classes
    annotated_classes = set(classes_of.values())
    table = _class_table(files, has_masks=bool(masks))
    if table.names:
        files.other_files_read.add(files.relative(Path(table.origin)))
    mask_decoder = MaskDecoder(table.names)
    if masks or (files.benchmark and not files.export_classes):
        mask_decoder = _mask_decoder(files, list(masks.values()), table, model_classes)
        log.info(f"The masks hold {mask_decoder.description}.")
    if masks and annotated_classes and not (table.names or model_classes):
        files.problems.errors.append(
            f"{files.root} holds both mask files, such as {masks[min(masks)]}, and an annotation export. "
            "Name the masks' classes in classes.txt to use both, or choose one with --data.labeled."
        )

    has_labels = bool(labels or imported)
    exports = [each for each in files.export_classes if each in annotated_classes or not has_labels]
    if files.layout.class_masks:
        exports.append(files.mask_classes)
    imported_classes = pool_classes if imported else []
    point_classes = next((label.classes for label in points.values()), ())
    own_names = [*mask_decoder.names, *chain(*exports)]
    names = [*own_names, *imported_classes, *point_classes]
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
    for_annotations = {
        each: in_final_order(MaskDecoder.of_indices(each)) for each in (*annotated_classes, point_classes)
    }
    for_imports = in_final_order(MaskDecoder.of_indices(imported_classes))

    def indices_of(names: Iterable[str]) -> set[int]:
        return {order.index(name) for name in names} - {IGNORE}

    of_imports = indices_of([*imported_classes, *point_classes])
    unknown_to_dataset = of_imports - indices_of(own_names)
    samples = {}
    for image, label in {**labels, **imported}.items():
        unknown = unknown_to_dataset
        if pool and image in imported:
            decoder = for_imports
            unknown = of_imports - indices_of(imported_classes[: pool.entries[image].known_classes])
        elif image in classes_of:
            decoder = for_annotations[classes_of[image]]
        else:
            decoder = (
                for_train_ids if isinstance(label, Path) and label.stem.endswith("TrainIds") else for_masks
            )
        samples[image] = Sample(
            image,
            files.root / image,
            label,
            decoder,
            unknown_classes=tuple(sorted(unknown)),
            corrections=points.get(image),
        )
    for image in points.keys() - samples.keys():
        samples[image] = Sample(image, files.root / image, points[image], for_annotations[point_classes])
    return order.classes, [order.classes[index] for index in sorted(indices_of(own_names))], samples


def _class_table(files: DatasetFiles, has_masks: bool) -> ClassTable:
    class_files = [] if files.benchmark else files.layout.class_files
    if files.export_classes and not has_masks:  # An export names its classes in files of its own.
        class_files = [path for path in class_files if path.lower() == "classes.txt"]
    return find_class_table(files.source.classes, files.root, class_files)


def _mask_decoder(
    files: DatasetFiles, masks: Sequence[Label], table: ClassTable, model_classes: Sequence[str] | None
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
        list(readable.values()),
        table,
        files.problems,
        mask_values=mask_values,
        ignore_values=ignore_values,
        objects=source.objects,
    )
