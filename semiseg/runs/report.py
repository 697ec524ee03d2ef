"""The report's page: tables, charts and pictures in one HTML file."""

import base64
import io
import re
from collections.abc import Mapping, Sequence
from importlib.resources import files

import jinja2
from matplotlib.figure import Figure
from PIL import Image

from semiseg.io.files import JsonObject, read_json
from semiseg.runs.advice import next_steps, uses_unlabeled
from semiseg.runs.folder import RunFolder
from semiseg.runs.plots import confusion_chart, label_curve, line_chart
from semiseg.runs.results import Run, curve_rows, find_runs, group_by, mean_and_spread, settings_but_seed
from semiseg.runs.review import Review
from semiseg.runs.settings import flatten, read_settings

CHARTS = {
    "Validation mIoU": r"val/(miou.*)",
    "Validation IoU per class": r"val/iou/(.*)",
    "Losses": r"loss/(.*)",
    "Share of pixels accepted and rectified": r"pseudo/(accepted|rectified)",
    "Accepted pseudo-labels per class": r"pseudo/accepted/(.*)",
    "Total variation between the learners": r"pseudo/(total_variation)",
    "Learning rates": r"lr/(.*)",
    "Images per second": r"speed/(images_per_second)",
    "Share of time waiting for data": r"speed/(data_wait)",
    "Memory in GB": r"speed/(memory_gb)",
}
"""Each chart's logged keys. The pattern's group names a line."""


def latest_fit(folder: RunFolder) -> RunFolder | None:
    """Return the fit that a folder's report is about: its own, or its last round with a score."""
    candidates = [*reversed(folder.rounds().values()), folder]
    return next((each for each in candidates if each.read_metrics()), None)


def render_report(
    folders: Mapping[str, RunFolder], review: Review | None = None, unreviewed: str = ""
) -> str:
    """Return the page about some run folders, which are given by the names to show.

    Args:
        folders: One folder's page answers questions about its latest fit. Several are compared.
        review: The review of that fit.
        unreviewed: Why there is none.
    """
    runs = [run for name, folder in folders.items() for run in find_runs(folder, name)]
    scored = [run for run in runs if "val/miou" in run.metrics or "test/miou" in run.metrics]
    template = files("semiseg.runs").joinpath("report.html").read_text(encoding="utf-8")
    return jinja2.Template(template, autoescape=True, trim_blocks=True).render(
        verdict=_verdict(next(iter(folders.values())), runs, review) if len(folders) == 1 else None,
        review=review,
        unreviewed=unreviewed,
        jpeg_url=_jpeg_url,
        comparisons=[_comparison(group) for group in group_by(scored, Run.evaluation_protocol)],
        curves=_label_curves(folders),
        runs=[_details(run) for run in runs],
    )


def _verdict(top: RunFolder, runs: Sequence[Run], review: Review | None) -> JsonObject | None:
    fit = latest_fit(top)
    if fit is None:
        return None
    run = next(run for run in runs if run.folder.path == fit.path)
    split = "test" if "test/miou" in run.metrics else "val"
    miou, control = run.metrics.get(f"{split}/miou"), fit.control.read_metrics()
    gain = miou - control[f"{split}/miou"] if miou is not None and control.get("finished") else None
    interval = review.interval if review else None
    if f"{split}/miou_low" in run.metrics:
        interval = run.metrics[f"{split}/miou_low"], run.metrics[f"{split}/miou_high"]
    prefix = f"{split}/iou/"
    ious = {key.removeprefix(prefix): iou for key, iou in run.metrics.items() if key.startswith(prefix)}
    return {
        "run": run,
        "split": split,
        "miou": miou,
        "interval": interval,
        "ious": ious,
        "gain": gain,
        "uses_unlabeled": uses_unlabeled(run),
        "distillation": read_json(fit.distillation) if fit.distillation.exists() else None,
        "warnings": read_json(fit.health) if fit.health.exists() else [],
        "steps": list(next_steps(run, top, review, gain)),
    }


def _comparison(runs: Sequence[Run]) -> JsonObject:
    """Make a table with a column for each recipe, whose seeds are pooled."""
    columns, first = group_by(runs, Run.recipe), runs[0].metrics
    split = "test" if "test/miou" in first else "val"
    keys = [key for run in runs for key in run.metrics]

    def names_under(prefix: str) -> dict[str, str]:
        return {key: key.removeprefix(prefix) for key in keys if key.startswith(prefix)}

    headlines = {
        "test/miou": "test mIoU",
        "val/miou": "validation mIoU, best",
        "val/miou_last": "validation mIoU, last",
    }
    headlines |= {key: f"{split} mIoU of {name}" for key, name in names_under(f"{split}/miou/").items()}
    rows = []
    for key, title in (headlines | names_under(f"{split}/iou/")).items():
        cells = [mean_and_spread(column, key) for column in columns]
        if any(mean is not None for mean, _ in cells):
            rows.append((title, key in headlines, cells))
    return {"columns": columns, "rows": rows, "split": split, "first": first}


def _label_curves(folders: Mapping[str, RunFolder]) -> list[str]:
    """Make a chart for each evaluation protocol. Folders that differ only in their seed make one line."""
    curves = {name: rows for name, folder in folders.items() if (rows := curve_rows(folder))}

    def first_fit(name: str) -> Run:
        return Run(name, folders[name].round(curves[name][0]["round"]))

    def recipe(name: str) -> tuple[JsonObject, str | None]:
        began_with_labels = curves[name][0]["round"] == 0
        first_labels = first_fit(name).metrics["split/labeled"] if began_with_labels else None
        return settings_but_seed(read_settings(folders[name].rounds_config)), first_labels

    charts = []
    for comparable in group_by(curves, lambda name: first_fit(name).evaluation_protocol()):
        lines = {
            ", ".join(seeds): [row for name in seeds for row in curves[name]]
            for seeds in group_by(comparable, recipe)
        }
        charts.append(_figure_url(label_curve(lines)))
    return charts


def _details(run: Run) -> JsonObject:
    folder, history, charts = run.folder, run.folder.history(), []
    for title, pattern in CHARTS.items():
        lines = {match[1]: points for key, points in history.items() if (match := re.fullmatch(pattern, key))}
        if lines:
            charts.append((title, _figure_url(line_chart(title, lines))))
    if folder.confusion.exists():
        charts.append(("Confusion matrix", _figure_url(confusion_chart(**read_json(folder.confusion)))))
    pictures = {
        "Validation images, their truth and the latest prediction": folder.validation_picture,
        "Unlabelled crops and their accepted pseudo-labels": folder.pseudo_labels_picture,
        "The images chosen for labelling": folder.query_picture,
        "The pool, with the chosen images marked": folder.pool_map,
    }
    return {
        "run": run,
        "settings": flatten(run.settings),
        "charts": charts,
        "pictures": [
            (title, _png_url(path.read_bytes())) for title, path in pictures.items() if path.exists()
        ],
        "warnings": read_json(folder.health) if folder.health.exists() else [],
        "query": folder.read_query(),
    }


def _figure_url(figure: Figure) -> str:
    content = io.BytesIO()
    figure.savefig(content, format="png")
    return _png_url(content.getvalue())


def _jpeg_url(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, format="jpeg", quality=90, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(content.getvalue()).decode()


def _png_url(png: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(png).decode()
