"""Markdown tables of means and spreads, and plots of curves."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future

import numpy as np
from matplotlib.figure import Figure
from runner import Result

Runs = Sequence[Future[Result]]
"""One recipe on each split."""
Curve = Sequence[Sequence[float]]
"""Points (x, y)."""
LAST = "test/miou_last"


def figures(runs: Runs, key: str = LAST) -> list[float]:
    return [run.result()[key] for run in runs]


def mean(runs: Runs, key: str = LAST) -> float:
    return statistics.fmean(figures(runs, key))


def differences(runs: Runs, baseline: Runs, key: str = LAST) -> list[float]:
    return [ours - theirs for ours, theirs in zip(figures(runs, key), figures(baseline, key), strict=True)]


def mean_and_spread(values: Sequence[float], form: str = ".3f") -> str:
    spread = f" ± {statistics.stdev(values):{form.lstrip('+')}}" if len(values) > 1 else ""
    return f"{statistics.fmean(values):{form}}{spread}"


def cell(runs: Runs, key: str = LAST) -> str:
    return mean_and_spread(figures(runs, key))


def gain(runs: Runs, baseline: Runs, key: str = LAST) -> str:
    """The difference, split by split."""
    return mean_and_spread(differences(runs, baseline, key), "+.3f")


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|" + "---|" * len(header), *lines[1:]])


def plot_curves(panels: Mapping[str, Mapping[str, Sequence[Curve]]], xlabel: str, ylabel: str) -> Figure:
    """Draw, by panel and name, the mean of some curves, and shade their range."""
    figure = Figure(figsize=(max(6, 3 * len(panels)), 3.4), dpi=100, layout="constrained")
    all_axes = figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        for name, curves in lines.items():
            (x, *_), y = np.moveaxis(np.array(curves), -1, 0)
            (line,) = axes.plot(x, y.mean(0), marker="o", markersize=3, label=name)
            axes.fill_between(x, y.min(0), y.max(0), color=line.get_color(), alpha=0.12)
        axes.set(title=title, xlabel=xlabel)
        axes.grid(alpha=0.3)
    all_axes[0].set(ylabel=ylabel)
    all_axes[0].legend(fontsize=8, frameon=False, loc="lower right")
    return figure
