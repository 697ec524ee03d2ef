"""The `import` workflow."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from semiseg.datasets.problems import Problems
from semiseg.datasets.source import MaskSettings
from semiseg.errors import UserError, first_few
from semiseg.io.folders import find_images
from semiseg.io.parsing import Group, Settings
from semiseg.labeling.class_mapping import map_classes
from semiseg.labeling.manifest import Manifest
from semiseg.labeling.returns import Answers, read_returned, sort_answers
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.workflows.signature import NO_SETTINGS, POSITIONAL, PathLike, workflow

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ImportResult:
    """What an import changed. Images are given by their paths from the data's root."""

    new: list[str]
    corrected: list[str]
    skipped: list[str]
    pending: list[str]
    """Those that still wait for a label."""
    classes: list[str]


@workflow
def import_labels(
    export: Annotated[PathLike, POSITIONAL],
    run_dir: PathLike,
    *,
    unpainted: str = "auto",
    skip_rest: bool = False,
    accept_unchanged: bool = False,
    add_classes: bool = False,
    root: PathLike | None = None,
    data: Annotated[Settings, Group("data", MaskSettings)] = NO_SETTINGS,
) -> ImportResult:
    """Take finished labels back from an annotation tool. If anything is wrong, nothing is taken.

    Args:
        export: The file, zip or folder from CVAT, Label Studio, Labelme or a COCO tool, or a folder of masks.
        run_dir: The run that asked for the labels. They are kept in its labels folder.
        unpainted: What unpainted pixels are: a class name, ignore, or auto for the background class.
        skip_rest: Give up the images that are still pending after this import.
        accept_unchanged: Also take blank images and untouched pre-annotations as finished.
        add_classes: Take labels that the project does not know as new classes.
        root: The folder of the images, if it has moved since they were chosen.
        data: What the values in a folder of masks mean: classes, mask_values, ignore_values and objects.
    """
    source, run = Path(export).expanduser(), RunFolder(run_dir)
    if not run.path.is_dir():
        raise UserError(f"The run folder {run} does not exist. Give the --run_dir that chose the images.")
    image_folder = _image_folder(root or Pool.load(run).root, run)
    with run.claim():
        pool, problems = Pool.load(run), Problems()
        manifests = Manifest.find_all(run.path, source)
        known = pool.classes or next((manifest.classes for manifest in manifests if manifest.classes), [])
        returned = read_returned(
            source, known, MaskSettings(**data), problems, with_dots=unpainted == "ignore"
        )
        images = find_images(image_folder)
        pool.follow_renames(image_folder, images)
        answers = sort_answers(
            returned,
            pool,
            problems,
            root=image_folder,
            images=images,
            manifests=manifests,
            accept_unchanged=accept_unchanged,
        )
        classes, table = map_classes(
            returned.classes, answers.pixels, known, problems, unpainted=unpainted, add_classes=add_classes
        )
        problems.raise_errors(heading=f"Nothing was imported from {source}:")
        for warning in problems.warnings:
            log.warning(warning)
        unanswered = [path for path in pool.with_status("pending") if path not in answers.finished]
        skipped = [path for path in unanswered if skip_rest or path in answers.skipped]
        _report_untouched(answers, unanswered, skipped, source)

        before = pool.imported_masks()
        if answers.finished:
            pool.set_classes(classes)
        for path, image in answers.finished.items():
            pool.add_label(image_folder, path, table[image.paint()])
        for path in skipped:
            pool.entries[path].status = "skipped"
        pool.save()

    after = pool.imported_masks()
    result = ImportResult(
        new=[path for path in after if path not in before],
        corrected=[path for path in before if before[path] != after[path]],
        skipped=skipped,
        pending=pool.with_status("pending"),
        classes=pool.classes,
    )
    log.info(
        f"Read {returned.format}: {len(result.new)} new labels, {len(result.corrected)} corrected, "
        f"{len(result.skipped)} images skipped, {len(result.pending)} still pending."
    )
    return result


def _image_folder(root: PathLike | None, run: RunFolder) -> Path:
    if root and Path(root).expanduser().is_dir():
        return Path(root).expanduser()
    what = f"its images in {root}, which is missing" if root else "no chosen images"
    raise UserError(f"{run} has {what}. Check --run_dir, or give the images' folder as --root.")


def _report_untouched(answers: Answers, unanswered: list[str], skipped: list[str], source: Path) -> None:
    if untouched := [path for path in unanswered if path in answers.untouched]:
        log.warning(
            f"{len(untouched)} images came back blank or with their pre-annotation untouched, and were not "
            f"taken: {first_few(untouched, 5)}. If they are right, import with --accept_unchanged."
        )
    if not answers.finished and not skipped:
        remedy = (
            "Label them, or pass --accept_unchanged."
            if answers.untouched
            else "Submit some, and export again."
        )
        raise UserError(f"None of the images in {source} is finished. {remedy}")
