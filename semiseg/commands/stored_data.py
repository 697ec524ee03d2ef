"""Reading a dataset in the way that a checkpoint's run read it."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any

from semiseg.datamodules.source import DataSource
from semiseg.pool import Pool

_PATHS = ("labeled", "unlabeled", "val", "test", "classes")


def inherit_settings(data: DataSource, stored: Mapping[str, Any], args: Sequence[str] = ()) -> None:
    """Fill in what the user left unsaid. Stored paths apply only where they exist under this root."""
    given = {arg.partition("=")[0].removeprefix("--data.") for arg in args}
    data.root = data.root or stored["root"]
    root = Path(data.root).expanduser().resolve()
    for field in fields(DataSource):
        value = stored.get(field.name)
        if (
            value is None
            or field.name in (*given, "root", "download")
            or getattr(data, field.name) != field.default
        ):
            continue
        if field.name in _PATHS and isinstance(value, str):
            elsewhere = Path(value).is_absolute() and stored["root"] != str(root)
            if elsewhere or not (root / value).exists():
                continue
        setattr(data, field.name, value)


def pool_of(ckpt_path: str, root: str | None) -> Pool | None:
    """The record of the run, or of the rounds, that a checkpoint lies in, if it is about this root."""
    for folder in Path(ckpt_path).resolve().parents[1:3]:
        pool = Pool.load(folder)
        if root and pool.root == str(Path(root).expanduser().resolve()):
            return pool
    return None
