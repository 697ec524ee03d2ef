"""What runs have scored, and which of them may be compared or pooled."""

import csv
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from semiseg.errors import UserError
from semiseg.io.files import JsonObject, atomic_path
from semiseg.runs.folder import RunFolder
from semiseg.runs.settings import read_settings, result_settings


class Run:
    """One fit, or a query made without one. What it has not written yet is empty."""

    def __init__(self, name: str, folder: RunFolder) -> None:
        self.name, self.folder = name, folder
        self.metrics = folder.read_metrics()
        self.settings = read_settings(folder.config) if folder.config.exists() else {}

    def evaluation_protocol(self) -> list[object]:
        """Return the scored images and the scoring rule. Scores compare only if these are equal."""
        return [self.metrics.get(key) for key in ("split/val", "split/test", "evaluation")]

    def recipe(self) -> JsonObject:
        """Return all that sets this run apart from another, but its seed."""
        data = {key: self.metrics.get(key) for key in ("split/labeled", "split/unlabeled", "steps")}
        return settings_but_seed(self.settings) | data


def settings_but_seed(settings: JsonObject) -> JsonObject:
    """Return the settings that repeats of one experiment share."""
    shared = result_settings(settings)
    return {name: shared[name] for name in sorted(shared) if name != "seed_everything"}


def find_runs(folder: RunFolder, name: str) -> list[Run]:
    """Return a folder's control, which differences are taken from, then its own run, then its rounds."""
    rounds = [Run(f"{name}/{each.path.name}", each) for each in folder.rounds().values()]
    candidates = [Run(f"{name}/control", folder.control), Run(name, folder), *rounds]
    runs = [run for run in candidates if run.settings or run.folder.query.exists()]
    if not runs:
        raise UserError(f"{folder} holds no run. Give the --run_dir of `fit`, `rounds` or `select`.")
    return runs


def group_by[Item](items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    """Group items whose keys read the same, in the order that they first appear."""
    groups = defaultdict(list)
    for item in items:
        groups[repr(key(item))].append(item)
    return list(groups.values())


def mean_and_spread(runs: Sequence[Run], key: str) -> tuple[float | None, float | None]:
    """Return a metric's mean and sample standard deviation, where there are enough values for them."""
    values = [run.metrics[key] for run in runs if run.metrics.get(key) is not None]
    mean = statistics.fmean(values) if values else None
    spread = statistics.stdev(values) if len(values) > 1 else None
    return mean, spread


def comparable_val_miou(metrics: JsonObject) -> float | None:
    """Return a round's validation mIoU on the images that all the rounds share."""
    return metrics.get("val/miou_common", metrics.get("val/miou"))


def curve_rows(folder: RunFolder) -> list[JsonObject]:
    """Return the number of labels and the mIoU of each finished round."""
    rows = []
    for number, each in folder.rounds().items():
        metrics = each.read_metrics()
        if metrics.get("finished"):
            scores = {"val/miou": comparable_val_miou(metrics), "test/miou": metrics.get("test/miou")}
            rows.append({"round": number, "labels": metrics["images/labeled"], **scores})
    return rows


def write_table(path: Path, rows: Sequence[JsonObject]) -> None:
    """Write rows of numbers as CSV."""
    with atomic_path(path) as temporary, temporary.open("w", newline="") as file:
        writer = csv.DictWriter(file, fieldnames=list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
