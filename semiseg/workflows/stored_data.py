"""Reading a dataset in the way that a checkpoint's run read it."""

import logging
from dataclasses import fields
from pathlib import Path

from semiseg.datasets.source import DataSource
from semiseg.io.files import JsonObject
from semiseg.io.parsing import Settings
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool

_MAY_BE_PATHS = ("labeled", "unlabeled", "val", "test", "classes")
log = logging.getLogger(__name__)


def inherit_settings(given: Settings, stored: Settings) -> JsonObject:
    """Fill in the data settings that the user did not give. Stored paths apply only where they exist."""
    root_setting = given.get("root") or stored.get("root")
    if root_setting is None:
        return dict(given)
    root = Path(root_setting).expanduser().resolve()
    is_same_root = stored.get("root") == str(root)
    inherited = {}
    for field in fields(DataSource):
        name, value = field.name, stored.get(field.name, field.default)
        if name in (*given, "root", "download") or value == field.default:
            continue
        is_path = name in _MAY_BE_PATHS and isinstance(value, str)
        if is_path and not (root / value).exists():
            continue
        belongs_to_stored_root = name == "dataset" or (is_path and Path(value).is_absolute())
        if is_same_root or not belongs_to_stored_root:
            inherited[name] = value
    if inherited:
        listed = ", ".join(f"data.{name}={value}" for name, value in inherited.items())
        log.info(f"As in the checkpoint's run: {listed}.")
    return {**inherited, **given, "root": root_setting}


def pool_of(ckpt_path: str | Path, root: str | None) -> Pool | None:
    """Return the record of the run, or of the rounds, that a checkpoint lies in, if it is about this root."""
    run_and_rounds = Path(ckpt_path).expanduser().resolve().parents[1:3]
    for folder in run_and_rounds:
        pool = Pool.load(RunFolder(folder))
        if root and pool.root == str(Path(root).expanduser().resolve()):
            return pool
    return None
