"""The decoders of segmentation_models.pytorch, over timm's pyramid encoders."""

from typing import Any, Literal

from torch import Tensor

from semiseg.errors import UserError
from semiseg.networks.base import Network
from semiseg.networks.encoding import Encoding

Decoder = Literal[
    "unet", "unetplusplus", "manet", "linknet", "fpn", "deeplabv3", "deeplabv3plus", "upernet", "segformer"
]


class Smp(Network):
    """An smp decoder on a ResNet, ConvNeXt, MobileNet, PVT or any other encoder with a feature pyramid.

    Args:
        decoder: smp's name of the architecture.
        decoder_args: Its `decoder_...` arguments, such as `decoder_channels`.
    """

    def __init__(
        self, decoder: Decoder = "deeplabv3plus", decoder_args: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.decoder = decoder
        self.decoder_args = decoder_args or {}
        # Anything else would reach timm, which can be told to open files.
        for name in self.decoder_args:
            if not name.startswith("decoder_"):
                raise UserError(f"decoder_args holds {name!r}. Give only smp's decoder_... arguments.")

    def make_layers(self, classes: int, bands: int) -> None:
        """Take the encoder, decoder and classifier of smp's model."""
        import segmentation_models_pytorch as smp  # Slow to import, and only this network needs it.

        try:
            model = smp.create_model(
                arch=self.decoder,
                encoder_name=f"tu-{self.encoder}",
                encoder_weights=True if self.weights else None,  # smp downloads for False too.
                in_channels=bands,
                classes=classes,
                **self.timm_options(),
                **self.decoder_args,
            )
        except Exception as error:  # smp, timm and the hub raise many kinds.
            raise self.encoder_error(error) from error
        self.backbone = model.encoder
        self.head = model.decoder
        self.classifier = model.segmentation_head[0]
        self.width = model.segmentation_head[0].in_channels

    def feature_maps(self, image: Tensor) -> Encoding:
        """Run the encoder, whose first output is the image itself."""
        return Encoding(self.backbone(image)[1:], image)

    def pixel_features(self, encoding: Encoding) -> Tensor:
        """Run the decoder."""
        levels = [encoding.image, *encoding.maps]
        if self.training and len(encoding.image) == 1:
            # BatchNorm after global pooling refuses a single value.
            return self.head([level.expand(2, -1, -1, -1) for level in levels])[:1]
        return self.head(levels)
