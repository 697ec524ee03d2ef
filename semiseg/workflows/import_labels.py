"""The `import` command: take finished labels back from an annotation tool."""

import hashlib
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from semiseg import IGNORE
from semiseg.datasets.names import find_background, find_class
from semiseg.errors import UserError
from semiseg.io.images import find_images, write_mask
from semiseg.labeling.annotations import UNPAINTED, AnnotatedImage, Export
from semiseg.labeling.manifest import mask_digest
from semiseg.labeling.reader import without_repeats
from semiseg.labeling.returns import Target, find_manifests, locate, read_return
from semiseg.runs.pool import Entry, Pool

MAX_GAP_SHARE = 0.05
"""Up to this share of unpainted pixels are taken for gaps between regions, and not for a forgotten class."""
log = logging.getLogger(__name__)


def import_labels(
    export: str,
    /,
    run_dir: str,
    unpainted: str = "auto",
    skip_rest: bool = False,
    accept_unchanged: bool = False,
    add_classes: bool = False,
    root: str | None = None,
) -> None:
    """Take finished labels back from an annotation tool.

    Args:
        export: The file, zip or folder from CVAT, Label Studio, Labelme or a COCO tool, or a folder of masks.
        run_dir: The run that asked for the labels. They are kept in its labels folder.
        unpainted: What unpainted pixels are: a class name, ignore, or auto for the background class.
        skip_rest: Give up the images that are still pending after this import.
        accept_unchanged: Also take blank images and untouched pre-annotations as finished.
        add_classes: Take labels that the project does not know as new classes.
        root: The folder of the images, if it has moved since they were chosen.
    """
    source, run = Path(export).expanduser(), Path(run_dir).expanduser()
    if not run.is_dir():
        raise UserError(f"The run folder {run} does not exist. Give the --run_dir that chose the images.")
    try:
        with FileLock(run / ".lock", timeout=0):
            pool = Pool.load(run)
            if not (folder := root or pool.root) or not Path(folder).is_dir():
                where = f"its images in {folder}, which is missing" if folder else "no chosen images"
                raise UserError(f"{run} has {where}. Check --run_dir, or give the images' folder as --root.")
            _import(source, pool, Path(folder), unpainted, skip_rest, accept_unchanged, add_classes)
    except Timeout as error:
        raise UserError(f"Another command is using {run}. Import once it has finished.") from error


def _import(
    source: Path, pool: Pool, root: Path, unpainted: str, skip_rest: bool, accept_unchanged: bool, add: bool
) -> None:
    manifests = find_manifests(pool.run_dir, source)
    known = pool.classes or next((manifest.classes for manifest in manifests if manifest.classes), [])
    export = read_return(source, known)
    paths = find_images(root)
    pool.follow_renames(root, paths)
    targets = locate(export, pool, root, paths, manifests)
    finished, untouched, counts, problems = _check(export, targets, root, accept_unchanged)
    classes, table = _map_classes(export.classes, counts, known, unpainted, add, problems)
    if problems:
        more = f"\n- and {len(problems) - 20} more" if len(problems) > 20 else ""
        raise UserError(f"Nothing was imported from {source}:\n- " + "\n- ".join(problems[:20]) + more)

    declined = {target.path for target in targets[len(export.images) :]}
    skipped = {path for path in pool.pending() if path not in finished and (skip_rest or path in declined)}
    if waiting := [path for path in pool.pending() if path in untouched]:
        log.warning(
            f"{len(waiting)} images came back blank or with their pre-annotation untouched, and were not "
            f"taken: {_some(waiting)}. If they are right as they are, import with --accept_unchanged."
        )
    if not finished and not skipped:
        remedy = "Label them, or pass --accept_unchanged." if untouched else "Submit some, and export again."
        raise UserError(f"None of the images in {source} is finished. {remedy}")

    before = pool.imported_masks()
    for path, image in finished.items():
        _keep(pool, root, path, table[image.paint()])
    for path in skipped:
        pool.entries[path].status = "skipped"
    pool.classes = classes if finished else pool.classes
    pool.save()
    after = pool.imported_masks()
    corrected = sum(before[path] != after[path] for path in before)
    log.info(
        f"Read {export.format}: {len(after) - len(before)} new labels, {corrected} corrected, "
        f"{len(skipped)} images skipped, {len(pool.pending())} still pending."
    )


