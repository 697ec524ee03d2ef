"""Training batches as a function of the step, and evaluation sets shared out over ranks."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from semiseg import IGNORE
from semiseg.batch import Batch, Example, Labeled, LabeledBatch, Unlabeled, Views, WholeBatch
from semiseg.datamodules.augment import Photometric, cutmix_box, rescaled_view, resize_mask, weak_view
from semiseg.datasets.catalog import Catalog, Sample
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import load
from semiseg.inference.tiling import cut
from semiseg.runtime.seeding import derive_seed

log = logging.getLogger(__name__)
DECODED_BYTES = 2**29
"""Each loader process keeps this much of the images that it sees again and again."""


@lru_cache(maxsize=8)
def shuffled(length: int, *context: int | str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*context)).permutation(length)


def share_of_batch(size: int, parts: int, part: int) -> list[int]:
    """The positions of a global batch that one of `parts` takes.

    Position i goes with position size - 1 - i, so reversing a share pairs the same images for CutMix
    as reversing the whole batch does.
    """
    mirrored = sorted(range(size), key=lambda position: min(position, size - 1 - position))
    return sorted(mirrored[part * size // parts : (part + 1) * size // parts])


@dataclass
class TrainingBatches(Dataset):
    """Item `step * accumulation + i` is this rank's part i of that step's global batch.

    Which image fills a position, and how it is augmented, depends on seed, step and position alone.
    """

    catalog: Catalog
    spec: DataSpec
    views: Views
    batch_sizes: tuple[int, int]
    crop_size: int
    scale_range: tuple[float, float]
    flip: bool
    seed: int
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1

    def __post_init__(self) -> None:
        self.pool = self.catalog.unlabeled if self.views.strong else []
        if self.views.pool_size is not None and len(self.pool) > self.views.pool_size:
            # Ranked by name and not by place, so that a pool that has changed a little meets the same cache.
            self.pool = sorted(self.pool, key=lambda path: derive_seed(self.seed, path))[
                : self.views.pool_size
            ]
        self._decoded: dict[Hashable, tuple[np.ndarray, np.ndarray | None]] = {}
        self._room = DECODED_BYTES
        self._unreadable: set[str] = set()

    def __getitem__(self, index: int) -> Batch | LabeledBatch | WholeBatch:
        step, part = divmod(index, self.accumulation)
        labeled_places, pool_places = (
            share_of_batch(size, self.ranks * self.accumulation, part * self.ranks + self.rank)
            for size in self.batch_sizes
        )
        if not self.pool or step < self.views.start:
            pool_places = []
        labeled = [self._labeled(step * self.batch_sizes[0] + place) for place in labeled_places]
        draws = [step * self.batch_sizes[1] + place for place in pool_places]
        if self.views.whole:
            boxes = np.array([cutmix_box(self.views.cutmix, self._rng("box", draw)) for draw in draws])
            whole = [Labeled(_stack_images([image]), _stack([mask])) for image, mask in labeled]
            found = {draw: self._pool_image(draw) for draw in draws}
            pool = [_stack_images([image[self._tile(image, "pool", draw)]]) for draw, image in found.items()]
            return WholeBatch(whole, pool, torch.from_numpy(boxes), self.crop_size, self.flip)
        images, masks = zip(*labeled, strict=True)
        crops = Labeled(_stack_images(images), _stack(masks))
        if not draws:
            return LabeledBatch(crops)
        weak, valid, strong, box = zip(*map(self.pool_views, draws), strict=True)
        views = _stack_images(strong, axis=1), _stack(box, axis=1)
        places = torch.tensor(pool_places)
        return Batch(
            crops, Unlabeled(_stack_images(weak), _stack(valid), *views, places, self.batch_sizes[1])
        )

    def _rng(self, stream: str, draw: int) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, stream, draw))

    def _index(self, stream: str, draw: int, length: int) -> int:
        """Each pass over a set shows every image once."""
        lap, place = divmod(draw, length)
        return shuffled(length, self.seed, stream, "order", lap)[place]

    def _labeled(self, draw: int) -> tuple[np.ndarray, np.ndarray]:
        count = len(self.catalog.labeled)
        index = self._index("labeled", draw, count)
        sample = self.catalog.labeled[index]
        if view := (draw // count + index) % max(1, round(self.views.labeled_views / count)):
            return self._fixed_view(sample, int(view))
        image, mask = self._read(sample.path, sample)
        assert mask is not None
        if self.views.whole:
            tile = self._tile(image, "labeled", draw)
            return image[tile], mask[tile]
        return self._weak(image, mask, self._rng("labeled", draw))

    def _fixed_view(self, sample: Sample, view: int) -> tuple[np.ndarray, np.ndarray]:
        """A view that depends on seed, file and number alone, so that its features can be cached."""
        if (sample.path, view) in self._decoded:
            return self._decoded[sample.path, view]  # type: ignore[return-value]
        image, mask = self._read(sample.path, sample)
        assert mask is not None
        tile, rng = self._tile(image, f"tile of {sample.path}", view), self._rng(sample.path, view)
        scale, flip = np.exp(rng.uniform(*np.log(self.scale_range))), self.flip and view % 2 == 1
        image, mask = rescaled_view(image[tile], mask[tile], scale, flip, rng)
        image = self._photometric(image, rng)
        self._keep((sample.path, view), image, mask)
        return image, mask

    def _tile(self, image: np.ndarray, stream: str, draw: int) -> tuple[slice, ...]:
        """All of a small image. A large one gives a random tile of a fixed grid, which can be cached."""
        rng = self._rng(stream, draw)
        return tuple(slice(*rng.choice(cut(side, self.views.whole or side))) for side in image.shape[:2])

    def pool_views(self, draw: int) -> tuple[np.ndarray, ...]:
        """The weak view, its valid pixels, the strong views and their boxes."""
        rng = self._rng("pool", draw)
        weak, padding = self._weak(self._pool_image(draw), None, rng)
        boxes = np.stack(
            [cutmix_box(self.views.cutmix, self._rng(f"box{n}", draw)) for n in range(self.views.strong)]
        )
        strong = np.stack([self._photometric(weak, rng) for _ in boxes])
        return weak, padding != IGNORE, strong, boxes

    def _weak(
        self, image: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return weak_view(image, mask, self.crop_size, self.scale_range, self.flip, rng)

    def _pool_image(self, draw: int) -> np.ndarray:
        first = self._index("pool", draw, len(self.pool))
        for offset in range(len(self.pool)):
            path = self.pool[(first + offset) % len(self.pool)]
            if path not in self._unreadable:
                try:
                    return self._read(path)[0]
                except UserError as error:
                    log.warning("Skipping the unlabelled image %s: %s", path, error)
                    self._unreadable.add(path)
        raise UserError(f"No unlabelled image could be used, such as {self.pool[0]}. Run `check` to see why.")

    def _read(self, path: str, sample: Sample | None = None) -> tuple[np.ndarray, np.ndarray | None]:
        if path in self._decoded:
            return self._decoded[path]
        image = load(self.catalog.root / path, self.spec).image.permute(1, 2, 0).numpy()
        mask = resize_mask(sample.read_mask(), image.shape[:2]) if sample else None
        if sample or self.views.whole:
            self._keep(path, image, mask)
        return image, mask

    def _keep(self, key: Hashable, image: np.ndarray, mask: np.ndarray | None) -> None:
        size = image.nbytes + (0 if mask is None else mask.nbytes)
        if size <= self._room:
            self._room -= size
            self._decoded[key] = image, mask

    @cached_property
    def _photometric(self) -> Photometric:
        return Photometric(self.views.photometric, self.spec.bands)


def _stack(arrays: Sequence[np.ndarray], axis: int = 0) -> Tensor:
    return torch.from_numpy(np.stack(arrays, axis))


def _stack_images(images: Sequence[np.ndarray], axis: int = 0) -> Tensor:
    """Bands come first in shape and stay last in memory."""
    return _stack(images, axis).movedim(-1, -3)


@dataclass
class Examples(Dataset):
    """This rank's share of a set. Empty items even out the shares, so that no image counts twice."""

    samples: Sequence[Sample]
    spec: DataSpec
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return -(-len(self.samples) // self.ranks)

    def __getitem__(self, index: int) -> Example | tuple[()]:
        place = index * self.ranks + self.rank
        if place >= len(self.samples):
            return ()
        sample = self.samples[place]
        return Example(
            load(sample.file, self.spec).image, torch.from_numpy(sample.read_mask().copy()), sample.path
        )
