"""The `report` workflow."""

import logging
import os
from pathlib import Path
from typing import Annotated

from semiseg.errors import UserError
from semiseg.io.files import write_text
from semiseg.runs.folder import RunFolder
from semiseg.runs.report import latest_fit, render_report
from semiseg.workflows.signature import POSITIONAL, PathLike, workflow

log = logging.getLogger(__name__)


@workflow
def report(
    runs: Annotated[list[PathLike] | PathLike, POSITIONAL],
    *,
    output: PathLike | None = None,
    review: bool = True,
    root: PathLike | None = None,
) -> Path:
    """Write one self-contained HTML page that judges a run, or compares several.

    Args:
        runs: One run folder or several.
        output: The page. By default report.html, in the run's folder if there is only one.
        review: Run one run's model over its labelled images, to find its failures and suspect labels.
        root: Where its data is now, if that has moved.

    Returns:
        The page.
    """
    given = runs if isinstance(runs, list) else [runs]
    paths = list(dict.fromkeys(Path(run).expanduser().resolve() for run in given))
    common = os.path.commonpath([path.parent for path in paths])
    folders = {path.relative_to(common).as_posix(): RunFolder(path) for path in paths}
    reviewed, unreviewed = None, ""
    if not review:
        unreviewed = "This page was written with --review false."
    elif len(paths) == 1 and (fit := latest_fit(RunFolder(paths[0]))):
        from semiseg.workflows.reviewing import review_run  # A comparison needs no torch.

        try:
            reviewed = review_run(fit, root=str(root) if root else None)
        except UserError as error:  # A run that was copied from a cluster still has its scores to show.
            unreviewed = f"The model could not be run on its images: {error}"
            log.warning(f"{unreviewed} If the data has moved, give --root.")
    page = render_report(folders, reviewed, unreviewed)
    default = RunFolder(given[0] if len(paths) == 1 else ".").report
    target = Path(output).expanduser() if output else default
    write_text(target, page)
    log.info(f"Wrote {target}.")
    return target
