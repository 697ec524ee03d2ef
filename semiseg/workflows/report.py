"""The `report` workflow."""

import logging
import os
from pathlib import Path
from typing import Annotated

from semiseg.io.files import write_text
from semiseg.runs.folder import RunFolder
from semiseg.runs.report import render_report
from semiseg.workflows.signature import POSITIONAL, PathLike, workflow

log = logging.getLogger(__name__)


@workflow
def report(runs: Annotated[list[PathLike] | PathLike, POSITIONAL], *, output: PathLike | None = None) -> Path:
    """Write one self-contained HTML page about some runs, and compare them.

    Args:
        runs: One run folder or several.
        output: The page. By default report.html, in the run's folder if there is only one.

    Returns:
        The page.
    """
    given = runs if isinstance(runs, list) else [runs]
    paths = list(dict.fromkeys(Path(run).expanduser().resolve() for run in given))
    common = os.path.commonpath([path.parent for path in paths])
    page = render_report({path.relative_to(common).as_posix(): RunFolder(path) for path in paths})
    default = RunFolder(given[0] if len(paths) == 1 else ".").report
    target = Path(output).expanduser() if output else default
    write_text(target, page)
    log.info(f"Wrote {target}.")
    return target
