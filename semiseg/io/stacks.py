"""The pages of a TIFF, and channels that are kept apart. The cache gives each image a file of its own."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import tifffile

from semiseg.errors import UserError
from semiseg.io import tiff
from semiseg.io.cache import DiskCache
from semiseg.io.files import file_digest, short_hash
from semiseg.io.images import is_tiff, open_image, read_stored

CACHE_GB = 100
"""Runs read these images from the cache, so it must hold all of a dataset's."""


def count_pages(path: Path) -> int:
    """Count a file's pages. An unreadable file has one, and is reported when it is read."""
    if not is_tiff(path):
        return 1
    try:
        with open_image(path) as file:
            assert isinstance(file, tifffile.TiffFile)
            return tiff.count_pages(file)
    except UserError:
        return 1


def split_pages(path: Path) -> list[Path]:
    """Return a file for each page, in a folder that is named after the stack."""
    cache, key = DiskCache("stacks", gigabytes=CACHE_GB), _key([path])
    if cache.get(key) is None:
        with open_image(path) as file, cache.put(key, size=path.stat().st_size) as folder:
            assert isinstance(file, tifffile.TiffFile)
            (folder / path.stem).mkdir(parents=True)
            tiff.write_pages(file, folder / path.stem)
    return sorted((cache.folder / key / path.stem).iterdir(), key=lambda page: int(page.stem))


def join_channels(paths: Sequence[Path], name: str) -> Path:
    """Return one TIFF with the bands of all the files."""
    cache, key = DiskCache("stacks", gigabytes=CACHE_GB), _key(paths)
    if cache.get(key) is None:
        channels = [read_stored(path).values for path in paths]
        if len({each.shape[:2] for each in channels}) > 1:
            raise UserError(f"The channels {paths[0]} to {paths[-1]} differ in size. Give them one size.")
        pixels = np.concatenate(channels, axis=2)
        with cache.put(key, size=pixels.nbytes) as folder:
            folder.mkdir()
            unspecified = ["unspecified"] * (pixels.shape[2] - 1)
            tifffile.imwrite(
                folder / f"{name}.tif", pixels, photometric="minisblack", extrasamples=unspecified
            )
    return cache.folder / key / f"{name}.tif"


def _key(paths: Sequence[Path]) -> str:
    """By content, so that a run keeps its images' paths when the data moves."""
    return short_hash([(path.name, file_digest(path)) for path in paths])
