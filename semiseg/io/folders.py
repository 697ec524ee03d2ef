"""Finding the files below a folder."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from semiseg.errors import UserError
from semiseg.io.images import is_image

OUTPUT_MARKER = ".semiseg-run"
"""A folder that holds this file is semiseg's own output, and is never searched for data."""
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


@dataclass
class PassedOver:
    """What a walk did not yield. A folder ends in a slash, and stands for all that is in it."""

    hidden: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)


def walk(top: Path, passed_over: PassedOver | None = None) -> Iterator[tuple[str, list[str]]]:
    """Yield each visible folder below `top`, as a prefix such as `a/b/`, with the names of its files."""
    passed_over = passed_over or PassedOver()
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        real_path = os.path.realpath(top / prefix)
        if real_path in ancestors:  # Links are followed, but not in circles.
            continue
        try:
            entries = list(os.scandir(real_path))
        except OSError as error:
            if prefix.endswith("lost+found/"):
                passed_over.hidden.append(prefix)
                continue
            raise UserError(f"Cannot list the folder {top / prefix}: {error.strerror}.") from error
        if prefix and any(entry.name == OUTPUT_MARKER for entry in entries):
            passed_over.outputs.append(prefix)
            continue
        names = []
        for entry in entries:
            is_folder = entry.is_dir()
            if entry.name.startswith(".") or (is_folder and entry.name in SYSTEM_FOLDERS):
                passed_over.hidden.append(f"{prefix}{entry.name}{'/' if is_folder else ''}")
            elif is_folder:
                pending.append((f"{prefix}{entry.name}/", (*ancestors, real_path)))
            else:
                names.append(entry.name)
        yield prefix, names


def find_files(top: Path) -> list[str]:
    """Return the sorted relative paths of the files below `top`, outside hidden folders and run folders."""
    return sorted(prefix + name for prefix, names in walk(top) for name in names)


def find_images(top: Path) -> list[str]:
    """Return those of `find_files` that are images."""
    return [path for path in find_files(top) if is_image(path)]
