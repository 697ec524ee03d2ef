"""Finding the files below a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from semiseg.errors import UserError
from semiseg.io.images import is_image

OUTPUT_MARKER = ".semiseg-run"
"""A folder that holds this file is semiseg's own output, and is never searched for data."""
SYSTEM_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")


def walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each visible folder below `top`, as a prefix such as `a/b/`, with the names of its files."""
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
                continue
            raise UserError(f"Cannot list the folder {top / prefix}: {error.strerror}.") from error
        if prefix and any(entry.name == OUTPUT_MARKER for entry in entries):
            continue
        names = []
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                names.append(entry.name)
            elif entry.name not in SYSTEM_FOLDERS:
                pending.append((f"{prefix}{entry.name}/", (*ancestors, real_path)))
        yield prefix, names


def find_images(top: Path) -> list[str]:
    """Return the sorted relative paths of the images below `top`, outside hidden folders and run folders."""
    return sorted(prefix + name for prefix, names in walk(top) for name in names if is_image(name))
