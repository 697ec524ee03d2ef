"""A run's stored settings, and which of them make it a different experiment."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path

import yaml

from semiseg.errors import UserError
from semiseg.io.files import JsonObject, write_text

MAY_CHANGE = (
    "run_dir",
    "labels_from",
    "checkpoint_minutes",
    "control",
    "wandb.*",
    "rounds",
    "format",
    "model.init_args.compile",
    "data.root",
    "data.download",
    "data.num_workers",
    "data.cache_gb",
    # What these lead to is compared instead, by the hashes of the sets.
    "data.labeled",
    "data.unlabeled",
    "data.val",
    "data.test",
    "data.classes",
    "data.masks",
    "data.objects",
    "data.pages",
    "trainer.accelerator",
    "trainer.devices",
    "trainer.num_nodes",
    "trainer.strategy*",
    "trainer.plugins*",
    "trainer.logger*",
    "trainer.log_every_n_steps",
    "trainer.enable_*",
    "trainer.profiler*",
    "trainer.max_time*",
    "trainer.default_root_dir",
    "trainer.benchmark",
    "trainer.detect_anomaly",
    "trainer.num_sanity_val_steps",
)
_PASSIVE_CALLBACKS = ("Monitor", "ProgressBar", "ModelSummary")
MOST_SHOWN = 20


def read_settings(path: Path) -> JsonObject:
    """Read a YAML file of settings."""
    try:
        return dict(yaml.safe_load(path.read_bytes()) or {})
    except (yaml.YAMLError, TypeError, ValueError, RecursionError) as error:
        raise UserError(f"{path} is not a YAML file of settings. Correct it: {error}") from None


def write_settings(path: Path, settings: JsonObject) -> None:
    """Write settings as YAML, in their own order."""
    write_text(path, yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))


def flatten(settings: JsonObject, prefix: str = "") -> JsonObject:
    """Return the settings under dotted names, without the callbacks that only watch a run."""
    flat: JsonObject = {}
    for name, value in settings.items():
        if name == "callbacks":
            callbacks = [value] if isinstance(value, Mapping) else value or []
            value = [each for each in callbacks if not each["class_path"].endswith(_PASSIVE_CALLBACKS)]
        if isinstance(value, dict):
            flat |= flatten(value, prefix=f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def result_settings(settings: JsonObject) -> JsonObject:
    """Return those settings that affect the results, under dotted names."""
    return {
        name: value
        for name, value in flatten(settings).items()
        if not any(fnmatchcase(name, pattern) for pattern in MAY_CHANGE)
    }


def refuse_changes(stored: JsonObject, wanted: JsonObject, *, folder: Path, remedy: str) -> None:
    """Raise an error that shows the differences, if a setting that affects the results has changed."""
    before, after = result_settings(stored), result_settings(wanted)
    changes = [
        f"  {name}: {before.get(name)!r} -> {after.get(name)!r}"
        for name in sorted(before.keys() | after.keys())
        if before.get(name) != after.get(name)
    ]
    if changes:
        heading = f"{folder} holds a run that differs from this one:"
        raise UserError("\n".join([heading, *changes[:MOST_SHOWN], remedy]))
