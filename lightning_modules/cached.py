"""Self-training of a head on a frozen encoder's cached features."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from semiseg.batch import Views, WholeBatch
from semiseg.errors import UserError, require_within
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.networks import Encoding
from semiseg.noise import cutmix, scale_channels
from semiseg.pseudo_labels import resize_nearest


class Cached(FixMatch):
    """FixMatch in feature space: the encoder sees each image once, whole and unaugmented.

    The noise is a crop and a flip of the feature maps, and for the student channel dropout and CutMix.

    Args:
        channel_dropout: Share of the encoder's channels dropped for the student.
        steps_per_image: The pool is cut to one seeded image for this many steps, since each costs
            an encoder pass.
    """

    def __init__(self, channel_dropout: float = 0.3, steps_per_image: int = 10, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        require_within(0, 0.95, channel_dropout=channel_dropout)
        require_within(1, None, steps_per_image=steps_per_image)
        self.channel_dropout, self.steps_per_image = channel_dropout, steps_per_image
        self.views = Views(whole=self.inference.tile_side)
        conflicts = {
            "network.cache_gb above 0, and a frozen encoder": not self.student.cache_gb,
            "network.drop_path=0": self.student.drop_path,
            "network.encoder_lr=null": self.student.encoder_lr is not None,
            "inference.window=null": self.inference.window,
            "compile=false": self.compile_mode,
        }
        if needs := [need for need, violated in conflicts.items() if violated]:
            raise UserError(
                f"The cached recipe needs {'; '.join(needs)}. Set that, or use --config cpu/fixmatch."
            )

    def needed_views(self, max_steps: int) -> Views:
        return replace(super().needed_views(max_steps), pool_size=max(1, max_steps // self.steps_per_image))

    def losses(self, batch: WholeBatch) -> dict[str, Tensor]:  # type: ignore[override]
        count = len(batch.labeled)
        crops, masks = self._crops(batch)
        losses = {}
        if batch.pool:
            weak = Encoding([level[count:] for level in crops.maps], crops.image[count:])
            valid = torch.ones_like(weak.image[:, 0], dtype=torch.bool)
            pixels = (weak.image * self.student.std + self.student.mean).byte()
            with torch.no_grad():
                targets = self.pseudo_labels(self.teacher.decode(weak).logits, pixels, valid, self.threshold)
            for level in (*weak.maps, weak.image):
                level.copy_(cutmix(level, batch.box))
        draws = torch.rand(len(crops.image), max(level.shape[1] for level in crops.maps), device=self.device)
        factors = (draws >= self.channel_dropout) / (1 - self.channel_dropout)
        logits = self.student.decode(scale_channels(crops, factors)).logits
        losses["labeled"] = self.criterion(logits[:count], masks)
        if batch.pool:
            losses["unlabeled"] = self.consistency(
                logits[count:], targets.mixed(batch.box), threshold=self.threshold
            )
        return losses

    @torch.no_grad()
    def _crops(self, batch: WholeBatch) -> tuple[Encoding, Tensor]:
        """Random crops on the encoder's grid, labelled ones first, and their masks."""
        unit = self.student.size_multiple
        encodings = [
            self.student.encode_cached(image) for image in (*(x.image for x in batch.labeled), *batch.pool)
        ]
        grids = torch.tensor([encoding.image.shape[-2:] for encoding in encodings]) // unit
        extent = grids.amin(0).clamp(max=max(2, batch.crop_size // unit))
        crops, masks = [], []
        for index, (encoding, grid) in enumerate(zip(encodings, grids, strict=True)):
            # Corners are drawn past the edges and moved back, or borders would hardly ever be seen.
            corner = (
                (torch.rand(2) * (grid - extent / 2 + 1) - extent / 4).long().clamp(0 * grid, grid - extent)
            )
            window = _Window(corner.tolist(), extent.tolist(), grid.tolist(), bool(torch.rand(()) < 0.5))
            crops.append(
                Encoding([window.cut(level).float() for level in encoding.maps], window.cut(encoding.image))
            )
            if index < len(batch.labeled):
                masks.append(window.cut(resize_nearest(batch.labeled[index].mask, encoding.image.shape[-2:])))
        return Encoding.join(crops), torch.cat(masks)


class _Window:
    """A part of a grid, to be cut from maps of any multiple of the grid's resolution."""

    def __init__(self, corner: list[int], extent: list[int], grid: list[int], flip: bool) -> None:
        self.spans, self.flip = list(zip((-2, -1), corner, extent, grid, strict=True)), flip

    def cut(self, maps: Tensor) -> Tensor:
        for axis, start, length, cells in self.spans:
            factor = maps.shape[axis] // cells
            maps = maps.narrow(axis, start * factor, length * factor)
        return maps.flip(-1) if self.flip else maps
