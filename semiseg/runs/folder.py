"""A run's folder: the names of its files, and the lock that allows one writer at a time."""

import csv
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import filelock

from semiseg.errors import UserError
from semiseg.io.files import JsonObject, read_json
from semiseg.io.folders import OUTPUT_MARKER


def read_record(path: Path) -> JsonObject:
    """Read one of a run's JSON files."""
    try:
        return dict(read_json(path))
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(
            f"{path} is damaged ({error}). Restore or delete it, and run the command again."
        ) from error


class RunFolder:
    """The folder of a `fit`, of `select`, of `rounds` or of one round. Any file may be absent."""

    def __init__(self, path: Path | str) -> None:
        self.path = Path(path).expanduser()
        self.config = self.path / "config.yaml"
        self.splits = self.path / "splits.json"
        self.images = self.path / "images.json"
        self.metrics = self.path / "metrics.json"
        self.confusion = self.path / "confusion.json"
        self.health = self.path / "health.json"
        self.logs = self.path / "logs"
        self.wandb_id = self.path / "wandb_id.txt"
        self.report = self.path / "report.html"
        self.scenes = self.path / "scenes"

        self.checkpoints = self.path / "checkpoints"
        self.best = self.checkpoints / "best.ckpt"
        self.last = self.checkpoints / "last.ckpt"

        self.pictures = self.path / "pictures"
        self.validation_picture = self.pictures / "validation.png"
        self.pseudo_labels_picture = self.pictures / "pseudo_labels.png"
        self.query_picture = self.pictures / "query.png"
        self.pool_map = self.pictures / "pool_map.png"

        self.query = self.path / "query.json"
        self.query_draft = self.path / ".query.draft.json"
        self.data_config = self.path / "query_data.yaml"
        self.pool = self.path / "pool.json"
        self.points = self.path / "points.csv"
        self.clicks = self.path / "clicks.json"
        self.pack = self.path / "to_label"
        self.labels = self.path / "labels"

        self.teacher_labels = self.path / "teacher_labels"
        self.distillation = self.path / "distillation.json"

        self.rounds_config = self.path / "rounds.yaml"
        self.curve_table = self.path / "curve.csv"
        self.curve_picture = self.path / "curve.png"

    def __repr__(self) -> str:
        return f"RunFolder({str(self.path)!r})"

    def __str__(self) -> str:
        return str(self.path)

    @property
    def control(self) -> RunFolder:
        """The run on the labels alone."""
        return RunFolder(self.path / "control")

    def round(self, number: int) -> RunFolder:
        """Return the folder of one round."""
        return RunFolder(self.path / f"round_{number:02d}")

    def rounds(self) -> dict[int, RunFolder]:
        """Return the rounds that have begun, by number and in order."""
        paths = sorted(self.path.glob("round_[0-9][0-9]"))
        return {int(path.name.removeprefix("round_")): RunFolder(path) for path in paths}

    def read_metrics(self) -> JsonObject:
        """Read `metrics.json`, which is empty until a fit has been scored."""
        return read_record(self.metrics) if self.metrics.exists() else {}

    def is_finished(self) -> bool:
        """Tell whether the fit has taken all its steps and been scored."""
        return bool(self.read_metrics().get("finished"))

    def has_begun(self) -> bool:
        """Tell whether the fit has left something that running it again would continue."""
        return self.last.exists() or self.is_finished()

    def next_fit(self) -> Path:
        """Return the first of `RUN_2`, `RUN_3` and so on that is free, for a fit on this run's labels."""
        path = self.path if self.path.name else self.path.resolve()
        numbered = (path.with_name(f"{path.name}_{number}") for number in count(2))
        return next(each for each in numbered if not each.exists())

    def read_query(self) -> dict[str, float]:
        """Read the chosen images with their scores, in priority order."""
        images = read_record(self.query)["images"] if self.query.exists() else []
        return {image["path"]: image["score"] for image in images}

    def history(self) -> dict[str, dict[int, float]]:
        """Read each logged figure by step. Where a restarted job repeated steps, the later job counts."""
        series: dict[str, dict[int, float]] = defaultdict(dict)
        jobs = self.logs.glob("version_*/metrics.csv")
        for path in sorted(jobs, key=lambda path: int(path.parent.name.removeprefix("version_"))):
            with path.open(newline="") as file:
                for row in csv.DictReader(file):
                    step = row.pop("step")
                    for name, value in row.items():
                        if step and name and value:
                            series[name][int(step)] = float(value)
        return dict(series)

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Create the folder, and hold it against other jobs. The system frees it if the process dies."""
        self._refuse_foreign_files()
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # The wait lets the loader processes of a job that was just killed end.
            lock = filelock.FileLock(self.path / ".lock").acquire(timeout=2)
        except filelock.Timeout:
            raise UserError(
                f"Another job is writing to {self}. Wait for it, or give another --run_dir."
            ) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to --run_dir {self}: {error.strerror}. Give another folder."
            ) from None
        with lock:
            if not (self.path / OUTPUT_MARKER).exists():
                (self.path / OUTPUT_MARKER).touch()
            for leftover in self.checkpoints.glob(".*.partial.ckpt"):
                leftover.unlink()
            yield

    def _refuse_foreign_files(self) -> None:
        signs_of_a_run = (self.path / OUTPUT_MARKER, self.splits, self.pool, self.rounds_config)
        if any(path.exists() for path in signs_of_a_run):
            return
        files = (self.config, self.metrics, self.query, self.curve_table)
        for path in (*files, self.checkpoints, self.pictures, self.labels):
            if path.exists():
                raise UserError(
                    f"--run_dir {self} is not a semiseg run, and its {path.name} would be replaced. "
                    "Give a new folder."
                )
