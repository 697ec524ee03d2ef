"""Training batches as a function of the step."""

import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import product

import numpy as np
import torch
from torch.utils.data import Dataset

from semiseg import IGNORE
from semiseg.batch import Batch, Labeled, LabeledBatch, Unlabeled, Views, WholeBatch, WholeImage
from semiseg.datamodules.augment import rescaled_view, weak_view
from semiseg.datamodules.decoded import DecodedImages
from semiseg.datasets.catalog import Catalog
from semiseg.datasets.samples import Sample
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import even_spans
from semiseg.io.cache import MemoryCache
from semiseg.io.pictures import resize_mask
from semiseg.runtime.seeding import derive_seed
from semiseg.training.strong_views import StrongViews, cutmix_boxes, stack_images

MEMORY_GB = 0.5
"""Each loader process keeps this much of the labelled images, and as much of a pool that is seen whole."""
Tile = tuple[slice, slice]
log = logging.getLogger(__name__)


@lru_cache(maxsize=8)
def _permutation(length: int, *context: int | str) -> np.ndarray:
    return np.random.default_rng(derive_seed(*context)).permutation(length)


def share_of_batch(size: int, parts: int, part: int) -> list[int]:
    """Return the positions of a global batch that one of `parts` takes.

    Position i goes with position size - 1 - i, so reversing a share pairs the same images for CutMix
    as reversing the whole batch does.
    """
    from_the_ends = sorted(range(size), key=lambda position: min(position, size - 1 - position))
    return sorted(from_the_ends[part * size // parts : (part + 1) * size // parts])


@dataclass(kw_only=True)
class TrainingBatches(Dataset):
    """Item `step * accumulation + i` is this rank's part i of that step's global batch.

    The run's images are numbered in one sequence, and each number is a *draw*. Which image a draw
    gives, and how it is augmented, depends on the seed and the number alone.
    """

    catalog: Catalog
    spec: DataSpec
    views: Views
    batch_size: int
    unlabeled_batch_size: int
    crop_size: int
    scale_range: tuple[float, float]
    flip: bool
    seed: int
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    partly_labeled: Collection[str] = ()
    """Images with points or scribbles, which are in the pool too."""
    cache_gb: float = 0.0

    def __post_init__(self) -> None:
        self.pool = [*self.catalog.unlabeled, *sorted(self.partly_labeled)] if self.views.strong else []
        if self.views.pool_size is not None and len(self.pool) > self.views.pool_size:
            # Ranked by name and not by place, so that a pool that has changed a little meets the same cache.
            ranked = sorted(self.pool, key=lambda path: derive_seed(self.seed, path))
            self.pool = ranked[: self.views.pool_size]
        self._labeled_images: MemoryCache[tuple[np.ndarray, np.ndarray]] = MemoryCache(MEMORY_GB)
        self._pool_images: MemoryCache[tuple[np.ndarray, np.ndarray | None]] = MemoryCache(
            MEMORY_GB if self.views.whole else 0
        )
        self._decoded = DecodedImages(
            self.spec,
            count=len({*self.pool, *(sample.path for sample in self.catalog.labeled)}),
            gigabytes=0 if self.views.whole else self.cache_gb,
        )
        self._unreadable: set[str] = set()

    def __getitem__(self, index: int) -> Batch | LabeledBatch | WholeBatch:
        step, accumulated = divmod(index, self.accumulation)
        parts, part = self.ranks * self.accumulation, accumulated * self.ranks + self.rank
        labeled_positions = share_of_batch(self.batch_size, parts, part)
        labeled_draws = [step * self.batch_size + position for position in labeled_positions]
        uses_pool = self.pool and step >= self.views.start
        positions = share_of_batch(self.unlabeled_batch_size, parts, part) if uses_pool else []
        draws = [step * self.unlabeled_batch_size + position for position in positions]
        if self.views.whole:
            return self._whole_batch(labeled_draws, draws, positions)
        labeled = self._labeled_crops(labeled_draws)
        return Batch(labeled, self.unlabeled_views(draws, positions)) if draws else LabeledBatch(labeled)

    def unlabeled_views(self, draws: Sequence[int], positions: Sequence[int]) -> Unlabeled:
        """Make the weak and the strong views of some draws from the pool."""
        rngs = [self._rng("pool", draw) for draw in draws]
        weak, valid = [], []
        for draw, rng in zip(draws, rngs, strict=True):
            _, image, no_data = self._pool_image(draw)
            view, padding = self._weak_view(image, no_data, rng)
            weak.append(view)
            valid.append(padding != IGNORE)
        return self._strong_views(
            weak,
            valid,
            image_rngs=rngs,
            box_rngs=[[self._rng(f"box{view}", draw) for draw in draws] for view in range(self.views.strong)],
            positions=positions,
            global_size=self.unlabeled_batch_size,
        )

    def labeled_tiles(self) -> Iterator[WholeImage]:
        """Yield every tile that has a label, of every labelled image."""
        assert self.views.whole is not None
        for sample in self.catalog.labeled:
            image, mask = self._read_labeled(sample)
            for rows, columns in product(*(even_spans(side, self.views.whole) for side in mask.shape)):
                tile = slice(*rows), slice(*columns)
                if (mask[tile] != IGNORE).any():
                    yield self._whole_image(f"{sample.path} {tile}", image[tile], mask[tile])

    def _labeled_crops(self, draws: Sequence[int]) -> Labeled:
        images, masks = [], []
        for draw in draws:
            image, mask = self._weak_view(*self._read_labeled(self._sample(draw)), self._rng("labeled", draw))
            images.append(image)
            masks.append(mask)
        return Labeled(stack_images(images), torch.from_numpy(np.stack(masks)), self._known_classes(draws))

    def _sample(self, draw: int) -> Sample:
        return self.catalog.labeled[self._index("labeled", draw, len(self.catalog.labeled))]

    def _known_classes(self, draws: Sequence[int]) -> torch.Tensor | None:
        unknown = [self._sample(draw).unknown_classes for draw in draws]
        if not any(unknown):
            return None
        return torch.tensor(
            [[index not in each for index in range(len(self.spec.classes))] for each in unknown]
        )

    def _whole_batch(self, labeled_draws: list[int], draws: list[int], positions: list[int]) -> WholeBatch:
        unlabeled = []
        for draw in draws:
            path, image, no_data = self._pool_image(draw)
            tile = self._draw_tile(image, self._rng("pool", draw))
            unlabeled.append(
                self._whole_image(f"{path} {tile}", image[tile], None if no_data is None else no_data[tile])
            )
        box_streams = [f"box{view or ''}" for view in range(self.views.strong)]
        box_rngs = [[self._rng(stream, draw) for draw in draws] for stream in box_streams]
        return WholeBatch(
            labeled=[self._whole_labeled(draw) for draw in labeled_draws],
            unlabeled=unlabeled,
            box=cutmix_boxes(self.views.cutmix, box_rngs),
            position=torch.tensor(positions),
            global_size=self.unlabeled_batch_size,
            crop_size=self.crop_size,
            flip=self.flip,
            known_classes=self._known_classes(labeled_draws),
        )

    def _whole_labeled(self, draw: int) -> WholeImage:
        count = len(self.catalog.labeled)
        index = self._index("labeled", draw, count)
        sample = self.catalog.labeled[index]
        views_per_image = max(1, round(self.views.labeled_views / count))
        view = (draw // count + index) % views_per_image
        if view > 0:
            whole = self._whole_image(f"{sample.path} {view}", *self._fixed_view(sample, view))
        else:
            image, mask = self._read_labeled(sample)
            tile = self._draw_tile(image, self._rng("labeled", draw))
            whole = self._whole_image(f"{sample.path} {tile}", image[tile], mask[tile])
        return whole._replace(is_partial=sample.path in self.partly_labeled)

    def _whole_image(self, name: str, image: np.ndarray, mask: np.ndarray | None = None) -> WholeImage:
        return WholeImage(
            key=f"{self.catalog.root} {self.seed} {name}",
            image=stack_images([image]),
            mask=None if mask is None else torch.tensor(mask[None]),
        )

    def _fixed_view(self, sample: Sample, view: int) -> tuple[np.ndarray, np.ndarray]:
        """Make a view that depends on seed, file and number alone, so that its features can be cached."""
        if (cached := self._labeled_images.get((sample.path, view))) is not None:
            return cached
        image, mask = self._read_labeled(sample)
        tile = self._draw_tile(image, self._rng(f"tile of {sample.path}", view))
        rng = self._rng(sample.path, view)
        scale = np.exp(rng.uniform(*np.log(self.scale_range)))
        mirror = self.flip and view % 2 == 1
        image, mask = rescaled_view(image[tile], mask[tile], rng, scale=scale, mirror=mirror)
        image = self._strong_views.photometric(image, rng)
        self._labeled_images.put((sample.path, view), (image, mask), size=image.nbytes + mask.nbytes)
        return image, mask

    def _draw_tile(self, image: np.ndarray, rng: np.random.Generator) -> Tile:
        """Draw a tile of a fixed grid, so that its features can be cached. A small image is one tile."""
        assert self.views.whole is not None
        rows, columns = (rng.choice(even_spans(side, self.views.whole)).tolist() for side in image.shape[:2])
        return slice(*rows), slice(*columns)

    def _weak_view(
        self, image: np.ndarray, mask: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        return weak_view(
            image, mask, rng, crop_size=self.crop_size, scale_range=self.scale_range, flip=self.flip
        )

    def _rng(self, stream: str, draw: int) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.seed, stream, draw))

    def _index(self, stream: str, draw: int, length: int) -> int:
        """Return the image of a draw. Each pass over a set shows every image once."""
        epoch, position = divmod(draw, length)
        return int(_permutation(length, self.seed, stream, "order", epoch)[position])

    def _read_labeled(self, sample: Sample) -> tuple[np.ndarray, np.ndarray]:
        if (cached := self._labeled_images.get(sample.path)) is not None:
            return cached
        image, _ = self._decoded.read(self.catalog.root / sample.path)
        mask = resize_mask(sample.read_mask(), image.shape[:2])
        if self._labeled_images.has_room(image.nbytes + mask.nbytes):
            image = np.array(image)  # A mapped image would hold its file open.
            self._labeled_images.put(sample.path, (image, mask), size=image.nbytes + mask.nbytes)
        return image, mask

    def _pool_image(self, draw: int) -> tuple[str, np.ndarray, np.ndarray | None]:
        """Read the image of a draw, or else the next one that can be read."""
        first = self._index("pool", draw, len(self.pool))
        for offset in range(len(self.pool)):
            path = self.pool[(first + offset) % len(self.pool)]
            if (cached := self._pool_images.get(path)) is not None:
                return path, *cached
            if path in self._unreadable:
                continue
            try:
                image, no_data = self._decoded.read(self.catalog.root / path)
            except UserError as error:
                log.warning(f"Skipping the unlabelled image {path}: {error}")
                self._unreadable.add(path)
            else:
                self._pool_images.put(path, (image, no_data), size=image.nbytes)
                return path, image, no_data
        raise UserError(f"No unlabelled image could be used, such as {self.pool[0]}. Run `check` to see why.")

    @cached_property
    def _strong_views(self) -> StrongViews:
        return StrongViews(self.views, self.spec.bands)
