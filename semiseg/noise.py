"""Noise that is added on the device."""

import torch
from torch import Tensor

from semiseg.networks import Encoding


def cutmix(items: Tensor, box: Tensor) -> Tensor:
    """Fill each item's box from the reversed batch.

    Args:
        items: [B, ..., H, W].
        box: [B, 4]: top, left, bottom and right, as fractions of the sides.
    """
    rows, columns = ((torch.arange(side, device=box.device) + 0.5) / side for side in items.shape[-2:])
    top, left, bottom, right = box.T[:, :, None]
    inside = ((rows >= top) & (rows < bottom))[:, :, None] & ((columns >= left) & (columns < right))[:, None]
    return torch.where(inside[:, None] if items.ndim == 4 else inside, items.flip(0), items)


def complementary_masks(images: int, channels: int, generator: torch.Generator) -> Tensor:
    """UniMatch V2's channel factors for two views, [2, images, channels]: 0 in one view is 2 in the other.

    A random half of the images, rounded down, keeps all channels.
    """
    draws = torch.rand(images, channels + 1, generator=generator, device=generator.device)
    exempt = draws[:, :1].argsort(0) < images // 2
    first = torch.where(exempt, 1.0, 2.0 * (draws[:, 1:] < 0.5))
    return torch.stack([first, 2 - first])


def scale_channels(encoding: Encoding, factors: Tensor) -> Encoding:
    """Multiply every map by `factors` [B, D]; narrower maps take the leading channels' factors."""
    maps = [level * factors[:, : level.shape[1], None, None].to(level.dtype) for level in encoding.maps]
    return encoding._replace(maps=maps)
