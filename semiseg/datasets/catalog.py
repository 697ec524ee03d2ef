"""The catalog: which images there are, which set each is in, and how its label is read."""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path

from semiseg import IGNORE
from semiseg.datasets import benchmarks
from semiseg.datasets.classes import ClassOrder, Declared, declared_classes, name_key
from semiseg.datasets.discovery import EXPORT_SUFFIXES, Finder
from semiseg.datasets.download import download_camvid
from semiseg.datasets.mask_values import Meaning, infer_meaning, listed, values_in_names
from semiseg.datasets.masks import Coding, Drawing, Label, Sample, Survey, parse_value, survey
from semiseg.datasets.measuring import short_hash
from semiseg.datasets.problems import Problems, some
from semiseg.datasets.source import DataSource
from semiseg.datasets.splits import split_images
from semiseg.errors import UserError
from semiseg.labeling import read_export
from semiseg.runs.pool import Pool

__all__ = ["Catalog", "Sample", "build_catalog"]
log = logging.getLogger(__name__)


@dataclass
class Catalog:
    root: Path
    classes: list[str]
    labeled: list[Sample]
    val: list[Sample]
    test: list[Sample]
    unlabeled: list[str]
    """The pool, relative to the root. Nothing here leads to its masks."""
    noted: Problems = field(default_factory=Problems)
    """What was found wrong without opening the images."""
    hidden: frozenset[str] = frozenset()
    """The pool images that have a mask on disk."""

    def _fingerprint(self, samples: Sequence[Sample]) -> str:
        parts = []
        for sample, found in zip(samples, survey([s.label for s in samples], self.root), strict=True):
            if isinstance(found, UserError):
                raise found
            indices = [
                sample.coding.table.get(value) for value in sorted(found.tally(sample.coding.by_colour))
            ]
            parts.append((sample.path, found.digest, indices))
        return short_hash(parts)

    def fingerprints(self) -> dict[str, str]:
        """A hash of each set: its paths, and for labelled sets the masks and how they are read."""
        labelled = {name: self._fingerprint(getattr(self, name)) for name in ("labeled", "val", "test")}
        return labelled | {"unlabeled": short_hash(self.unlabeled)}


def _locate(source: DataSource) -> tuple[Path, Path | None]:
    """The root folder, and the export if `--data.root` names one."""
    if source.root is None:
        raise UserError("--data.root is not set. Give the folder that holds the images.")
    root = Path(os.path.abspath(os.path.expanduser(source.root)))
    if source.download:
        if source.dataset not in (None, "camvid"):
            raise UserError(f"--data.download fetches CamVid only. Get {source.dataset} from its own site.")
        download_camvid(root)
    if root.is_file() and root.suffix.lower() in EXPORT_SUFFIXES:
        export = read_export(root, root.parent, keep_blank=True)
        folders = [
            os.path.abspath(item.image.parent) for item in (export.images if export else ()) if item.image
        ]
        home = Path(os.path.commonpath(folders or [str(root.parent)]))
        return root.parent if home.is_relative_to(root.parent) else home, root  # A zip may bring its images.
    if not root.is_dir():
        raise UserError(
            f"--data.root: there is no folder {source.root}. Give the folder that holds the images."
        )
    return root, None


def _meanings(
    finder: Finder, masks: Sequence[Path], declared: Declared, known: Sequence[str] | None
) -> tuple[Meaning, Meaning]:
    """What the mask files' values mean, and the same for files that a benchmark marks as training ids."""
    source, dataset = finder.source, finder.dataset
    found = zip(masks, survey(masks, finder.root), strict=True)
    surveys = {path: result for path, result in found if isinstance(result, Survey)}
    given, ignored = (
        [*map(parse_value, values or [])] for values in (source.mask_values, source.ignore_values)
    )
    if dataset and not given:
        pair = benchmarks.meanings(dataset, surveys, finder.problems)
        if source.classes and len(declared.names) != len(pair[0].names):
            raise UserError(
                f"{declared.origin} names {len(declared.names)} classes; {dataset} has {len(pair[0].names)}."
            )
        for meaning in pair:
            meaning.names = declared.names if source.classes else meaning.names
            meaning.table |= dict.fromkeys(ignored, IGNORE)
        return pair
    if known and not declared.names and not source.class_map:
        declared = Declared(list(known), origin="the checkpoint")
        given = given or values_in_names(known)
    meaning = infer_meaning(list(surveys.values()), declared, given, ignored, finder.problems)
    return meaning, meaning


def _coding(meaning: Meaning, order: ClassOrder) -> Coding:
    indices = [order.index(name) for name in meaning.names]
    table = {
        value: indices[index] if index < len(indices) else IGNORE for value, index in meaning.table.items()
    }
    return Coding(table, meaning.by_colour, meaning.advice)


