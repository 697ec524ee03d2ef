"""Training images as the network takes them, decoded once and then mapped from the disk."""

import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np

from semiseg import IGNORE
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import load
from semiseg.io.cache import DiskCache
from semiseg.io.files import file_identity
from semiseg.io.pictures import resize_mask
from semiseg.io.tensors import digest


class DecodedImages:
    """Reads images through a cache that all loader processes share. A crop touches only its own rows.

    Args:
        spec: How the images are prepared.
        count: How many images are read in a cycle. If they cannot all be kept, each would be dropped
            before its next turn, so none is.
        gigabytes: The cache's limit. As much again must stay free on its disk, which may hold the run too.
    """

    def __init__(self, spec: DataSpec, count: int, gigabytes: float) -> None:
        self.spec, self.count = spec, count
        self._cache = DiskCache("pixels", gigabytes)
        self._decoded_images = self._decoded_bytes = 0

    def read(self, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
        """Return an image [H, W, bands] and, if some pixels have no data, a mask that is IGNORE there."""
        key = digest(file_identity(path), repr((self.spec.bands, self.spec.value_range, self.spec.scale)))
        if self._cache.limit and (entry := self._cache.get(f"{key}.npy")):
            with suppress(OSError, ValueError, EOFError):  # It was dropped just now, or is cut short.
                return np.load(entry, mmap_mode="c"), None
        loaded = load(path, self.spec)
        image = loaded.image.permute(1, 2, 0).numpy()
        if loaded.missing is not None:
            return image, resize_mask(loaded.missing * np.uint8(IGNORE), image.shape[:2])
        self._keep(f"{key}.npy", image)
        return image, None

    def _keep(self, key: str, image: np.ndarray) -> None:
        self._decoded_images += 1
        self._decoded_bytes += image.nbytes
        if self.count * self._decoded_bytes / self._decoded_images > self._cache.limit:
            return
        with suppress(OSError):  # A read-only disk costs speed, and is no error.
            self._cache.folder.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(self._cache.folder).free > self._cache.limit:
                with self._cache.put(key, image.nbytes) as temporary, temporary.open("wb") as file:
                    np.save(file, np.ascontiguousarray(image))
