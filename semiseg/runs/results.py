"""What runs have left in their folders, and which of them may be pooled."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from semiseg.errors import UserError
from semiseg.io.files import read_json
from semiseg.runs.folder import affects_results, flatten, read_settings

CONTROL = "control"
"""The subfolder of a run's supervised control."""


@dataclass
class Run:
    """One fit, or a query made without one. What it has not written yet is empty."""

    name: str
    folder: Path

    def __post_init__(self) -> None:
        self.metrics: dict[str, Any] = self.stored("metrics.json") or {}
        config = self.folder / "config.yaml"
        self.settings = flatten(read_settings(config)) if config.exists() else {}

    def stored(self, name: str) -> Any:
        return read_json(self.folder / name) if (self.folder / name).exists() else None

    def history(self) -> dict[str, dict[int, float]]:
        """Each logged figure by step. Where a restarted job repeated steps, the later job counts."""
        series: dict[str, dict[int, float]] = defaultdict(dict)
        for path in sorted(
            self.folder.glob("logs/version_*/metrics.csv"), key=lambda p: int(p.parent.name[8:])
        ):
            with path.open(newline="") as file:
                for row in csv.DictReader(file):
                    if step := row.pop("step"):
                        for name, value in row.items():
                            if name and value:
                                series[name][int(step)] = float(value)
        return series

    @property
    def yardstick(self) -> tuple[Any, ...]:
        """Scores are comparable only if these are equal."""
        return tuple(self.metrics.get(key) for key in ("split/val", "split/test", "evaluation"))

    @property
    def recipe(self) -> dict[str, Any]:
        """All that sets this run apart from another, but its seed."""
        settings = {k: v for k, v in self.settings.items() if affects_results(k) and k != "seed_everything"}
        return settings | {
            key: self.metrics.get(key) for key in ("split/labeled", "split/unlabeled", "steps")
        }


def find_runs(folder: Path, name: str) -> list[Run]:
    """The folder's own run and its rounds, after its control, from which differences are then taken."""
    rounds = (Run(f"{name}/{x.name}", x) for x in sorted(folder.glob("round_*")))
    candidates = [Run(f"{name}/{CONTROL}", folder / CONTROL), Run(name, folder), *rounds]
    runs = [run for run in candidates if run.settings or (run.folder / "query.json").exists()]
    if not runs:
        raise UserError(f"{folder} holds no run. Give the --run_dir of `fit`, `rounds` or `select`.")
    return runs


def grouped(runs: Iterable[Run], attribute: str) -> list[list[Run]]:
    groups: dict[str, list[Run]] = defaultdict(list)
    for run in runs:
        groups[repr(getattr(run, attribute))].append(run)
    return list(groups.values())


def mean_and_spread(runs: Sequence[Run], key: str) -> tuple[float | None, float | None]:
    """The mean and the sample standard deviation, where there are enough values for them."""
    values = [run.metrics[key] for run in runs if run.metrics.get(key) is not None]
    return statistics.fmean(values) if values else None, statistics.stdev(values) if len(values) > 1 else None


def curve_rows(run_dir: Path) -> list[dict[str, Any]]:
    """mIoU against labels over a folder's finished rounds."""
    results = {int(path.parent.name[6:]): read_json(path) for path in run_dir.glob("round_*/metrics.json")}
    return [
        {
            "round": number,
            "labels": x["images/labeled"],
            **{key: x.get(key) for key in ("val/miou", "test/miou")},
        }
        for number, x in sorted(results.items())
        if x["finished"]
    ]
