"""A head for plain Vision Transformers that follows the image's edges."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.networks.base import Encoding, Output, conv_block
from semiseg.networks.light_vit import LightViT

CELLS_PER_TOKEN = 4
GUIDE_CHANNELS = 8
DILATIONS = (2, 1)


def _halving_block(inputs: int, outputs: int) -> nn.Sequential:
    # An even kernel keeps each cell centred on the pixels that it stands for.
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 4, 2, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True)
    )


class _Head(nn.Module):
    """Gives the pixel features and the guide."""

    def __init__(self, inputs: int, bands: int, width: int) -> None:
        super().__init__()
        hidden = 4 * width
        self.tokens = conv_block(inputs, hidden, 1)
        self.neighbours = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden, padding_mode="replicate")
        self.context_and_gate = nn.Conv2d(hidden, 2 * width, 1)
        self.detail = nn.Sequential(_halving_block(bands, width // 2), _halving_block(width // 2, width))
        self.fuse = conv_block(width, width)
        self.guide = nn.Conv2d(width, GUIDE_CHANNELS, 1, bias=False)

    def forward(self, encoding: Encoding) -> tuple[Tensor, Tensor]:
        tokens = self.tokens(torch.cat(encoding.maps, 1))
        cells = [CELLS_PER_TOKEN * side for side in tokens.shape[-2:]]
        context, gate = (
            F.interpolate(part, cells, mode="bilinear")
            for part in self.context_and_gate(tokens + self.neighbours(tokens)).chunk(2, 1)
        )
        image = F.interpolate(encoding.image, [4 * side for side in cells], mode="bilinear")
        detail = self.detail(image) * (1 + gate)
        return context + self.fuse(context + detail), self.guide(detail)


def smooth_within_edges(values: Tensor, guide: Tensor, dilation: int) -> Tensor:
    """Average each cell with its eight neighbours, weighted by exp(-squared distance in `guide`)."""
    height, width = values.shape[-2:]

    def neighbours(maps: Tensor) -> list[Tensor]:
        padded, starts = F.pad(maps, [dilation] * 4, mode="replicate"), (0, dilation, 2 * dilation)
        return [padded[..., top : top + height, left : left + width] for top in starts for left in starts]

    weights = torch.stack([-(guide - other).square().sum(1, keepdim=True) for other in neighbours(guide)])
    terms = [weight * other for weight, other in zip(weights.softmax(0), neighbours(values), strict=True)]
    return sum(terms[1:], terms[0])


class GuidedViT(LightViT):
    """Four blocks' tokens say what is there, and gate a convolutional branch that says where.

    The logits, 4 x 4 to a token, are then smoothed among neighbours that this branch finds alike.
    """

    head_class = _Head

    def pixel_features(self, encoding: Encoding) -> Tensor:
        return self.head(encoding)[0]

    def decode(self, encoding: Encoding) -> Output:
        features, guide = self.head(encoding)
        logits, guide = self.classify(features).contiguous(), guide.contiguous()
        for dilation in DILATIONS:
            logits = smooth_within_edges(logits, guide, dilation)
        return Output(features, logits)
