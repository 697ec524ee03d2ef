"""Charts for `rounds` and `report`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure


def _plain(text: str) -> str:
    """Keep a user's text from being read as mathematics, or hidden from the legend."""
    return "\u200b" + text.replace("$", r"\$")


def _chart(title: str, x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.3), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(title=_plain(title), xlabel=x_label)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def line_chart(title: str, series: Mapping[str, Mapping[int, float]]) -> Figure:
    """Values against the step."""
    figure, axes = _chart(title, "step")
    for name, points in series.items():
        axes.plot(
            *zip(*sorted(points.items()), strict=True),
            marker="." if len(points) < 30 else "",
            label=_plain(name),
        )
    if 1 < len(series) <= 20:
        axes.legend(fontsize=7, frameon=False, ncols=1 + len(series) // 8)
    return figure


def label_curve(groups: Mapping[str, Sequence[Sequence[Mapping[str, Any]]]]) -> Figure:
    """mIoU against labels. Each group holds one list of rounds per seed, and shows their mean and range."""
    figure, axes = _chart("mIoU against labels", "labelled images")
    for name, runs in groups.items():
        for split, style in (("val", "--"), ("test", "-")):
            points: dict[int, list[float]] = {}
            for row in (row for rows in runs for row in rows if row[f"{split}/miou"] is not None):
                points.setdefault(row["labels"], []).append(row[f"{split}/miou"])
            if labels := sorted(points):
                mean, low, high = (
                    [summary(points[x]) for x in labels] for summary in (np.mean, np.min, np.max)
                )
                [line] = axes.plot(labels, mean, style, marker="o", label=_plain(f"{name} {split}".strip()))
                axes.fill_between(labels, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
    if axes.lines:
        axes.legend(fontsize=7, frameon=False)
    return figure


def confusion_chart(classes: Sequence[str], counts: Sequence[Sequence[int]], step: int) -> Figure:
    figure, axes = _chart(f"Confusion on validation, step {step}", "predicted")
    figure.set_size_inches(5.2, 4.4)
    matrix = np.array(counts, float)
    picture = axes.imshow(matrix / matrix.sum(1, keepdims=True).clip(min=1), vmin=0, vmax=1, cmap="Blues")
    figure.colorbar(picture, label="share of the true class")
    axes.grid(False)
    axes.set_ylabel("truth")
    if len(classes) <= 30:
        names = [_plain(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right", fontsize=7)
        axes.set_yticks(range(len(names)), names, fontsize=7)
    return figure