def _check(
    export: Export, targets: Sequence[Target], root: Path, accept_unchanged: bool
) -> tuple[dict[str, AnnotatedImage], set[str | None], np.ndarray, list[str]]:
    """The finished images by path, the untouched paths, the pixels of each value, and what is wrong."""
    accepted, untouched, problems = [], set(), []
    counts = np.zeros(256, np.int64)
    for image, target in zip(export.images, targets, strict=False):
        doubtful = not image.submitted and not accept_unchanged
        try:
            if doubtful and image.is_blank():
                untouched.add(target.path)
            elif target.path is None and target.packed:
                log.warning(
                    f"{root / target.packed.path} was removed or changed, so its label is passed over."
                )
            elif target.path is None:
                problems.append(
                    f"{image.name} is no image in {root}. Copy it there, or remove it from the export."
                )
            else:
                image.image = root / target.path
                mask = image.paint()
                if (
                    doubtful
                    and target.packed
                    and mask_digest(mask, export.classes) in target.packed.suggestions
                ):
                    untouched.add(target.path)
                else:
                    accepted.append((target.path, image))
                    counts += np.bincount(mask.ravel(), minlength=256)
        except UserError as error:
            problems.append(str(error))
    try:
        without_repeats([image for _, image in accepted])
    except UserError as error:
        problems.append(str(error))
    return dict(accepted), untouched - dict(accepted).keys(), counts, problems


def _map_classes(
    labels: Sequence[str],
    counts: np.ndarray,
    known: Sequence[str],
    unpainted: str,
    add: bool,
    problems: list[str],
) -> tuple[list[str], np.ndarray]:
    """The project's classes after the import, and a table from the export's values to them."""
    classes = list(known or labels)
    adopt_background = (not known and unpainted == "auto") or (
        unpainted == "background" and (add or not known)
    )
    if adopt_background and counts[UNPAINTED] and find_background(classes) is None:
        classes.insert(len(known), "background")
    table = np.full(256, IGNORE, np.uint8)
    for value, label in enumerate(labels):
        if add and counts[value] and find_class(label, classes) is None:
            classes.append(label)
        if (index := find_class(label, classes)) is not None:
            table[value] = index
        elif counts[value]:
            problems.append(
                f"The label {label!r}, on {counts[value]} pixels, is not among {_some(classes, 30)}. "
                "Rename it in the tool, or pass --add_classes."
            )

    share = counts[UNPAINTED] / max(counts.sum(), 1)
    if unpainted == "ignore" or not share:
        return classes, table
    if (index := find_class("background" if unpainted == "auto" else unpainted, classes)) is not None:
        table[UNPAINTED] = index
    elif unpainted == "auto" and share <= MAX_GAP_SHARE:
        log.info(f"{share:.2%} of the pixels are unpainted, and stay unlabelled.")
    else:
        problems.append(
            f"{share:.1%} of the pixels are unpainted, and there is no class "
            f"{'background' if unpainted == 'auto' else unpainted!r}. Pass --unpainted ignore to leave them "
            f"unlabelled, or --unpainted CLASS with one of {_some(classes, 30)}."
        )
    return classes, table


def _keep(pool: Pool, root: Path, path: str, mask: np.ndarray) -> None:
    if path not in pool.entries:
        latest = max((entry.round for entry in pool.entries.values()), default=0)
        pool.entries[path] = Entry.of(root / path, latest)
    # A new name for new content: the record switches over at once, and a replaced mask stays on disk.
    name = f"labels/{path}.{hashlib.sha256(mask.tobytes()).hexdigest()[:8]}.png"
    if not (pool.run_dir / name).exists():
        write_mask(pool.run_dir / name, mask)
    pool.entries[path].mask, pool.entries[path].status = name, "done"


def _some(names: Iterable[str], limit: int = 5) -> str:
    listed = list(names)
    return ", ".join(listed[:limit]) + (", ..." if len(listed) > limit else "")
