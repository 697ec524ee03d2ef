"""Reading a dataset in the way that a checkpoint's run read it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from semiseg.datasets.source import DataSource
from semiseg.runs.pool import Pool

log = logging.getLogger(__name__)
_PATHS = ("labeled", "unlabeled", "val", "test", "classes")


def inherit_settings(data: DataSource, stored: Mapping[str, Any], args: Sequence[str] = ()) -> None:
    """Fill in what the user left unsaid. Stored paths apply only where they exist under this root."""
    given = {arg.partition("=")[0].removeprefix("--data.") for arg in args}
    data.root = data.root or stored["root"]
    root = Path(data.root).expanduser().resolve()
    same_root, inherited = stored["root"] == str(root), {}
    for field in fields(DataSource):
        name, value = field.name, stored.get(field.name, field.default)
        if name in (*given, "root", "download") or not getattr(data, name) == field.default != value:
            continue
        is_path = name in _PATHS and isinstance(value, str)
        if is_path and not (root / value).exists():
            continue
        if same_root or not (name == "dataset" or (is_path and Path(value).is_absolute())):
            inherited[name] = value
    vars(data).update(inherited)
    if inherited:
        log.info(f"As in the checkpoint's run: {', '.join(f'data.{k}={v}' for k, v in inherited.items())}.")


def pool_of(ckpt_path: str, root: str | None) -> Pool | None:
    """The record of the run, or of the rounds, that a checkpoint lies in, if it is about this root."""
    for folder in Path(ckpt_path).resolve().parents[1:3]:
        pool = Pool.load(folder)
        if root and pool.root == str(Path(root).expanduser().resolve()):
            return pool
    return None
