"""SETR, the Transformer of the mutual learning paper."""

from torch import Tensor, nn

from semiseg.networks.base import conv_block
from semiseg.networks.encoding import Encoding
from semiseg.networks.vit import PlainViT


class SETR(PlainViT):
    """SETR with progressive upsampling (Zheng et al., 2021), on the last block's tokens.

    The classifier runs before the last twofold upsampling, which the loss does. There are no
    auxiliary heads.
    """

    def make_layers(self, classes: int, bands: int) -> None:
        """Make the encoder, and three stages of upsampling."""
        inputs = self.make_backbone(bands)
        self.width = min(256, inputs)
        self.head = nn.Sequential(conv_block(inputs, self.width))
        for _ in range(3):
            self.head.append(nn.Upsample(scale_factor=2, mode="bilinear"))
            self.head.append(conv_block(self.width, self.width))
        self.classifier = nn.Conv2d(self.width, classes, 1)

    def pixel_features(self, encoding: Encoding) -> Tensor:
        """Upsample the last block's tokens."""
        return self.head(encoding.maps[-1])
