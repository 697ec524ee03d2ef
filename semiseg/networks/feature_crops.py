"""Training crops that are cut from cached feature maps, and not from images."""

from collections.abc import Sequence

import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import WholeBatch
from semiseg.io.disk_cache import digest
from semiseg.losses.labeled import RAREST_SHARE
from semiseg.networks import Encoding, Network
from semiseg.pseudo_labels import resize_nearest

KEPT_BYTES = 2**30
"""This much of the encodings stays open, since loading one costs as much as training on its crop."""


class FeatureCrops:
    """Random crops on a frozen encoder's grid. A share `rare` of the labelled ones seek rare classes."""

    def __init__(self, network: Network, class_pixels: Sequence[int], rare: float) -> None:
        self.network, self.rare = network, rare
        shares = torch.tensor(class_pixels) / max(1, sum(class_pixels))
        self.rarity = torch.full((IGNORE + 1,), 1e-9)
        self.rarity[: len(shares)] = 1 / shares.clamp(min=RAREST_SHARE)
        self._kept: dict[str, Encoding] = {}
        self._room = KEPT_BYTES

    @torch.no_grad()
    def __call__(self, batch: WholeBatch) -> tuple[Encoding, Tensor]:
        """The crops, labelled ones first, and the masks of those."""
        unit = self.network.size_multiple
        encodings = [self._encoded(image) for image in (*(x.image for x in batch.labeled), *batch.pool)]
        grids = torch.tensor([encoding.image.shape[-2:] for encoding in encodings]) // unit
        extent = grids.amin(0).clamp(max=max(2, batch.crop_size // unit))
        crops, masks = [], []
        for index, (encoding, grid) in enumerate(zip(encodings, grids, strict=True)):
            labeled = index < len(batch.labeled)
            mask = resize_nearest(batch.labeled[index].mask, encoding.image.shape[-2:]) if labeled else None
            corner = self._corner(grid, extent, mask).clamp(0 * grid, grid - extent)
            flip = batch.flip and bool(torch.rand(()) < 0.5)
            window = _Window(corner.tolist(), extent.tolist(), grid.tolist(), flip)
            maps = [window.cut(level).float() for level in encoding.maps]
            crops.append(Encoding(maps, window.cut(encoding.image)))
            if mask is not None:
                masks.append(window.cut(mask))
        return Encoding.join(crops), torch.cat(masks)

    def _corner(self, grid: Tensor, extent: Tensor, mask: Tensor | None) -> Tensor:
        """Corners are drawn past the edges and then moved back, or borders would hardly ever be seen."""
        if mask is None or torch.rand(()) >= self.rare:
            return (torch.rand(2) * (grid - extent / 2 + 1) - extent / 4).long()
        unit = self.network.size_multiple
        cells = mask[0, unit // 2 :: unit, unit // 2 :: unit].cpu()
        wanted = int(torch.multinomial(self.rarity[cells.long()].flatten(), 1))
        return torch.tensor(divmod(wanted, cells.shape[1])) - (torch.rand(2) * extent).long()

    def _encoded(self, image: Tensor) -> Encoding:
        key = digest(image.permute(0, 2, 3, 1))
        if key in self._kept:
            return self._kept[key]
        encoding = self.network.encode_cached(image)
        size = sum(part.nbytes for part in (*encoding.maps, encoding.image))
        if size <= self._room:
            self._room -= size
            self._kept[key] = encoding
        return encoding


class _Window:
    """A part of a grid, to be cut from maps of any multiple of the grid's resolution."""

    def __init__(self, corner: list[int], extent: list[int], grid: list[int], flip: bool) -> None:
        self.spans, self.flip = list(zip((-2, -1), corner, extent, grid, strict=True)), flip

    def cut(self, maps: Tensor) -> Tensor:
        for axis, start, length, cells in self.spans:
            factor = maps.shape[axis] // cells
            maps = maps.narrow(axis, start * factor, length * factor)
        return maps.flip(-1) if self.flip else maps
