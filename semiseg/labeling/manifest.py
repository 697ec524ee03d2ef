"""A pack's note of what it sent out, by which an import knows the images and its own suggestions."""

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
    file: str
    """Its name in the pack."""
    path: str
    digest: str
    """Of the original file, so that it is found after a rename."""
    suggestions: list[str] = field(default_factory=list)
    """The `mask_digest` of each pre-annotation sent with it."""

    @property
    def stem(self) -> str:
        return os.path.splitext(self.file)[0]


@dataclass
class Manifest:
    classes: list[str] = field(default_factory=list)
    queries: list[str] = field(default_factory=list)
    images: dict[str, PackedImage] = field(default_factory=dict)
    """By folded stem, which is all that a mask's name keeps."""

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (path := folder / MANIFEST_NAME).is_file():
            return cls()
        try:
            content = read_json(path)
            images = {stem: PackedImage(**image) for stem, image in content["images"].items()}
            return cls(content["classes"], content["queries"], images)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore or remove it.") from error

    def save(self, folder: Path) -> None:
        write_json(folder / MANIFEST_NAME, asdict(self))

    def add(self, path: str, digest: str, suffix: str) -> PackedImage:
        """The image's entry, under its own name unless another image has taken that."""
        for stem in (os.path.splitext(path)[0], path, f"{path}.{digest}"):
            packed = self.images.setdefault(fold(stem), PackedImage(stem + suffix, path, digest))
            if (packed.path, packed.digest) == (path, digest):
                break
        return packed

    def find(self, name: str, is_mask: bool) -> PackedImage | None:
        packed = self.images.get(fold(os.path.splitext(name)[0]))
        return packed if packed and (is_mask or fold(packed.file) == fold(name)) else None


def mask_digest(mask: np.ndarray, classes: Sequence[str]) -> str:
    """Of what is painted, whatever the order of the classes. Tools keep no background or ignored regions."""
    digest = hashlib.sha256()
    present = np.flatnonzero(np.bincount(mask.ravel(), minlength=len(classes))[: len(classes)])
    for key, index in sorted((class_key(classes[index]), index) for index in present.tolist()):
        if not is_background(key) and not is_ignore(key):
            digest.update(key.encode() + np.packbits(mask == index).tobytes())
    return digest.hexdigest()[:32]
