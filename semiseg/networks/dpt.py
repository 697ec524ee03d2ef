"""The dense prediction head of UniMatch V2."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.networks.encoding import Encoding
from semiseg.networks.vit import PlainViT


class _ResidualUnit(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(
            nn.ReLU(),
            nn.Conv2d(width, width, 3, padding=1),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
        )

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class _Head(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        widths = [inputs // 8, inputs // 4, inputs // 2, inputs]
        resamplers = [
            nn.ConvTranspose2d(widths[0], widths[0], 4, stride=4),
            nn.ConvTranspose2d(widths[1], widths[1], 2, stride=2),
            nn.Identity(),
            nn.Conv2d(inputs, inputs, 3, stride=2, padding=1),
        ]
        self.pyramid = nn.ModuleList()
        for level_width, resample in zip(widths, resamplers, strict=True):
            project_in = nn.Conv2d(inputs, level_width, 1)
            project_out = nn.Conv2d(level_width, width, 3, padding=1, bias=False)
            self.pyramid.append(nn.Sequential(project_in, resample, project_out))
        self.lateral = nn.ModuleList(_ResidualUnit(width) for _ in range(3))
        self.fuse = nn.ModuleList(
            nn.Sequential(_ResidualUnit(width), nn.Conv2d(width, width, 1)) for _ in range(4)
        )
        self.output = nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(inplace=True))

    def forward(self, encoding: Encoding) -> Tensor:
        levels = [layer(level) for layer, level in zip(self.pyramid, encoding.maps, strict=True)]
        path = self.fuse[3](levels[3])
        for depth in (2, 1, 0):
            skip = self.lateral[depth](levels[depth])
            path = self.fuse[depth](_upsample(path, skip.shape[-2:]) + skip)
        return self.output(_upsample(path, [2 * side for side in path.shape[-2:]]))


def _upsample(features: Tensor, size: Sequence[int]) -> Tensor:
    # CUDA's autocast would make these, the head's largest maps, float32.
    with torch.autocast(features.device.type, enabled=False):
        return F.interpolate(features, size, mode="bilinear", align_corners=True)


class DPT(PlainViT):
    """DPT (Ranftl et al., 2021) as sized by UniMatch V2, with 8 x 8 cells per patch.

    Two changes leave the function as published: each 1 x 1 convolution runs before its upsampling,
    on a quarter of the cells, and the deepest level's lateral unit, which has no input, is left out.
    """

    def make_layers(self, classes: int, bands: int) -> None:
        """Make the encoder, and a head whose width follows the encoder's."""
        inputs = self.make_backbone(bands)
        self.width = {384: 64, 768: 128, 1024: 256, 1536: 384}.get(inputs, max(16, inputs // 6))
        self.head = _Head(inputs, self.width)
        self.classifier = nn.Conv2d(self.width, classes, 1)
