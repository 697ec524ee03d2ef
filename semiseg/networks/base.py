"""The base class of all networks."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self, cast

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.errors import UserError
from semiseg.io.files import JsonObject
from semiseg.io.parsing import class_path, init_args
from semiseg.networks.encoding import EncodedImages, Encoding, Images, Output, to_compute_dtype
from semiseg.networks.feature_cache import FeatureCache

Norm = Callable[[int], nn.Module]
"""Makes a normalisation layer for so many channels."""


class Network(nn.Module):
    """An encoder from timm, a head that gives pixel features, and a classifier.

    The constructor only records settings, each under its argument's name. `build` makes the layers
    once the data has said how many classes and bands there are. A subclass writes `make_layers`.

    Args:
        encoder: A timm model name.
        weights: True downloads the encoder's pretrained weights, a path loads them from a file,
            and False starts at random.
        frozen: Do not train the encoder.
        encoder_lr: The encoder's learning rate. By default, the method's.
        dropout: Share of the classifier's input channels dropped in training.
        drop_path: Stochastic depth of the encoder's last block, in training.
        cache_gb: Keep a frozen encoder's features of unaugmented images on disk, up to this size.
    """

    size_multiple = 32
    """The sides of the encoder's input are multiples of this."""
    smallest_side = 64
    backbone: nn.Module
    head: nn.Module
    classifier: nn.Module
    width: int
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        encoder: str,
        weights: bool | str = True,
        frozen: bool = False,
        encoder_lr: float | None = None,
        dropout: float = 0.0,
        drop_path: float = 0.0,
        cache_gb: float = 0.0,
    ) -> None:
        super().__init__()
        if ":" in encoder or not timm.is_model(encoder):
            similar = ", ".join(timm.list_models(f"*{encoder[:6]}*")[:8]) or "resnet50"
            raise UserError(f"encoder={encoder!r} is not a timm model. Use a name such as {similar}.")
        if cache_gb and not frozen:
            raise UserError(f"cache_gb={cache_gb} needs an encoder that does not change. Set frozen=true.")
        self.encoder = encoder
        self.weights = weights
        self.frozen = frozen
        self.encoder_lr = encoder_lr
        self.dropout = dropout
        self.drop_path = drop_path
        self.cache_gb = cache_gb

    def make_layers(self, classes: int, bands: int) -> None:
        """Set `backbone`, `head`, `classifier` and `width`, the number of feature channels."""
        raise NotImplementedError

    def feature_maps(self, image: Tensor) -> Encoding:
        """Run the encoder on normalised images."""
        return Encoding(list(self.backbone(image)), image)

    def pixel_features(self, encoding: Encoding) -> Tensor:
        """Run the head, which gives features [B, width, h, w]."""
        return self.head(encoding)

    def build(self, classes: int, bands: int = 3) -> Self:
        """Make the layers, and load the encoder's weights."""
        if isinstance(self.weights, str) and not Path(self.weights).is_file():
            raise UserError(f"weights={self.weights!r} is not a file. Give a weights file, true or false.")
        self.make_layers(classes, bands)
        self.backbone.requires_grad_(not self.frozen)
        pretraining = timm.get_pretrained_cfg(self.encoder)
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(pretraining, name), dtype=torch.float32)
            if len(values) != bands:
                values = values.mean().repeat(bands)
            self.register_buffer(name, values.view(1, bands, 1, 1))
        return self.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]

    def timm_options(self) -> JsonObject:
        """Return the arguments for timm that this network's settings call for."""
        options: JsonObject = {"drop_path_rate": self.drop_path} if self.drop_path else {}
        if self.encoder.startswith("swin"):
            options["strict_img_size"] = False
        if isinstance(self.weights, str):
            options["pretrained_cfg_overlay"] = {"file": self.weights, "custom_load": False}
        return options

    def create_encoder(self, bands: int, **options: object) -> nn.Module:
        """Make the encoder with `timm.create_model`, which gets the `options` too."""
        arguments: JsonObject = self.timm_options() | options
        try:
            return timm.create_model(self.encoder, pretrained=bool(self.weights), in_chans=bands, **arguments)
        except Exception as error:  # timm and the hub raise many kinds.
            raise self.encoder_error(error) from error

    def encoder_error(self, error: Exception) -> UserError:
        """Explain why the encoder could not be made."""
        source = "downloaded weights" if self.weights is True else self.weights or "random weights"
        return UserError(
            f"Could not make {type(self).__name__} on {self.encoder!r} with {source}: "
            f"{type(error).__name__}: {str(error)[:300]}\nCheck that this network takes such an encoder. "
            "Without access to huggingface.co, set `weights` to a local copy of the encoder's weights."
        )

    def as_settings(self) -> JsonObject:
        """Describe the network as a config would."""
        return {"class_path": class_path(type(self)), "init_args": init_args(self)}

    def train(self, mode: bool = True) -> Self:
        """Set the mode. A frozen encoder stays in evaluation mode."""
        super().train(mode)
        if self.frozen and hasattr(self, "backbone"):
            self.backbone.eval()
        return self

    def forward(self, images: Images) -> Output:
        """Encode and decode."""
        return self.decode(self.encode(images))

    def encode(self, images: Images) -> Encoding:
        """Encode images [B, bands, H, W] of any size, with values from 0 to 255."""
        if isinstance(images, EncodedImages):
            return images.encoding_by(self.backbone, with_dropout=self.training)
        return self.feature_maps(self.normalise(images))

    def decode(self, encoding: Encoding) -> Output:
        """Return the pixel features and their logits."""
        features = self.pixel_features(encoding)
        return Output(features, self.classify(features))

    def classify(self, features: Tensor) -> Tensor:
        """Return the logits of pixel features, with `dropout` in training."""
        if self.training and self.dropout:
            features = F.dropout2d(features, self.dropout)
        return self.classifier(features)

    def input_size(self, size: Sequence[int]) -> list[int]:
        """Return the height and width nearest to `size` that the encoder takes."""
        step = self.size_multiple
        sides = [torch.sym_max(self.smallest_side, (side + step // 2) // step * step) for side in size]
        return cast(list[int], sides)  # Symbolic only during an export.

    def normalise(self, images: Tensor, size: list[int] | None = None) -> Tensor:
        """Standardise images as in pretraining, and resize them to `size`, by default their `input_size`."""
        size = size or self.input_size(images.shape[-2:])
        images = (images.contiguous(memory_format=torch.channels_last) - self.mean) / self.std
        if torch.compiler.is_exporting() or size != list(images.shape[-2:]):
            images = F.interpolate(images, size, mode="bilinear")
        return images

    def encode_cached(self, images: Tensor, size: list[int] | None = None) -> Encoding:
        """Do as `encode`, for images that will be seen again. With a cache, the maps are float16."""
        normalised = self.normalise(images, size)
        if not self.cache_gb:
            return self.feature_maps(normalised)
        return self._feature_cache.encode(images, normalised, encoder=self.feature_maps)

    def decode_cached(self, encoding: Encoding) -> Output:
        """Do as `decode`, for what `encode_cached` gave."""
        return self.decode(encoding._replace(maps=[to_compute_dtype(level) for level in encoding.maps]))

    @cached_property
    def _feature_cache(self) -> FeatureCache:
        extraction = f"{self.feature_maps.__qualname__} of {self.encoder}"
        return FeatureCache(self.backbone, extraction, gigabytes=self.cache_gb)

    def compile_training(self, mode: str | None) -> None:
        """Compile the two halves apart, since methods add noise between them."""
        # Students and teachers share these functions, and past its limit torch goes back to eager.
        torch._dynamo.config.recompile_limit = 64
        for name in ("feature_maps", "decode"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False, mode=mode))


def conv_block(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, norm: Norm = nn.BatchNorm2d
) -> nn.Sequential:
    """Make a convolution, a norm and ReLU. An even kernel keeps strided cells centred on their pixels."""
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride=stride, padding=(kernel - 1) // 2, bias=False),
        norm(outputs),
        nn.ReLU(inplace=True),
    )
