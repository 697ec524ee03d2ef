"""A cheap head for plain Vision Transformers."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.networks.base import conv_block
from semiseg.networks.encoding import Encoding
from semiseg.networks.vit import PlainViT


class _Head(nn.Module):
    def __init__(self, inputs: int, bands: int, width: int) -> None:
        super().__init__()
        self.context = nn.Sequential(conv_block(inputs, 4 * width, kernel=1), nn.Conv2d(4 * width, width, 1))
        self.detail = nn.Sequential(
            conv_block(bands, width // 2, stride=2), conv_block(width // 2, width, stride=2)
        )
        self.fuse = conv_block(width, width)

    def forward(self, encoding: Encoding) -> Tensor:
        detail = self.detail(encoding.image)
        context = self.context(torch.cat(encoding.maps, 1))
        context = F.interpolate(context, detail.shape[-2:], mode="bilinear")
        return context + self.fuse(context + detail)


class LightViT(PlainViT):
    """Mixes four blocks' tokens, and sharpens them to stride 4 with two convolutions on the image.

    It learns in a few hundred steps on a frozen encoder.

    Args:
        width: Feature channels.
    """

    head_class: type[nn.Module] = _Head

    def __init__(self, width: int = 32, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width

    def make_layers(self, classes: int, bands: int) -> None:
        """Make the encoder and the head."""
        token_width = self.make_backbone(bands)
        self.head = self.head_class(inputs=len(self.blocks) * token_width, bands=bands, width=self.width)
        self.classifier = nn.Conv2d(self.width, classes, 1)
