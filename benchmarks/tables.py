"""Markdown tables of means and spreads, and the label curves."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future

from matplotlib.figure import Figure
from runner import Result

Runs = Sequence[Future[Result]]
"""One recipe on each split."""


def figures(runs: Runs, key: str = "test/miou") -> list[float]:
    return [run.result()[key] for run in runs]


def mean_and_spread(values: Sequence[float], form: str = ".3f") -> str:
    spread = f" ± {statistics.stdev(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{form}}{spread}"


def cell(runs: Runs, key: str = "test/miou", form: str = ".3f") -> str:
    return mean_and_spread(figures(runs, key), form) if runs and key in runs[0].result() else ""


def gain(runs: Runs, baseline: Runs, key: str = "test/miou") -> str:
    """The difference, split by split."""
    pairs = zip(figures(runs, key), figures(baseline, key), strict=True)
    return mean_and_spread([ours - theirs for ours, theirs in pairs], "+.3f")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def label_curves(panels: Mapping[str, Mapping[str, Mapping[int, Runs]]]) -> Figure:
    """Per panel and strategy, the mean test mIoU against labels, with `random`'s range over seeds."""
    figure = Figure(figsize=(9, 3.8), dpi=110, layout="constrained")
    colours = {"random": "black", "coverage": "C3", "kmeans": "C2"}
    for axes, (title, lines) in zip(
        figure.subplots(1, len(panels), sharey=True), panels.items(), strict=True
    ):
        others = iter(["C0", "C1", "C4", "C5", "C6", "C7", "C8", "C9"])
        for name, points in lines.items():
            values, colour = [*map(figures, points.values())], colours.get(name) or next(others)
            axes.plot([*points], [*map(statistics.fmean, values)], marker="o", label=name, color=colour)
            if name == "random":
                axes.fill_between(
                    [*points], [*map(min, values)], [*map(max, values)], color=colour, alpha=0.12
                )
        axes.set(title=title, xlabel="labelled images", ylabel="test mIoU", xticks=[*points])
        axes.grid(alpha=0.3)
        axes.legend(fontsize=8, frameon=False, loc="lower right", ncols=2)
    return figure