def _read_labels(
    finder: Finder,
    labels: Mapping[str, Label],
    imported: Collection[str],
    pool: Pool | None,
    known: Sequence[str] | None,
) -> tuple[list[str], dict[str, Sample]]:
    """The classes, and a sample for each label that reads as indices into them."""
    source, root = finder.source, finder.root
    masks = [label for image, label in labels.items() if isinstance(label, Path) and image not in imported]
    # An export names its own classes, and the class files in it are its own business.
    use_files = bool(masks) or not finder.export_classes
    files = [path for path in finder.layout.class_files if use_files or path.lower() == "classes.txt"]
    declared = declared_classes(source.classes, root, [] if finder.dataset else files)
    usual = plain = Meaning("", declared.names)
    if masks or (finder.dataset and not finder.export_classes):
        usual, plain = _meanings(finder, masks, declared, known)
        log.info(f"The masks hold {usual.description}.")
    in_use = {label.classes for label in labels.values() if isinstance(label, Drawing)}
    if masks and in_use and not (declared.names or known):
        finder.problems.errors.append(
            f"{root} holds both mask files, such as {masks[0]}, and an annotation export. Name the masks' "
            "classes in classes.txt to use both, or choose one with --data.labeled."
        )
    exports = [classes for classes in finder.export_classes if classes in in_use or not labels]
    names = [*usual.names, *chain(*exports), *(pool.classes if pool and imported else [])]
    if not masks and "background" not in map(name_key, usual.names):
        names.sort(key=lambda name: name_key(name) != "background")
    order = ClassOrder(names or (pool.classes if pool else []), source.class_map or {}, known)

    def by_name(classes: Sequence[str]) -> Coding:
        return _coding(Meaning("", list(classes), listed(range(len(classes)))), order)

    drawn = {classes: by_name(classes) for classes in in_use}
    returned = by_name(pool.classes if pool and imported else [])
    usual_coding, plain_coding = _coding(usual, order), _coding(plain, order)
    samples = {}
    for image, label in labels.items():
        if isinstance(label, Drawing):
            coding = drawn[label.classes]
        elif image in imported:
            coding = returned
        else:
            coding = plain_coding if label.stem.endswith("TrainIds") else usual_coding
        samples[image] = Sample(image, root / image, label, coding)
    return order.classes, samples


def build_catalog(
    source: DataSource,
    pool: Pool | None = None,
    *,
    simulate: bool = False,
    revealed: Collection[str] = (),
    known_classes: Sequence[str] | None = None,
    strict: bool = True,
) -> Catalog:
    """Find the data. Only the labels of labelled, validation and test images are opened.

    Args:
        source: The `--data.*` settings.
        pool: The record of a run. Images whose labels came back join the labelled set.
        simulate: Hide all training labels but the starting set's and those of `revealed`.
        revealed: Images whose labels a simulation has paid for.
        known_classes: A checkpoint's classes, to whose order the masks are mapped.
        strict: Raise the errors that were noted, instead of leaving them for `inspect`.
    """
    root, export = _locate(source)
    problems = Problems()
    finder = Finder(root, source, problems, export)
    if pool and not simulate and (pool.entries or pool.lost):
        pool.follow_renames(root, finder.images)
    imported = pool.imported_masks() if pool and not simulate else {}
    entries = pool.entries if pool else {}
    asked = {
        image: entry.round for image, entry in entries.items() if entry.mask or not entry.had_hidden_mask
    }
    split = split_images(
        finder, asked, set(imported), set(revealed) if simulate else None, known_classes is None
    )
    used = split.labeled | split.val | split.test
    imported = {image: mask.absolute() for image, mask in imported.items() if image in used}
    if not used and not split.unlabeled and not problems.errors:
        remedy = "A simulation needs images with masks." if simulate else "Check --data.root."
        raise UserError(f"Found no usable image in {root}. {remedy}")
    finder.layout.report_contested(used - imported.keys(), problems)
    if orphans := sorted({*finder.layout.orphans} - {*finder.labels.values()} - finder.images):
        problems.warnings.append(f"{len(orphans)} masks have no image of the same name: {some(orphans)}.")

    labels: dict[str, Label] = {}
    for image in sorted(used):
        label = imported.get(image) or finder.labels[image]
        labels[image] = root / label if isinstance(label, str) else label
    classes, samples = _read_labels(finder, labels, imported, pool, known_classes)
    if strict:
        problems.raise_errors()
    labeled, val, test = (
        [samples[i] for i in sorted(images)] for images in (split.labeled, split.val, split.test)
    )
    log.info(
        f"{len(labeled)} labelled, {len(split.unlabeled)} unlabelled, "
        f"{len(val)} validation and {len(test)} test "
        f"images; {len(classes)} classes{': ' if classes else ''}{some(classes, 12)}."
    )
    hidden = frozenset(split.unlabeled & finder.labels.keys())
    return Catalog(root, classes, labeled, val, test, sorted(split.unlabeled), problems, hidden)
