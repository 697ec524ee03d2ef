"""Zip files, unpacked into the cache within limits."""

import shutil
import zipfile
import zlib
from pathlib import Path, PureWindowsPath

from semiseg.errors import UserError
from semiseg.io.cache import DiskCache
from semiseg.io.files import file_digest

MAX_BYTES = 20 * 2**30
MAX_MEMBERS = 500_000
CACHE_GB = 100
"""Runs read their images from the unpacked copies, so there is room for several of the largest size."""


def archive_cache() -> DiskCache:
    """Return the cache that holds the unpacked archives."""
    return DiskCache("archives", gigabytes=CACHE_GB)


def unpack(archive: Path) -> Path:
    """Return the folder in the cache that holds the archive's content."""
    cache = archive_cache()
    try:
        with zipfile.ZipFile(archive) as opened:
            members = _checked_members(archive, opened)
            key = file_digest(archive)
            if cache.get(key) is None:
                size = sum(member.file_size for member in members.values())
                with cache.put(key, size) as folder:
                    _extract(opened, members, folder)
            return cache.folder / key
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, OSError) as error:
        raise UserError(
            f"Cannot unpack {archive}: {error}. Export it again, or give an unpacked folder."
        ) from error


def _checked_members(archive: Path, opened: zipfile.ZipFile) -> dict[Path, zipfile.ZipInfo]:
    # zipfile stops reading a member at its declared size, so the declared sizes can be trusted.
    size = sum(member.file_size for member in opened.infolist())
    count = len(opened.infolist())
    if size > MAX_BYTES or count > MAX_MEMBERS:
        raise UserError(
            f"{archive} unpacks to {size / 2**30:.1f} GiB in {count:,} files; the limit is "
            f"{MAX_BYTES / 2**30:g} GiB and {MAX_MEMBERS:,} files. Unpack it yourself and give the folder."
        )
    members = {}
    for member in opened.infolist():
        name = PureWindowsPath(member.filename)  # This class knows both separators, and drives.
        if name.anchor or ".." in name.parts:
            raise UserError(f"{archive} holds {member.filename!r}, which points outside it. Export it again.")
        is_folder = member.filename.endswith(("/", "\\"))
        if not is_folder and "__MACOSX" not in name.parts:
            members[Path(*name.parts)] = member
    return members


def _extract(opened: zipfile.ZipFile, members: dict[Path, zipfile.ZipInfo], folder: Path) -> None:
    folder.mkdir()
    for name, member in members.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with opened.open(member) as source, (folder / name).open("wb") as target:
            shutil.copyfileobj(source, target)
