"""Reading many images in the background, in bounded memory."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from semiseg.errors import UserError
from semiseg.inference.resolution import Resolution, spec_for
from semiseg.inference.spec import DataSpec
from semiseg.io.images import read_with_missing
from semiseg.runtime.process import usable_cores

# Small images are worth batching on a CPU too; large ones only fill its cache.
CPU_BATCH_PIXELS = 2**17
GPU_BATCH_PIXELS = 2**22
READ_AHEAD_PIXELS = 2**26
log = logging.getLogger(__name__)


class Loaded(NamedTuple):
    """An image file, ready for the network."""

    path: Path
    image: Tensor  # as `DataSpec.prepare` gives it
    size: tuple[int, int]  # of the original
    missing: np.ndarray | None = None  # [H, W], the original's pixels of declared no-data

    @property
    def area(self) -> int:
        """The original's number of pixels."""
        height, width = self.size
        return height * width


def load(path: Path, spec: DataSpec, resolution: Resolution = "keep") -> Loaded:
    """Read and prepare an image."""
    pixels, missing = read_with_missing(path)
    spec = spec_for(spec, pixels.shape[:2], resolution, str(path))
    return Loaded(path, image=spec.prepare(pixels, name=str(path)), size=pixels.shape[:2], missing=missing)


def read_ahead(
    paths: Iterable[Path], read: Callable[[Path], Loaded], skipped: list[Path]
) -> Iterator[Loaded]:
    """Read in threads, in order. An unreadable image is named, added to `skipped` and left out."""
    threads = min(8, usable_cores())
    waiting: deque[tuple[Path, Future[Loaded]]] = deque()
    remaining = iter(paths)
    depth = 1  # The first image is read alone. After it, the depth follows the latest one's size.
    with ThreadPoolExecutor(threads) as executor:
        while True:
            for path in islice(remaining, max(0, depth - len(waiting))):
                waiting.append((path, executor.submit(read, path)))
            if not waiting:
                return
            path, future = waiting.popleft()
            try:
                loaded = future.result()
            except UserError as error:
                log.warning(f"Skipping {path.name}: {error}")
                skipped.append(path)
                continue
            depth = max(1, min(4 * threads, READ_AHEAD_PIXELS // loaded.area))
            yield loaded


def batched(
    images: Iterable[Loaded], device: torch.device, one_by_one: bool = False
) -> Iterator[tuple[list[Loaded], Tensor]]:
    """Group neighbours of one size, and stack them."""
    budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    group: list[Loaded] = []
    for loaded in images:
        if group and loaded.size != group[0].size:
            yield group, _stack(group)
            group = []
        group.append(loaded)
        # An output pixel costs far less than an input pixel, but a large original still needs room.
        cost = max(loaded.image[0].numel(), loaded.area // 4)
        if one_by_one or (len(group) + 1) * cost > budget:
            yield group, _stack(group)
            group = []
    if group:
        yield group, _stack(group)


def _stack(group: list[Loaded]) -> Tensor:
    return group[0].image[None] if len(group) == 1 else torch.stack([loaded.image for loaded in group])
