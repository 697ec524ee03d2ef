"""The `report` command."""

import base64
import io
import logging
import os
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure

from semiseg.io.files import write_text
from semiseg.runs.folder import affects_results, flatten, read_settings
from semiseg.runs.plots import confusion_chart, label_curve, line_chart
from semiseg.runs.results import Run, curve_rows, find_runs, grouped, mean_and_spread

log = logging.getLogger(__name__)
CHARTS = {
    "Validation mIoU": ("val/", "val/miou*"),
    "Losses": ("loss/", "loss/*"),
    "Validation IoU per class": ("val/iou/", "val/iou/*"),
    "Share of pixels accepted and rectified": ("pseudo/", "pseudo/*ed"),
    "Accepted pseudo-labels per class": ("pseudo/accepted/", "pseudo/accepted/*"),
    "Total variation between the learners": ("pseudo/", "pseudo/total_variation"),
    "Learning rates": ("lr/", "lr/*"),
    "Images per second": ("speed/", "speed/images_per_second"),
    "Share of time waiting for data": ("speed/", "speed/data_wait"),
    "Memory in GB": ("speed/", "speed/memory_gb"),
}
PICTURES = {
    "validation.png": "Validation images, their truth and the latest prediction",
    "pseudo_labels.png": "Unlabelled crops and their accepted pseudo-labels",
    "query.png": "The images chosen for labelling",
    "pool_map.png": "The pool, with the chosen images marked",
}


def report(runs: list[str], /, output: str | None = None) -> None:
    """Write one self-contained HTML page about some runs, and compare them.

    Args:
        runs: Run folders.
        output: The page. By default report.html, in the run's folder if there is only one.
    """
    folders = list(dict.fromkeys(Path(run).expanduser().resolve() for run in runs))
    common = Path(os.path.commonpath([folder.parent for folder in folders]))
    names = {folder: folder.relative_to(common).as_posix() for folder in folders}
    found = [run for folder, name in names.items() for run in find_runs(folder, name)]
    scored = [run for run in found if "val/miou" in run.metrics or "test/miou" in run.metrics]
    template = files("semiseg.workflows").joinpath("report.html").read_text(encoding="utf-8")
    page = jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        comparisons=[_comparison(group) for group in grouped(scored, "yardstick")],
        curves=_curves(names),
        runs=[_details(run) for run in found],
    )
    target = Path(output) if output else (folders[0] if len(folders) == 1 else Path()) / "report.html"
    write_text(target, page)
    log.info(f"Wrote {target}.")


def _comparison(runs: Sequence[Run]) -> dict[str, Any]:
    """A column per recipe, with its seeds pooled, and each cell's difference from the first column."""
    columns, first = grouped(runs, "recipe"), runs[0].metrics
    split = "test" if "test/miou" in first else "val"
    titles = {
        "test/miou": "test mIoU",
        "val/miou": "validation mIoU, best",
        "val/miou_last": "validation mIoU, last",
    }
    titles |= {
        key: f"{split} mIoU of {key.split('/')[2]}"
        for x in runs
        for key in x.metrics
        if key.startswith(f"{split}/miou/")
    }
    titles |= {
        key: key.split("/", 2)[2] for run in runs for key in run.metrics if key.startswith(f"{split}/iou/")
    }
    rows = [
        (title, "/iou/" not in key, [mean_and_spread(column, key) for column in columns])
        for key, title in titles.items()
    ]
    return {
        "columns": columns,
        "rows": [row for row in rows if any(mean is not None for mean, _ in row[2])],
        "split": split,
        "first": first,
    }


def _curves(names: dict[Path, str]) -> list[str]:
    """One chart per yardstick. Folders that differ only in their seed make one line."""
    charts: dict[Any, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for folder in names:
        if rows := curve_rows(folder):
            first = Run("", folder / f"round_{rows[0]['round']:02d}")
            settings = flatten(read_settings(folder / "rounds.yaml"))
            recipe = {k: v for k, v in settings.items() if affects_results(k) and k != "seed_everything"}
            start = first.metrics["split/labeled"] if rows[0]["round"] == 0 else None
            charts[first.yardstick][repr((recipe, start))].append(folder)
    return [
        _embedded(
            label_curve(
                {", ".join(names[x] for x in same): [*map(curve_rows, same)] for same in lines.values()}
            )
        )
        for lines in charts.values()
    ]


def _details(run: Run) -> dict[str, Any]:
    history, charts = run.history(), []
    for title, (prefix, pattern) in CHARTS.items():
        names = [
            name
            for name in history
            if fnmatchcase(name, pattern) and (prefix != "pseudo/" or name.count("/") == 1)
        ]
        if names:
            charts.append(
                (title, _embedded(line_chart(title, {x.removeprefix(prefix): history[x] for x in names})))
            )
    if confusion := run.stored("confusion.json"):
        charts.append(("Confusion matrix", _embedded(confusion_chart(**confusion))))
    paths = {run.folder / "pictures" / name: caption for name, caption in PICTURES.items()}
    return {
        "run": run,
        "charts": charts,
        "pictures": [
            (caption, _data_url(path.read_bytes())) for path, caption in paths.items() if path.exists()
        ],
        "warnings": run.stored("health.json") or [],
        "query": (run.stored("query.json") or {}).get("images"),
    }


def _embedded(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return _data_url(content.getvalue())


def _data_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
