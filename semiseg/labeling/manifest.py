"""A pack's record of what it sent out, by which an import knows the images and their pre-annotations."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import numpy as np

from semiseg.datasets.names import class_key, fold, is_background, is_ignore
from semiseg.errors import UserError
from semiseg.io.files import read_json, write_json

MANIFEST_NAME = "semiseg_pack.json"


@dataclass
class PackedImage:
    """One image that went out."""

    file: str
    """Its name in the pack."""
    path: str
    digest: str
    """Of the original file, so that it is found after a rename."""
    suggestions: list[str] = field(default_factory=list)
    """The `mask_digest` of each pre-annotation sent with it."""


@dataclass
class Manifest:
    """`semiseg_pack.json`."""

    classes: list[str] = field(default_factory=list)
    queries: list[str] = field(default_factory=list)
    """A hash of each query's paths, in the order of the queries' numbers."""
    images: dict[str, PackedImage] = field(default_factory=dict)
    """By folded stem, which is all that a mask's name keeps."""
    folder: Path | None = None
    """Where it was read from."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        """Read a pack's manifest, which is empty if nothing was packed yet."""
        if not (path := folder / MANIFEST_NAME).is_file():
            return cls()
        try:
            content = read_json(path)
            images = {stem: PackedImage(**image) for stem, image in content["images"].items()}
            return cls(content["classes"], content["queries"], images, folder)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore or remove it.") from error

    @classmethod
    def find_all(cls, *folders: Path) -> list[Self]:
        """Read the manifests in these folders, and up to two levels below them."""
        patterns = [depth + MANIFEST_NAME for depth in ("", "*/", "*/*/")]
        files = {file.resolve() for top in folders for pattern in patterns for file in top.glob(pattern)}
        return [cls.load(file.parent) for file in sorted(files)]

    def save(self, folder: Path) -> None:
        """Write it into the pack."""
        content = asdict(self)
        del content["folder"]
        write_json(folder / MANIFEST_NAME, content)

    def add(self, path: str, digest: str, suffix: str) -> PackedImage:
        """Return the image's entry, under its own name unless another image has taken that."""
        for stem in (os.path.splitext(path)[0], path, f"{path}.{digest}"):
            packed = self.images.setdefault(fold(stem), PackedImage(stem + suffix, path, digest))
            if (packed.path, packed.digest) == (path, digest):
                break
        return packed

    def find(self, name: str, is_mask: bool) -> PackedImage | None:
        """Return the image that went out under this name, or whose mask has it."""
        packed = self.images.get(fold(os.path.splitext(name)[0]))
        return packed if packed and (is_mask or fold(packed.file) == fold(name)) else None


def mask_digest(mask: np.ndarray, classes: Sequence[str]) -> str:
    """Hash what is painted, whatever the classes' order. Tools keep no background or ignored regions."""
    digest = hashlib.sha256()
    present = np.flatnonzero(np.bincount(mask.ravel(), minlength=len(classes))[: len(classes)])
    for key, index in sorted((class_key(classes[index]), index) for index in present.tolist()):
        if not is_background(key) and not is_ignore(key):
            digest.update(key.encode() + np.packbits(mask == index).tobytes())
    return digest.hexdigest()[:32]
