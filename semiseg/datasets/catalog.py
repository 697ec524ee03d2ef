"""The catalogue: which images there are, which set each is in, and how its label is read."""

import logging
import os
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from semiseg import IGNORE
from semiseg.datasets import points as points_file
from semiseg.datasets.claims import flags_to_choose
from semiseg.datasets.discovery import DatasetFiles
from semiseg.datasets.download import download_camvid
from semiseg.datasets.holdout import Holdout
from semiseg.datasets.layout import parent_of
from semiseg.datasets.masks import mask_statistics
from semiseg.datasets.names import is_ignore
from semiseg.datasets.pairing import EXPORT_SUFFIXES
from semiseg.datasets.points import PointLabel
from semiseg.datasets.problems import Problems
from semiseg.datasets.samples import Sample, read_samples
from semiseg.datasets.source import DataSource
from semiseg.datasets.splits import Split, split_images
from semiseg.datasets.unused import Unused, account_for, not_understood_warning, summary_of
from semiseg.errors import UserError, first_few
from semiseg.io.files import short_hash
from semiseg.labeling.reader import read_export
from semiseg.runs.pool import Pool

log = logging.getLogger(__name__)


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
    unused: Unused = field(default_factory=dict)
    holdout: Holdout | None = None
    """The automatic split, if the validation set comes from one."""
    is_benchmark: bool = False
    classes_of_dataset: list[str] = field(default_factory=list)
    """Those of the classes that masks, exports or a class table name, and not only a run."""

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
            if sample.corrections:
                parts.append((sample.path, sample.corrections.name_and_version()[1], []))
        return short_hash(parts)


def build_catalog(
    source: DataSource,
    pool: Pool | None = None,
    *,
    revealed: Collection[str] | None = None,
    model_classes: Sequence[str] | None = None,
    for_training: bool = True,
    strict: bool = True,
    earlier: Holdout | None = None,
) -> Catalog:
    """Find the data. Only the labels of labelled, validation and test images are opened.

    Args:
        source: The `--data.*` settings.
        pool: The record of a run. Images whose labels came back join the labelled set.
        revealed: Simulate labelling: hide all training labels but the starting set's and these images'.
        model_classes: A trained model's classes, to whose order the masks are mapped.
        for_training: False when a checkpoint is scored, which needs no training set.
        strict: Raise the errors that were found, instead of leaving them in `Catalog.problems`.
        earlier: The automatic split of the run, or of the round before, whose images keep their sides.
    """
    root, export = _locate_root(source)
    problems = Problems()
    files = DatasetFiles(root, source, problems, export)
    imported, query_rounds = {}, {}
    if pool and pool.is_simulated and revealed is None:
        revealed = []
    if pool and revealed is None:
        pool.follow_renames(root, files.images)
        imported, query_rounds = pool.imported_masks(), pool.answerable_rounds()
    split = split_images(
        files,
        query_rounds=query_rounds,
        imported=set(imported),
        revealed=None if revealed is None else set(revealed),
        for_training=for_training,
        earlier=earlier or Holdout(by_hash_alone=bool(pool and pool.split_by_hash_alone)),
    )
    used = split.labeled | split.val | split.test
    if not used and not split.unlabeled and not problems.errors:
        remedy = "Check --data.root." if revealed is None else "A simulation needs images with masks."
        raise UserError(f"Found no usable image in {root}. {remedy}")
    _report_pairing(files, used - imported.keys())

    labels = {image: files.label_of(image) for image in sorted(used - imported.keys())}
    imported = {image: mask.absolute() for image, mask in imported.items() if image in used}
    points = _find_points(files, split, pool)
    classes, classes_of_dataset, samples = read_samples(files, labels, imported, points, pool, model_classes)
    has_hidden_labels = revealed is not None or source.labeled_fraction is not None
    if split.holdout and split.holdout.movable and not has_hidden_labels:
        split.holdout.cover_classes(_classes_present({image: samples[image] for image in used}, root))
        split.labeled, split.val = (split.labeled | split.val) - split.holdout.val, split.holdout.val
    if split.holdout and split.holdout.val:
        log.info(f"There is no validation set, so {len(split.val)} labelled images are held out.")
    for image in points.keys() & split.unlabeled:
        split.unlabeled.remove(image)
        (split.labeled if points[image].as_discs else split.val).add(image)
    used |= points.keys()
    unused = account_for(files, used, split.unlabeled, split.left_out)
    if warning := not_understood_warning(unused):
        problems.warnings.append(warning)
    if strict:
        problems.raise_errors()
    log.info(
        f"{len(split.labeled)} labelled, {len(split.unlabeled)} unlabelled, {len(split.val)} validation and "
        f"{len(split.test)} test images; {len(classes)} classes{': ' if classes else ''}"
        f"{first_few(classes, 12)}."
    )
    if unused and strict:
        log.info(summary_of(unused))
    return Catalog(
        root=root,
        classes=classes,
        labeled=[samples[image] for image in sorted(split.labeled)],
        val=[samples[image] for image in sorted(split.val)],
        test=[samples[image] for image in sorted(split.test)],
        unlabeled=sorted(split.unlabeled),
        problems=problems,
        with_hidden_mask=frozenset(split.unlabeled & files.labels.keys()),
        unused=unused,
        holdout=split.holdout,
        classes_of_dataset=classes_of_dataset,
        is_benchmark=files.benchmark is not None,
    )


