"""Charts for `rounds` and `report`."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from semiseg.io.files import JsonObject


def line_chart(title: str, series: Mapping[str, Mapping[int, float]]) -> Figure:
    """Plot named values against the step."""
    figure, axes = _chart(title, x_label="step")
    for name, points in series.items():
        steps = sorted(points)
        marker = "." if len(steps) < 30 else ""
        axes.plot(steps, [points[step] for step in steps], marker=marker, label=_literal(name))
    if 1 < len(series) <= 20:
        axes.legend(fontsize=7, frameon=False, ncols=1 + len(series) // 8)
    return figure


def label_curve(groups: Mapping[str, Sequence[JsonObject]]) -> Figure:
    """Plot mIoU against labels. A group holds the rounds of several seeds, and shows their mean and range."""
    figure, axes = _chart("mIoU against labels", x_label="labelled images")
    for name, rows in groups.items():
        for split, style in (("val", "--"), ("test", "-")):
            by_labels = defaultdict(list)
            for row in rows:
                if row[f"{split}/miou"] is not None:
                    by_labels[row["labels"]].append(row[f"{split}/miou"])
            if not by_labels:
                continue
            labels = sorted(by_labels)
            scores = [by_labels[count] for count in labels]
            means = [np.mean(each) for each in scores]
            [line] = axes.plot(labels, means, style, marker="o", label=_literal(f"{name} {split}".strip()))
            lows, highs = [min(each) for each in scores], [max(each) for each in scores]
            axes.fill_between(labels, lows, highs, color=line.get_color(), alpha=0.15, linewidth=0)
    if axes.lines:
        axes.legend(fontsize=7, frameon=False)
    return figure


def confusion_chart(classes: Sequence[str], counts: Sequence[Sequence[int]], step: int) -> Figure:
    """Plot a confusion matrix, with each true class's row as shares."""
    figure, axes = _chart(f"Confusion on validation, step {step}", x_label="predicted")
    figure.set_size_inches(5.2, 4.4)
    matrix = np.array(counts, float)
    picture = axes.imshow(matrix / matrix.sum(1, keepdims=True).clip(min=1), vmin=0, vmax=1, cmap="Blues")
    figure.colorbar(picture, label="share of the true class")
    axes.grid(False)
    axes.set_ylabel("truth")
    if len(classes) <= 30:
        names = [_literal(name) for name in classes]
        axes.set_xticks(range(len(names)), names, rotation=60, ha="right", fontsize=7)
        axes.set_yticks(range(len(names)), names, fontsize=7)
    return figure


def _chart(title: str, x_label: str) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(5.2, 3.3), dpi=130, layout="constrained")
    axes = figure.subplots()
    axes.set(title=_literal(title), xlabel=x_label)
    axes.grid(alpha=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    return figure, axes


def _literal(text: str) -> str:
    """Keep a user's text from being read as mathematics, or hidden from the legend by a leading `_`."""
    return "\u200b" + text.replace("$", r"\$")
