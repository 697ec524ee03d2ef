"""Zip files, unpacked into the cache within limits."""

import os
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from semiseg.errors import UserError
from semiseg.io.files import cache_dir, file_digest

MAX_BYTES = 20 * 2**30
MAX_MEMBERS = 500_000


def unpack(archive: Path) -> Path:
    """The folder in the cache that holds the archive's content."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = _checked_members(archive, opened)
            folder = cache_dir("archives") / file_digest(archive)
            if not folder.is_dir():
                _extract(opened, members, folder)
            return folder
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise UserError(
            f"Cannot unpack {archive}: {error}. Export it again, or give an unpacked folder."
        ) from error


def _checked_members(archive: Path, opened: zipfile.ZipFile) -> dict[Path, zipfile.ZipInfo]:
    # zipfile stops reading a member at its declared size, so the declared sizes can be trusted.
    size, count = sum(member.file_size for member in opened.infolist()), len(opened.infolist())
    if size > MAX_BYTES or count > MAX_MEMBERS:
        raise UserError(
            f"{archive} unpacks to {size / 2**30:.1f} GiB in {count:,} files; the limit is "
            f"{MAX_BYTES / 2**30:g} GiB and {MAX_MEMBERS:,} files. Unpack it yourself and give the folder."
        )
    members = {}
    for member in opened.infolist():
        name = PureWindowsPath(member.filename)  # knows both separators, and drives
        if name.anchor or ".." in name.parts:
            raise UserError(f"{archive} holds {member.filename!r}, which points outside it. Export it again.")
        if not member.filename.endswith(("/", "\\")) and "__MACOSX" not in name.parts:
            members[Path(*name.parts)] = member
    return members


def _extract(opened: zipfile.ZipFile, members: dict[Path, zipfile.ZipInfo], folder: Path) -> None:
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch) / "content").mkdir()
        for name, member in members.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            with opened.open(member) as source, (partial / name).open("wb") as target:
                shutil.copyfileobj(source, target)
        try:
            os.rename(partial, folder)
        except OSError:
            if not folder.is_dir():  # otherwise another process was faster
                raise
