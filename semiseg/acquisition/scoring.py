"""One streaming pass over a pool, which reduces each image to a few small tensors."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from semiseg.acquisition.summaries import Summary, describe_batch, embed_batch, group_batch, of_image
from semiseg.datasets.catalog import Catalog
from semiseg.datasets.resolution import measure_value_range
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import Loaded, batched, load, read_ahead
from semiseg.inference.tiling import even_spans
from semiseg.io.cache import DiskCache
from semiseg.io.files import file_identity
from semiseg.io.images import read_image
from semiseg.io.tensors import digest, load_tensors, save_tensors, weights_digest
from semiseg.model import Model
from semiseg.networks import Network
from semiseg.runtime import distributed, hardware
from semiseg.runtime.host_copy import HostCopy

CACHE_GB = 8
SUMMARY_VERSION = 2
"""Part of each cache key. Raise it when what a summary holds changes."""
UNTRAINED_SIZE = (224, 224)
"""ActiveFT's view of an image. It is used when only the encoder is pretrained."""


@dataclass
class PoolScorer:
    """Describes images with a trained network, or with just its encoder if it is not `trained`."""

    network: Network
    spec: DataSpec
    trained: bool = True
    tile_side: int = 1024

    @classmethod
    def of_model(cls, model: Model) -> Self:
        """Describe images with the network of a checkpoint that validated best."""
        return cls(model.networks[model.record.best], model.spec, tile_side=model.inference.tile_side)

    @classmethod
    def of_encoder(cls, network: Network, catalog: Catalog, device: torch.device) -> Self:
        """Describe images with a pretrained encoder. A few of them tell the bands and their range."""
        paths = [*catalog.unlabeled, *(sample.path for sample in catalog.labeled)]
        readable = []
        for path in paths[:: max(1, len(paths) // 16)]:
            try:
                bands = read_image(catalog.root / path).shape[2]
            except UserError:  # It is named when the pool is scored.
                continue
            readable.append((catalog.root / path, bands))
        if not readable:
            raise UserError(
                f"Found no readable image to choose from in {catalog.root}. Run `check` to see why."
            )
        files, band_counts = zip(*readable, strict=True)
        spec = DataSpec(classes=["any"], bands=band_counts[0], value_range=measure_value_range(files))
        return cls(network.build(classes=1, bands=spec.bands).to(device).eval(), spec, trained=False)

    def __call__(
        self, root: Path, paths: Sequence[str], masks: Mapping[str, Callable[[], np.ndarray]]
    ) -> dict[str, Summary]:
        """Return the readable images' summaries to the first rank. `masks` reads the labelled ones'."""

        def mask_of(path: str) -> Tensor | None:
            return torch.tensor(masks[path]()) if self.trained and path in masks else None

        cache, scorer_digest = DiskCache("descriptors", gigabytes=CACHE_GB), self._digest()
        summaries: dict[str, Summary] = {}
        missing: dict[Path, tuple[str, str]] = {}
        for path in paths[distributed.rank() :: distributed.world_size()]:
            mask = mask_of(path)
            key = digest(scorer_digest, file_identity(root / path), "" if mask is None else mask)
            if cached := load_tensors(cache, key):
                summaries[path] = {name: tensor.clone() for name, tensor in cached.items()}
            else:
                missing[root / path] = path, key

        images = tqdm(
            read_ahead(missing, self._load, skipped=[]),
            desc="Scoring the pool",
            total=len(missing),
            disable=not missing or distributed.rank() > 0,
            mininterval=1,
        )
        for group, of_batch in self._summarise_batches(images):
            for index, loaded in enumerate(group):
                path, key = missing[loaded.path]
                summaries[path] = of_image(of_batch, index, mask_of(path))
                save_tensors(cache, key, summaries[path])

        gathered = {path: each for share in distributed.gather(summaries) for path, each in share.items()}
        return {path: gathered[path] for path in paths if path in gathered}

    def _summarise_batches(self, images: Iterable[Loaded]) -> Iterator[tuple[list[Loaded], Summary]]:
        """Yield each batch's summary once the next batch is queued, so that a GPU always has work."""
        device = self.network.mean.device
        queued: deque[tuple[list[Loaded], HostCopy]] = deque()
        # A CPU gains little from batches, and without them any sharding gives the same bits.
        for group, batch in batched(images, device, one_by_one=device.type == "cpu"):
            with torch.inference_mode(), hardware.autocast(device):
                on_device = batch.to(device, non_blocking=device.type == "cuda")
                queued.append((group, HostCopy(self._run(on_device))))
            if len(queued) > 1:
                earlier_group, copy = queued.popleft()
                yield earlier_group, copy.read()
        for group, copy in queued:
            yield group, copy.read()

    def _digest(self) -> str:
        weights = weights_digest(self.network if self.trained else self.network.backbone)
        settings = SUMMARY_VERSION, type(self.network), self.spec, self.trained, self.tile_side
        return digest(weights, repr(settings))

    def _load(self, path: Path) -> Loaded:
        loaded = load(path, self.spec)
        if self.trained:
            return loaded
        resized = F.interpolate(loaded.image[None], UNTRAINED_SIZE, mode="bilinear", antialias=True)
        return Loaded(path, image=resized[0], size=UNTRAINED_SIZE)

    def _run(self, images: Tensor) -> Summary:
        """Summarise what the encoder says of a batch and, if trained, its features and logits.

        A large image is run in tiles, whose maps are thinned out and joined to the size of one tile's.
        """
        rows, columns = (even_spans(side, self.tile_side) for side in images.shape[-2:])
        height, width = (min(stop - start for start, stop in spans) for spans in (rows, columns))
        joined_rows, tokens = [], []
        for top, _ in rows:
            row = []
            for left, _ in columns:
                tile = images[:, :, top : top + height, left : left + width]
                encoding = self.network.encode_cached(tile) if self.trained else self.network.encode(tile)
                maps = [encoding.maps[-1]]
                if self.trained:
                    maps += self.network.decode_cached(encoding)
                row.append([each[:, :, :: len(rows), :: len(columns)].float().clone() for each in maps])
                if encoding.token is not None:
                    tokens.append(encoding.token.float())
            joined_rows.append([torch.cat(parts, dim=-1) for parts in zip(*row, strict=True)])
        deepest, *decoded = (torch.cat(parts, dim=-2) for parts in zip(*joined_rows, strict=True))
        class_tokens = torch.stack(tokens).mean(0) if tokens else None
        summary = group_batch(deepest) | {"embedding": embed_batch(deepest, class_tokens)}
        return summary | describe_batch(*decoded) if decoded else summary
