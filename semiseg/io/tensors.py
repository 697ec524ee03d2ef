"""Tensors in the disk cache, found by a hash of all that they depend on, so that none can be stale."""

import hashlib
import pickle
import zipfile
from contextlib import suppress

import torch
from torch import Tensor, nn

from semiseg.io.cache import DiskCache

FILE_OVERHEAD_BYTES = 4096


def digest(*parts: Tensor | str) -> str:
    """Hash tensors and texts together."""
    hasher = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            hasher.update(f"{part.dtype}{tuple(part.shape)}".encode())
            hasher.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            hasher.update(repr(part).encode())
    return hasher.hexdigest()[:40]


def weights_digest(module: nn.Module) -> str:
    """Hash a module's parameters and buffers."""
    return digest(*module.state_dict().values())


def load_tensors(cache: DiskCache, key: str) -> dict[str, Tensor] | None:
    """Map an entry's tensors into memory, or return None if it is absent or damaged."""
    path = cache.get(f"{key}.pt")
    try:
        if path is None:
            return None
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them.
            is_damaged = archive.testzip() is not None
        return None if is_damaged else torch.load(path, weights_only=True, mmap=True)
    except OSError, RuntimeError, EOFError, pickle.UnpicklingError, zipfile.BadZipFile:
        return None


def save_tensors(cache: DiskCache, key: str, tensors: dict[str, Tensor]) -> None:
    """Store tensors as an entry. A full or read-only disk costs speed, and is no error."""
    size = sum(tensor.nbytes for tensor in tensors.values()) + FILE_OVERHEAD_BYTES
    with suppress(OSError, RuntimeError), cache.put(f"{key}.pt", size) as path:
        # A view would be saved with all of its storage.
        torch.save({name: tensor.clone() for name, tensor in tensors.items()}, path)
