"""The decoders of segmentation_models.pytorch, over timm's pyramid encoders."""

from typing import Any, Literal, cast

import timm
import torch
from torch import Tensor, nn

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

        name = f"tu-{self.encoder}"
        weights: Any = True if self.weights else None  # smp downloads for False too.
        options = self.timm_options() | {"in_channels": bands}
        try:
            if self.decoder == "deeplabv3plus" and not _can_dilate(self.encoder):
                self.backbone = smp.encoders.get_encoder(name, weights=weights, **options)
                self._make_deeplab_at_stride_32(classes)
                return
            model = smp.create_model(
                self.decoder, name, encoder_weights=weights, classes=classes, **options, **self.decoder_args
            )
        except Exception as error:  # smp, timm and the hub raise many kinds.
            raise self.encoder_error(error) from error
        self.backbone = model.encoder
        self.head = model.decoder
        self.classifier = model.segmentation_head[0]
        self.width = model.segmentation_head[0].in_channels

    def _make_deeplab_at_stride_32(self, classes: int) -> None:
        """Make smp's decoder, with its atrous rates halved so that they reach as far as at stride 16."""
        from segmentation_models_pytorch.decoders.deeplabv3.decoder import DeepLabV3PlusDecoder

        given = {name.removeprefix("decoder_"): value for name, value in self.decoder_args.items()}
        self.width = given.pop("channels", 256)
        self.head = DeepLabV3PlusDecoder(
            encoder_channels=cast(list[int], self.backbone.out_channels),
            encoder_depth=5,
            out_channels=self.width,
            output_stride=16,
            **{"atrous_rates": (6, 12, 18), "aspp_separable": True, "aspp_dropout": 0.5} | given,
        )
        self.head.up = nn.Upsample(scale_factor=8, mode="bilinear", align_corners=True)
        self.classifier = nn.Conv2d(self.width, classes, 1)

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


def _can_dilate(encoder: str) -> bool:
    """Tell whether timm can keep an encoder's last stage at stride 16. Transformers such as PVT cannot."""
    try:
        with torch.random.fork_rng(devices=[]):
            timm.create_model(encoder, features_only=True, output_stride=16)
    except TypeError, AssertionError:
        return False
    return True
