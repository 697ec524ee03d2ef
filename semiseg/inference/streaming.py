"""Reading many images in the background, in bounded memory."""

import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.io.images import read_image
from semiseg.runtime.hardware import usable_cores

log = logging.getLogger(__name__)
# Small images are worth batching on a CPU too; large ones only fill its cache.
CPU_BATCH_PIXELS = 2**17
GPU_BATCH_PIXELS = 2**22
READ_AHEAD_PIXELS = 2**26


class Loaded(NamedTuple):
    path: Path
    image: Tensor  # as `DataSpec.prepare` gives it
    size: tuple[int, int]  # of the original


def load(path: Path, spec: DataSpec) -> Loaded:
    pixels = read_image(path)
    return Loaded(path, spec.prepare(pixels, str(path)), pixels.shape[:2])


def read_ahead(
    paths: Iterable[Path], read: Callable[[Path], Loaded], skipped: list[Path]
) -> Iterator[Loaded]:
    """Read in threads, in order. An unreadable image is named, added to `skipped` and left out."""
    threads = min(8, usable_cores())
    waiting: deque[tuple[Path, Future[Loaded]]] = deque()
    remaining, largest = iter(paths), READ_AHEAD_PIXELS
    with ThreadPoolExecutor(threads) as executor:
        while True:
            # Depth follows the latest image's size; the first is read alone.
            while len(waiting) < max(1, min(4 * threads, READ_AHEAD_PIXELS // largest)):
                if (path := next(remaining, None)) is None:
                    break
                waiting.append((path, executor.submit(read, path)))
            if not waiting:
                return
            path, future = waiting.popleft()
            try:
                loaded = future.result()
            except UserError as error:
                log.warning("Skipping %s: %s", path.name, error)
                skipped.append(path)
                continue
            largest = loaded.size[0] * loaded.size[1]
            yield loaded


def batched(images: Iterable[Loaded], device: torch.device) -> Iterator[tuple[list[Loaded], Tensor]]:
    """Group neighbours of one size, and stack them."""
    budget = CPU_BATCH_PIXELS if device.type == "cpu" else GPU_BATCH_PIXELS
    group: list[Loaded] = []
    for loaded in images:
        if group and loaded.size != group[0].size:
            yield group, _stack(group)
            group = []
        group.append(loaded)
        if (len(group) + 1) * max(loaded.image[0].numel(), loaded.size[0] * loaded.size[1] // 4) > budget:
            yield group, _stack(group)
            group = []
    if group:
        yield group, _stack(group)


def _stack(group: list[Loaded]) -> Tensor:
    return group[0].image[None] if len(group) == 1 else torch.stack([loaded.image for loaded in group])
