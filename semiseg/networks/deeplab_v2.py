"""DeepLabv2, the CNN of the mutual learning paper."""

from typing import cast

import torch
from timm.models import FeatureInfo
from torch import Tensor, nn

from semiseg.networks.base import Network
from semiseg.networks.encoding import Encoding


class _AtrousPyramid(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Conv2d(inputs, width, 3, padding=rate, dilation=rate, bias=False) for rate in (6, 12, 18, 24)
        )
        self.output = nn.Sequential(nn.BatchNorm2d(width), nn.ReLU(inplace=True))

    def forward(self, encoding: Encoding) -> Tensor:
        return self.output(torch.stack([branch(encoding.maps[-1]) for branch in self.branches]).sum(0))


class DeepLabV2(Network):
    """DeepLabv2 (Chen et al., 2017) at stride 8, without the CRF.

    The summed atrous branches give up to 256 features and not the logits, since self-rectification
    needs features in front of a linear classifier.
    """

    size_multiple = 8

    def make_layers(self, classes: int, bands: int) -> None:
        """Make a dilated ResNet and the atrous pyramid."""
        encoder = self.create_encoder(bands, features_only=True, output_stride=8, out_indices=(-1,))
        inputs = cast(FeatureInfo, encoder.feature_info).channels()[-1]
        self.width = min(256, inputs)
        self.backbone = encoder
        self.head = _AtrousPyramid(inputs, self.width)
        self.classifier = nn.Conv2d(self.width, classes, 1)
