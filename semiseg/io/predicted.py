"""Telling a model's masks from a person's, wherever they lie.

A prediction carries a hash of its own pixels, which any edit makes untrue. Since programs drop such
notes when they save, `predict` also lists the hashes in its output folder.
"""

import hashlib
from pathlib import Path

import numpy as np
import tifffile

from semiseg.errors import UserError
from semiseg.io.images import is_tiff, open_image, read_stored
from semiseg.io.pictures import write_mask

LIST_NAME = ".semiseg-predictions"
NOTE = "semiseg-prediction"
BY_PRODUCTS = (
    ".overlay.jpg",
    ".confidence.png",
    ".confidence.tif",
    ".predicted.geojson",
    "predictions.coco.json",
    "class_areas.csv",
)
GDAL_METADATA = 42112
HEAD_BYTES = 2048
"""A PNG's notes follow its palette, which takes under half of this."""


def write_prediction(path: Path, labels: np.ndarray, listed_in: Path | None = None) -> None:
    """Write a mask that says it is a prediction, and add it to the list of a folder above it."""
    digest = _digest(labels)
    if listed_in is not None:
        add_to_list(listed_in, path, digest)
    write_mask(path, labels, notes={NOTE: digest})


def add_to_list(folder: Path, path: Path, digest: str) -> None:
    """Note a prediction in the list of a folder above it."""
    with (folder / LIST_NAME).open("a", encoding="utf-8", errors="surrogateescape") as listing:
        listing.write(f"{digest} {path.relative_to(folder).as_posix()}\n")


class Predictions:
    """The predictions that some folders list, and any that say so themselves."""

    def __init__(self, *folders: Path) -> None:
        self._digests: dict[str, set[str]] = {}
        for folder in folders:
            if (folder / LIST_NAME).is_file():
                text = (folder / LIST_NAME).read_text(encoding="utf-8", errors="surrogateescape")
                for line in text.splitlines():
                    digest, _, name = line.partition(" ")
                    self._digests.setdefault(str(folder / name), set()).add(digest)

    def listed_files(self) -> list[Path]:
        """Return the files that were written as predictions, whatever they hold now."""
        return [Path(path) for path in self._digests]

    def may_include(self, path: Path) -> bool:
        """Tell quickly whether a file ever was a prediction."""
        return str(path) in self._digests or NOTE.encode() in _notes(path)

    def is_untouched(self, path: Path) -> bool:
        """Tell whether a file holds just what a model wrote."""
        return self.may_include(path) and self.has_digest(path, pixel_digest(path))

    def has_digest(self, path: Path, digest: str) -> bool:
        """Tell whether a model wrote a file with this `pixel_digest`."""
        return digest in self._digests.get(str(path), ()) or digest.encode() in _notes(path)


def pixel_digest(path: Path) -> str:
    """Hash a mask's values as `write_prediction` does."""
    try:
        return raster_digest(path) if is_tiff(path) else _digest(read_stored(path).values)
    except UserError:
        return "unreadable"


def raster_digest(path: Path) -> str:
    """Hash a TIFF's tiles or strips one at a time, since a mosaic may not fit in memory."""
    hasher = hashlib.sha256()
    with open_image(path) as file:
        assert isinstance(file, tifffile.TiffFile)
        for values, _, _ in file.pages.first.segments(maxworkers=1, buffersize=2**22):
            hasher.update(b"" if values is None else np.ascontiguousarray(values).data)
    return hasher.hexdigest()[:24]


def _digest(labels: np.ndarray) -> str:
    return hashlib.sha256(np.ascontiguousarray(labels).data).hexdigest()[:24]


def _notes(path: Path) -> bytes:
    try:
        if is_tiff(path):
            with open_image(path) as tiff:
                assert isinstance(tiff, tifffile.TiffFile)
                return str(tiff.pages.first.tags.valueof(GDAL_METADATA, "")).encode()
        if path.suffix.lower() != ".png":
            return b""
        with path.open("rb") as file:
            return file.read(HEAD_BYTES)
    except OSError, UserError:  # It is reported if it is needed.
        return b""
