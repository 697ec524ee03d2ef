"""Tensors on disk, found by a hash of all that they depend on, so that no entry can be stale."""

import hashlib
import os
import pickle
from contextlib import suppress
from pathlib import Path

import torch
from torch import Tensor, nn

from semiseg.io.files import atomic_path, cache_dir


def digest(*parts: Tensor | str) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            hasher.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:40]


def weights_digest(module: nn.Module) -> str:
    return digest(*module.state_dict().values())


class DiskCache:
    """Holds about `gigabytes` at most, and drops the entries that were used longest ago."""

    def __init__(self, name: str, gigabytes: float) -> None:
        self.folder = cache_dir(name)
        self.limit = int(gigabytes * 2**30)
        self._room = 0

    def get(self, key: str) -> dict[str, Tensor] | None:
        path = self.folder / f"{key}.pt"
        try:
            os.utime(path)
            return torch.load(path, weights_only=True, mmap=True)
        except (OSError, RuntimeError, pickle.UnpicklingError):  # absent, or cut short by a power loss
            return None

    def put(self, key: str, tensors: dict[str, Tensor]) -> None:
        size = sum(tensor.nbytes for tensor in tensors.values()) + 4096
        if size > self._room:
            self._make_room(size)
        self._room -= size
        # A full or read-only disk costs speed, not the run.
        with suppress(OSError, RuntimeError), atomic_path(self.folder / f"{key}.pt") as partial:
            torch.save({name: tensor.clone() for name, tensor in tensors.items()}, partial)

    def _make_room(self, size: int) -> None:
        # Other processes fill the folder too, so it is measured again after each tenth of the limit.
        self._room = max(self.limit // 10, size)
        entries: list[tuple[int, int, Path]] = []
        for path in self.folder.glob("*.pt"):
            with suppress(FileNotFoundError):
                status = path.stat()
                entries.append((status.st_mtime_ns, status.st_size, path))
        kept = self._room
        for _, entry_size, path in sorted(entries, reverse=True):
            kept += entry_size
            if kept > self.limit:
                with suppress(OSError):
                    path.unlink()