def _find_points(files: DatasetFiles, split: Split, pool: Pool | None) -> dict[str, PointLabel]:
    """Read the root's points and then the run's. Only those that a run drew at random are scored on."""
    in_root = [path for path in files.layout.other_files if path.lower() == points_file.FILE_NAME]
    sources = [files.root / path for path in in_root if points_file.has_points_header(files.root / path)]
    sources += [pool.run.points] if pool and pool.run.points.exists() else []
    by_image: dict[str, list[points_file.Point]] = defaultdict(list)
    for source in sources:
        files.other_files_read.add(files.relative(source))
        for image, points in points_file.points_by_image(
            source, files.root, files.images | split.unlabeled
        ).items():
            by_image[image] += [point for point in points if not is_ignore(point.name)]
    if unusable := sorted(by_image.keys() - split.labeled - split.unlabeled):
        files.problems.warnings.append(
            f"Points on images outside training are not used: {first_few(unusable)}."
        )
    in_use = dict.fromkeys(point.name for points in by_image.values() for point in points)
    on_record = [name for name in pool.classes if name in in_use] if pool else []
    classes = tuple(dict.fromkeys([*on_record, *sorted(in_use)]))
    held_out = set(pool.held_out if pool else ())
    return {
        image: PointLabel(files.root / image, points, classes, as_discs=image not in held_out)
        for image, points in by_image.items()
        if points and image not in unusable
    }


def _classes_present(samples: Mapping[str, Sample], root: Path) -> dict[str, set[int]]:
    masks = mask_statistics([sample.label for sample in samples.values()], root)
    present = {}
    for (image, sample), mask in zip(samples.items(), masks, strict=True):
        values = [] if isinstance(mask, UserError) else mask.histogram(by_colour=sample.decoder.by_colour)
        present[image] = {sample.decoder.table.get(value, IGNORE) for value in values} - {IGNORE}
    return present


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
        rivals = [path for path in layout.ambiguous[image] if path not in files.images]
        remedy = f"Choose with {flags_to_choose(rivals)}" if len(rivals) > 1 else "Remove one"
        files.problems.errors.append(
            f"The names do not say which mask belongs to {image}: see {first_few(layout.ambiguous[image])}. "
            f"{remedy}, or pair them in a list file for --data.labeled."
        )
    if conflicts := sorted(used & files.conflicts.keys()):
        mask, export = layout.masks[conflicts[0]], files.conflicts[conflicts[0]]
        is_one_file = len(set(files.conflicts.values())) == 1
        pattern = parent_of(mask) if parent_of(mask) != parent_of(conflicts[0]) else f"*{Path(mask).suffix}"
        files.problems.errors.append(
            f"{export} and the masks, such as {mask}, label {first_few(conflicts)} differently. Choose with "
            f"--data.labeled '{export if is_one_file else parent_of(export) or '.'}' or --data.masks "
            f"'{pattern}'."
        )
    listed_masks = {label for label in files.labels.values() if isinstance(label, str)}
    if orphans := sorted(set(layout.orphans) - listed_masks - files.images):
        files.problems.warnings.append(
            f"{len(orphans)} masks have no image of the same name: {first_few(orphans)}."
        )
