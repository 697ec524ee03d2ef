"""A head for plain Vision Transformers that follows the image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.networks.base import conv_block
from semiseg.networks.encoding import Encoding, Output
from semiseg.networks.gated_head import CELLS_PER_TOKEN, GatedHead
from semiseg.networks.light_vit import LightViT

GUIDE_CHANNELS = 8
DILATIONS = (2, 1)


class _Head(GatedHead):
    """Gives the pixel features and the guide."""

    def __init__(self, inputs: int, bands: int, width: int) -> None:
        super().__init__(inputs, detail_inputs=bands, width=width)
        self.guide = nn.Conv2d(width, GUIDE_CHANNELS, 1, bias=False)

    def make_detail(self, inputs: int, width: int) -> nn.Module:
        return nn.Sequential(
            conv_block(inputs, width // 2, kernel=4, stride=2),
            conv_block(width // 2, width, kernel=4, stride=2),
        )

    def forward(self, encoding: Encoding) -> tuple[Tensor, Tensor]:
        tokens = torch.cat(encoding.maps, 1)
        size = [4 * CELLS_PER_TOKEN * side for side in tokens.shape[-2:]]  # The branch has a stride of 4.
        features, detail = self.mix(tokens, F.interpolate(encoding.image, size, mode="bilinear"))
        return features, self.guide(detail)


def smooth_within_edges(values: Tensor, guide: Tensor, dilation: int) -> Tensor:
    """Average each cell with its eight neighbours, weighted by exp(-squared distance in `guide`)."""
    height, width = values.shape[-2:]

    def neighbours(maps: Tensor) -> list[Tensor]:
        padded = F.pad(maps, [dilation] * 4, mode="replicate")
        starts = (0, dilation, 2 * dilation)
        return [padded[..., top : top + height, left : left + width] for top in starts for left in starts]

    distances = torch.stack([(guide - other).square().sum(1, keepdim=True) for other in neighbours(guide)])
    weights = (-distances).softmax(0)  # [9, B, 1, h, w]
    terms = [weight * other for weight, other in zip(weights, neighbours(values), strict=True)]
    return sum(terms[1:], start=terms[0])


class GuidedViT(LightViT):
    """Four blocks' tokens say what is there, and gate a convolutional branch that says where.

    The logits, 4 x 4 to a token, are then smoothed among neighbours that this branch finds alike.
    """

    head_class = _Head

    def pixel_features(self, encoding: Encoding) -> Tensor:
        """Run the head, and leave out its guide."""
        features, _ = self.head(encoding)
        return features

    def decode(self, encoding: Encoding) -> Output:
        """Return the pixel features and their smoothed logits."""
        features, guide = self.head(encoding)
        logits, guide = self.classify(features).contiguous(), guide.contiguous()
        for dilation in DILATIONS:
            logits = smooth_within_edges(logits, guide, dilation)
        return Output(features, logits)
