"""Training on cached features: the layer that turns whole images into the crops that any method takes.

A frozen encoder sees each image, or each fixed view of it, only once. The weak view is then a crop
and a flip of its feature maps, and a strong view adds channel dropout.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import Batch, Labeled, LabeledBatch, Unlabeled, Views, WholeBatch, WholeImage
from semiseg.errors import UserError, require_within
from semiseg.inference.tiling import Inference
from semiseg.io.cache import MemoryCache
from semiseg.losses.labeled import RAREST_SHARE, class_shares
from semiseg.networks import Network
from semiseg.networks.encoding import EncodedImages
from semiseg.pseudo_labels import resize_nearest
from semiseg.training.label_spreading import LabelSpreading

OPEN_GB = 8
"""This much of the features stays open, since loading an image's costs more than training on its crop.

On a CPU most of it is mapped files, which the system drops when it needs the memory.
"""


@dataclass(frozen=True)
class CachedFeatures:
    """Settings of training on frozen encoders' cached features.

    Args:
        channel_dropout: The share of the encoder's channels that a student loses on a strong view.
        labeled_dropout: That share on labelled crops. By default `channel_dropout`.
        steps_per_image: The pool is cut to one seeded image for this many steps, since each costs
            an encoder pass.
        labeled_views: Add rescaled and recoloured views of the labelled images, to about this many in all.
        rare_crops: The share of the labelled crops that are placed on a class drawn for its rarity.
        spread_labels: Fill the unlabelled pixels of images with points or scribbles by a linear probe.
    """

    channel_dropout: float = 0.3
    labeled_dropout: float | None = None
    steps_per_image: int = 10
    labeled_views: int = 0
    rare_crops: float = 0.0
    spread_labels: bool = True

    def __post_init__(self) -> None:
        require_within(0, 0.95, channel_dropout=self.channel_dropout, labeled_dropout=self.labeled_dropout)
        require_within(1, None, steps_per_image=self.steps_per_image)
        require_within(0, None, labeled_views=self.labeled_views)
        require_within(0, 1, rare_crops=self.rare_crops)

    def check(self, networks: Mapping[str, Network], inference: Inference, compiled: bool) -> None:
        """Refuse the settings that cached features cannot honour."""
        needs = []
        for name, network in networks.items():
            setting = "network" if len(networks) == 1 else name
            if not network.cache_gb:
                needs.append(f"{setting}.frozen=true and {setting}.cache_gb above 0")
            if network.drop_path:
                needs.append(f"{setting}.drop_path=0")
            if network.encoder_lr is not None:
                needs.append(f"{setting}.encoder_lr=null")
        if inference.window:
            needs.append("inference.window=null")
        if compiled:
            needs.append("compile=false")
        if needs:
            raise UserError(
                f"Cached features need {'; '.join(needs)}. Set that, or train on images with a config such "
                "as cpu/fixmatch."
            )

    def views(self, views: Views, inference: Inference, total_steps: int) -> Views:
        """Return what to ask the loader for, in place of a method's own `views`."""
        return replace(
            views,
            photometric="jitter",
            whole=inference.tile_side,
            pool_size=max(1, total_steps // self.steps_per_image),
            labeled_views=self.labeled_views,
        )


class FeatureCrops:
    """Crops whole images on a grid whose cells are a whole number of tokens for every network.

    The last network sees the images at their own scale. The others see them at the nearest that fits.
    """

    def __init__(
        self, settings: CachedFeatures, networks: Sequence[Network], class_pixels: Sequence[int]
    ) -> None:
        self.settings, self.networks = settings, networks
        coarsest = max(network.size_multiple for network in networks)
        self.cell = _nearest_multiple(coarsest, of=networks[-1].size_multiple)
        self.cell_sizes = [_nearest_multiple(self.cell, of=network.size_multiple) for network in networks]
        self.rarity = _rarity(class_pixels)
        self._spreading: LabelSpreading | None = None
        self._encoded: MemoryCache[EncodedImages] = MemoryCache(gigabytes=OPEN_GB)

    def spread_labels(self, labeled: Iterable[WholeImage], classes: int) -> None:
        """Learn from all the labelled images how to fill those that are partly labelled."""
        self._spreading = LabelSpreading(self.networks[-1], labeled, classes)
        self.rarity = _rarity(self._spreading.class_pixels)

    @torch.no_grad()
    def __call__(self, batch: WholeBatch) -> Batch | LabeledBatch:
        """Draw a crop of each image."""
        wholes = [*batch.labeled, *batch.unlabeled]
        encoded = [self._encode(whole) for whole in wholes]
        grids = torch.tensor([each.pixels.shape[-2:] for each in encoded]) // self.cell
        extent = grids.amin(0).clamp(max=max(2, batch.crop_size // self.cell))
        crops: list[EncodedImages] = []
        masks, count = [], len(batch.labeled)
        for whole, image, grid in zip(wholes, encoded, grids, strict=True):
            mask = self._spreading.fill(whole) if self._spreading and whole.is_partial else whole.mask
            mask = None if mask is None else resize_nearest(mask, image.pixels.shape[-2:])
            corner = self._draw_corner(grid, extent, mask if len(crops) < count else None)
            flip = batch.flip and bool(torch.rand(()) < 0.5)
            window = _Window(corner.tolist(), extent.tolist(), grid.tolist(), flip)
            crops.append(image.apply(window.cut))
            masks.append(torch.zeros_like(crops[-1].pixels[:, 0]) if mask is None else window.cut(mask))

        dropout = self.settings.channel_dropout
        labeled_dropout = dropout if self.settings.labeled_dropout is None else self.settings.labeled_dropout
        images = EncodedImages.concatenate(crops[:count]).with_dropout(labeled_dropout)
        labeled = Labeled(images, torch.cat(masks[:count]), batch.known_classes)
        if not batch.unlabeled:
            return LabeledBatch(labeled)
        weak = EncodedImages.concatenate(crops[count:])
        # On the grid, a box is the same at every resolution.
        rows, columns = extent.tolist()
        cells = batch.box.new_tensor([rows, columns, rows, columns])
        unlabeled = Unlabeled(
            weak=weak,
            valid=torch.cat(masks[count:]) != IGNORE,
            strong=[weak.with_dropout(dropout) for _ in batch.box],
            box=(batch.box * cells).round() / cells,
            position=batch.position,
            global_size=batch.global_size,
        )
        return Batch(labeled, unlabeled)

    def _draw_corner(self, grid: Tensor, extent: Tensor, mask: Tensor | None) -> Tensor:
        """Corners are drawn past the edges and then moved back, or borders would hardly ever be seen."""
        if mask is not None and torch.rand(()) < self.settings.rare_crops:
            centre = self.cell // 2
            classes = mask[0, centre :: self.cell, centre :: self.cell].cpu().long()
            position = int(torch.multinomial(self.rarity[classes].flatten(), 1))
            rare_cell = torch.tensor(divmod(position, classes.shape[1]))
            corner = rare_cell - (torch.rand(2) * extent).long()
        else:
            corner = (torch.rand(2) * (grid - extent / 2 + 1) - extent / 4).long()
        return corner.clamp(min=0).minimum(grid - extent)

    def _encode(self, whole: WholeImage) -> EncodedImages:
        if (encoded := self._encoded.get(whole.key)) is not None:
            return encoded
        sides = self.networks[-1].input_size(whole.image.shape[-2:])
        grid = [max(2, round(side / self.cell)) for side in sides]
        encodings = {}
        for network, cell_size in zip(self.networks, self.cell_sizes, strict=True):
            encoding = network.encode_cached(whole.image, size=[cells * cell_size for cells in grid])
            encodings[network.backbone] = encoding._replace(image=encoding.image.half())
        pixels = F.interpolate(whole.image, [cells * self.cell for cells in grid], mode="nearest-exact")
        encoded = EncodedImages(pixels, encodings, dropout=torch.zeros(1))
        size = sum(maps.nbytes for each in encodings.values() for maps in (*each.maps, each.image))
        self._encoded.put(whole.key, encoded, size=size + pixels.nbytes)
        return encoded


def _rarity(class_pixels: Sequence[int]) -> Tensor:
    rarity = torch.full((IGNORE + 1,), 1e-9)
    rarity[: len(class_pixels)] = 1 / class_shares(class_pixels).clamp(min=RAREST_SHARE)
    return rarity


def _nearest_multiple(length: int, of: int) -> int:
    return max(1, round(length / of)) * of


@dataclass
class _Window:
    """A part of a grid, to be cut from maps of any multiple of the grid's resolution."""

    corner: list[int]
    extent: list[int]
    grid: list[int]
    flip: bool

    def cut(self, maps: Tensor) -> Tensor:
        for axis, start, length, cells in zip((-2, -1), self.corner, self.extent, self.grid, strict=True):
            factor = maps.shape[axis] // cells
            maps = maps.narrow(axis, start * factor, length * factor)
        return maps.flip(-1) if self.flip else maps
