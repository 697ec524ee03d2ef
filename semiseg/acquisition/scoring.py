"""One streaming pass over a pool, which reduces each image to a few small tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from semiseg.acquisition import describe, embed, group_patches
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import Loaded, batched, load, read_ahead
from semiseg.inference.tiling import cut
from semiseg.io.disk_cache import DiskCache, digest, weights_digest
from semiseg.networks import Network
from semiseg.runtime import distributed, hardware

Summary = dict[str, Tensor]
DESCRIPTOR_CACHE_GB = 8
SUMMARY_VERSION = 2
"""Part of each cache key. Raise it when what a summary holds changes."""
UNTRAINED_SIDE = 224
"""ActiveFT's view of an image. It is used when only the encoder is pretrained."""


@dataclass
class PoolScorer:
    """Describes images with a trained network, or with just its encoder if it is not `trained`."""

    network: Network
    spec: DataSpec
    trained: bool = True
    tile_side: int = 1024

    def __call__(
        self, root: Path, paths: Sequence[str], masks: Mapping[str, Callable[[], np.ndarray]]
    ) -> dict[str, Summary]:
        """Summaries, on every rank, of the readable `paths`. `masks` reads the labelled ones' masks."""
        cache = DiskCache("descriptors", DESCRIPTOR_CACHE_GB)
        weights = weights_digest(self.network if self.trained else self.network.backbone)
        settings = SUMMARY_VERSION, type(self.network), self.spec, self.trained, self.tile_side
        model = digest(weights, repr(settings))
        summaries: dict[str, Summary] = {}
        missing: dict[Path, tuple[str, str]] = {}
        for path in paths[distributed.rank() :: distributed.world_size()]:
            mask = [torch.tensor(masks[path]())] if self.trained and path in masks else []
            key = digest(model, _file_identity(root / path), *mask)
            if stored := cache.get(key):
                summaries[path] = {name: tensor.clone() for name, tensor in stored.items()}
            else:
                missing[root / path] = path, key

        images = read_ahead(missing, self._load, skipped=[])
        bar = tqdm(
            images,
            "Scoring the pool",
            len(missing),
            disable=not missing or distributed.rank() > 0,
            mininterval=1,
        )
        device = self.network.mean.device
        # A CPU gains little from batches, and without them any sharding gives the same bits.
        groups = (([x], x.image[None]) for x in bar) if device.type == "cpu" else batched(bar, device)
        for group, batch in groups:
            with torch.inference_mode(), hardware.autocast(device):
                encoded, outputs = self._run(batch.to(device))
            for index, loaded in enumerate(group):
                path, key = missing[loaded.path]
                summaries[path] = encoded[index]
                if outputs:
                    truth = torch.tensor(masks[path]()) if path in masks else None
                    summaries[path] |= describe(outputs[0][index], outputs[1][index], truth)
                cache.put(key, summaries[path])

        for share in distributed.gathered(summaries):
            summaries |= share
        return {path: summaries[path] for path in paths if path in summaries}

    def _load(self, path: Path) -> Loaded:
        loaded = load(path, self.spec)
        if self.trained:
            return loaded
        size = (UNTRAINED_SIDE, UNTRAINED_SIDE)
        return Loaded(path, F.interpolate(loaded.image[None], size, mode="bilinear", antialias=True)[0], size)

    def _run(self, images: Tensor) -> tuple[list[Summary], list[Tensor]]:
        """What the encoder says of each image and, if trained, the batch's features and logits.

        A large image is run in tiles, whose maps are thinned out and joined to the size of one tile's.
        """
        rows, columns = (cut(side, self.tile_side) for side in images.shape[-2:])
        height, width = (min(stop - start for start, stop in spans) for spans in (rows, columns))
        grid, tokens = [], []
        for top, _ in rows:
            row = []
            for left, _ in columns:
                tile = images[:, :, top : top + height, left : left + width]
                encoding = self.network.encode_cached(tile) if self.trained else self.network.encode(tile)
                maps = [encoding.maps[-1], *(self.network.decode_cached(encoding) if self.trained else ())]
                row.append([level[:, :, :: len(rows), :: len(columns)].float().clone() for level in maps])
                tokens += [] if encoding.token is None else [encoding.token.float()]
            grid.append([torch.cat(levels, -1) for levels in zip(*row, strict=True)])
        deepest, *outputs = (torch.cat(levels, -2) for levels in zip(*grid, strict=True))
        token = torch.stack(tokens).mean(0) if tokens else [None] * len(images)
        pairs = zip(deepest, token, strict=True)
        return [group_patches(maps) | {"embedding": embed(maps, each)} for maps, each in pairs], outputs


def _file_identity(path: Path) -> str:
    if not path.is_file():
        return "absent"
    status = path.stat()
    return f"{path.resolve()} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
