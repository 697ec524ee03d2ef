"""Noise that is added on the device."""

from typing import overload

import torch
from torch import Tensor

from semiseg.networks.encoding import EncodedImages, Images


@overload
def cutmix(items: Tensor, box: Tensor) -> Tensor: ...
@overload
def cutmix(items: EncodedImages, box: Tensor) -> EncodedImages: ...
def cutmix(items: Images, box: Tensor) -> Images:
    """Fill each item's box from the reversed batch (CutMix; Yun et al., 2019).

    Args:
        items: Images, labels or feature maps: [B, H, W] or [B, D, H, W].
        box: [B, 4]: top, left, bottom and right, as fractions of the sides.
    """
    if isinstance(items, EncodedImages):
        return items.apply(lambda maps: cutmix(maps, box))
    height, width = items.shape[-2:]
    rows = (torch.arange(height, device=box.device) + 0.5) / height
    columns = (torch.arange(width, device=box.device) + 0.5) / width
    top, left, bottom, right = box.T[:, :, None]
    in_rows = (rows >= top) & (rows < bottom)  # [B, H]
    in_columns = (columns >= left) & (columns < right)  # [B, W]
    inside = in_rows[:, :, None] & in_columns[:, None, :]
    if items.ndim == 4:
        inside = inside[:, None]
    return torch.where(inside, items.flip(0), items)


def complementary_masks(images: int, channels: int, generator: torch.Generator) -> Tensor:
    """Draw UniMatch V2's channel factors for two views, [2, images, channels]: 0 in one is 2 in the other.

    A random half of the images, rounded down, keeps all channels.
    """
    draws = torch.rand(images, channels + 1, generator=generator, device=generator.device)
    keeps_all = draws[:, :1].argsort(0) < images // 2
    first_view = torch.where(keeps_all, 1.0, 2.0 * (draws[:, 1:] < 0.5))
    return torch.stack([first_view, 2 - first_view])
