"""A run's folder: one writer at a time, and one experiment."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import filelock
import yaml

from semiseg.errors import UserError
from semiseg.io.files import write_text
from semiseg.io.images import RUN_MARKER

MAY_CHANGE = (
    *("run_dir", "labels_from", "checkpoint_minutes", "wandb.*", "rounds", "format"),
    *("data.root", "data.download", "data.num_workers", "model.init_args.compile"),
    # What these lead to is compared instead, by the hashes of the sets.
    *("data.labeled", "data.unlabeled", "data.val", "data.test", "data.classes"),
    *("trainer.accelerator", "trainer.devices", "trainer.num_nodes", "trainer.strategy*", "trainer.plugins*"),
    *(
        "trainer.logger*",
        "trainer.log_every_n_steps",
        "trainer.enable_*",
        "trainer.profiler*",
        "trainer.max_time*",
    ),
    *(
        "trainer.default_root_dir",
        "trainer.benchmark",
        "trainer.detect_anomaly",
        "trainer.num_sanity_val_steps",
    ),
)
_WRITTEN = ("config.yaml", "metrics.json", "query.json", "curve.csv", "checkpoints", "pictures", "labels")
_ONLY_WATCHING = ("Monitor", "ProgressBar", "ModelSummary")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Hold the folder against other jobs. The system frees it when the process dies."""
    _refuse_foreign_files(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The wait lets the loader processes of a job that was just killed go.
        lock = filelock.FileLock(folder / ".lock").acquire(timeout=2)
    except filelock.Timeout:
        raise UserError(
            f"Another job is writing to {folder}. Wait for it, or give another --run_dir."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot write to --run_dir {folder}: {error.strerror}. Give another folder."
        ) from None
    with lock:
        if not (folder / RUN_MARKER).exists():
            (folder / RUN_MARKER).touch()
        for leftover in folder.glob("checkpoints/.*.partial.ckpt"):
            leftover.unlink()
        yield


def _refuse_foreign_files(folder: Path) -> None:
    if any((folder / name).exists() for name in (RUN_MARKER, "splits.json", "pool.json", "rounds.yaml")):
        return
    if taken := [name for name in _WRITTEN if (folder / name).exists()]:
        raise UserError(
            f"--run_dir {folder} is no semiseg run, and its {taken[0]} would be replaced. Give a new folder."
        )


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(yaml.safe_load(path.read_bytes()))
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a YAML file of settings. Mend it: {error}") from None


def write_settings(path: Path, settings: Mapping[str, Any]) -> None:
    write_text(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def flatten(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        if name == "callbacks":
            value = [each for each in value or [] if not each["class_path"].endswith(_ONLY_WATCHING)]
        flat |= (
            flatten(value, f"{prefix}{name}.") if isinstance(value, Mapping) else {f"{prefix}{name}": value}
        )
    return flat


def affects_results(setting: str) -> bool:
    return not any(fnmatchcase(setting, free) for free in MAY_CHANGE)


def refuse_changes(stored: Mapping[str, Any], wanted: Mapping[str, Any], folder: Path, remedy: str) -> None:
    """Raise, with the differences, unless only settings that leave the results alone have changed."""
    before, after = flatten(stored), flatten(wanted)
    changes = [
        f"  {name}: {before.get(name)!r} -> {after.get(name)!r}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name) and affects_results(name)
    ]
    if changes:
        raise UserError(
            "\n".join([f"{folder} holds a run that differs from this one:", *changes[:20], remedy])
        )
