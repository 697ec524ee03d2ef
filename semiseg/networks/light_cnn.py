"""A cheap head for convolutional encoders."""

from typing import Any, Literal, cast

import torch
import torch.nn.functional as F
from timm.layers import LayerNorm2d
from timm.models import FeatureInfo
from torch import Tensor, nn

from semiseg.errors import UserError
from semiseg.networks.base import Network, conv_block
from semiseg.networks.encoding import Encoding
from semiseg.networks.gated_head import CELLS_PER_TOKEN, GatedHead

STRIDES = [4, 8, 16, 32]


class _Head(GatedHead):
    def make_detail(self, inputs: int, width: int) -> nn.Module:
        return conv_block(inputs, width, kernel=1, norm=self.norm)

    def forward(self, encoding: Encoding) -> Tensor:
        fine, *coarse = encoding.maps
        features, _ = self.mix(torch.cat(coarse, 1), fine)
        return features


class LightCNN(Network):
    """The last three stages of a CNN, joined at stride 16, gate its first stage.

    All its maps lie on that one grid, so on cached features it takes the same crops as a Vision Transformer.

    Args:
        width: Feature channels.
        norm: The head's normalisation. `layer` depends on no other image, and `batch` is free in an export.
    """

    size_multiple = 16

    def __init__(self, width: int = 32, norm: Literal["batch", "layer"] = "batch", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width
        self.norm = norm

    def make_layers(self, classes: int, bands: int) -> None:
        """Make the encoder and the head."""
        self.backbone = self.create_encoder(bands, features_only=True)
        stages = cast(FeatureInfo, self.backbone.feature_info)
        if stages.reduction()[-4:] != STRIDES:
            raise UserError(
                f"LightCNN needs stages at strides {STRIDES}, but {self.encoder!r} has {stages.reduction()}. "
                "Use a ConvNeXt, ResNet or MobileNet."
            )
        fine, *coarse = stages.channels()[-4:]
        norm = LayerNorm2d if self.norm == "layer" else nn.BatchNorm2d
        self.head = _Head(inputs=sum(coarse), detail_inputs=fine, width=self.width, norm=norm)
        self.classifier = nn.Conv2d(self.width, classes, 1)

    def feature_maps(self, image: Tensor) -> Encoding:
        """Return the layer-normalised stages: the first at stride 4, and the others at stride 16."""
        rows, columns = (side // self.size_multiple for side in image.shape[-2:])
        # The deepest stage needs an even grid.
        padding = (0, self.size_multiple * (columns % 2), 0, self.size_multiple * (rows % 2))
        stages = self.backbone(F.pad(image, padding, mode="replicate"))[-4:]
        if getattr(self.backbone, "output_fmt", None) == "NHWC":  # As Swin's are.
            stages = [stage.permute(0, 3, 1, 2) for stage in stages]
        fine, second, third, deepest = (_normalise_channels(stage) for stage in stages)
        coarse = [F.avg_pool2d(second, 2), third, F.interpolate(deepest, scale_factor=2, mode="bilinear")]
        fine = fine[..., : CELLS_PER_TOKEN * rows, : CELLS_PER_TOKEN * columns]
        return Encoding([fine, *(level[..., :rows, :columns] for level in coarse)], image)


def _normalise_channels(maps: Tensor) -> Tensor:
    return F.layer_norm(maps.permute(0, 2, 3, 1), [maps.shape[1]]).permute(0, 3, 1, 2)
