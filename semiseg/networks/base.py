"""The contract between methods and networks."""

import inspect
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.errors import UserError
from semiseg.io.disk_cache import DiskCache, digest, weights_digest

logging.getLogger("timm").setLevel(logging.ERROR)


class Encoding(NamedTuple):
    maps: list[Tensor]  # each [B, D, h, w], from shallow to deep
    image: Tensor  # the normalised input, for decoders that look at it again
    token: Tensor | None = None  # [B, D], the class token if there is one

    def first(self, count: int) -> "Encoding":
        return Encoding([level[:count] for level in self.maps], self.image[:count])

    @staticmethod
    def join(parts: Sequence["Encoding"]) -> "Encoding":
        if len(parts) == 1:
            return parts[0]
        tokens = [part.token for part in parts if part.token is not None]
        return Encoding(
            [torch.cat(level) for level in zip(*(part.maps for part in parts), strict=True)],
            torch.cat([part.image for part in parts]),
            torch.cat(tokens) if tokens else None,
        )


class Output(NamedTuple):
    features: Tensor  # [B, D, h, w], the classifier's input
    logits: Tensor  # [B, C, h, w]; the cells cover the image exactly, whatever its size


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
        self.encoder, self.weights, self.frozen, self.encoder_lr = encoder, weights, frozen, encoder_lr
        self.dropout, self.drop_path, self.cache_gb = dropout, drop_path, cache_gb

    def make_layers(self, classes: int, bands: int) -> None:
        """Set `backbone`, `head`, `classifier` and `width`, the number of feature channels."""
        raise NotImplementedError

    def feature_maps(self, image: Tensor) -> Encoding:
        return Encoding(list(self.backbone(image)), image)

    def pixel_features(self, encoding: Encoding) -> Tensor:
        return self.head(encoding)

    def build(self, classes: int, bands: int = 3) -> Self:
        if isinstance(self.weights, str) and not Path(self.weights).is_file():
            raise UserError(f"weights={self.weights!r} is not a file. Give a weights file, true or false.")
        self.make_layers(classes, bands)
        self.backbone.requires_grad_(not self.frozen)
        pretraining = timm.get_pretrained_cfg(self.encoder)
        for name in ("mean", "std"):
            values = 255 * torch.tensor(getattr(pretraining, name), dtype=torch.float32)
            values = values if len(values) == bands else values.mean().repeat(bands)
            self.register_buffer(name, values.view(1, bands, 1, 1))
        return self.to(memory_format=torch.channels_last).train()  # type: ignore[call-overload]

    def timm_options(self) -> dict[str, Any]:
        options: dict[str, Any] = {"drop_path_rate": self.drop_path} if self.drop_path else {}
        if isinstance(self.weights, str):
            options["pretrained_cfg_overlay"] = {"file": self.weights, "custom_load": False}
        return options

    def create_encoder(self, bands: int, **options: Any) -> Any:
        try:
            return timm.create_model(
                self.encoder, pretrained=bool(self.weights), in_chans=bands, **self.timm_options(), **options
            )
        except Exception as error:  # timm and the hub raise many kinds
            raise self.encoder_error(error) from error

    def encoder_error(self, error: Exception) -> UserError:
        source = {True: "downloaded weights", False: "random weights"}.get(self.weights, self.weights)  # type: ignore[arg-type]
        return UserError(
            f"Could not make {type(self).__name__} on {self.encoder!r} with {source}: "
            f"{type(error).__name__}: {str(error)[:300]}\nCheck that this network takes such an encoder. "
            "Without access to huggingface.co, set `weights` to a local copy of the encoder's weights."
        )

    def settings(self) -> dict[str, Any]:
        """The constructor's arguments."""
        classes = [cls for cls in type(self).__mro__ if issubclass(cls, Network)]
        names = {name for cls in classes for name in inspect.signature(cls.__init__).parameters}
        return {name: value for name, value in vars(self).items() if name in names}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen and "backbone" in self._modules:
            self.backbone.eval()
        return self

    def forward(self, images: Tensor) -> Output:
        return self.decode(self.encode(images))

    def encode(self, images: Tensor) -> Encoding:
        """Encode images [B, bands, H, W] of any size, with values from 0 to 255."""
        return self.feature_maps(self.normalise(images))

    def decode(self, encoding: Encoding) -> Output:
        features = self.pixel_features(encoding)
        return Output(features, self.classify(features))

    def classify(self, features: Tensor) -> Tensor:
        noisy = F.dropout2d(features, self.dropout) if self.training and self.dropout else features
        return self.classifier(noisy)

    def normalise(self, images: Tensor) -> Tensor:
        step = self.size_multiple
        size: list[Any] = [
            torch.sym_max(self.smallest_side, (side + step // 2) // step * step) for side in images.shape[-2:]
        ]
        images = (images.contiguous(memory_format=torch.channels_last) - self.mean) / self.std
        if torch.compiler.is_exporting() or size != list(images.shape[-2:]):
            images = F.interpolate(images, size, mode="bilinear")
        return images

    def encode_cached(self, images: Tensor) -> Encoding:
        """As `encode`, for images that will be seen again. With a cache, the maps are float16."""
        if not self.cache_gb:
            return self.encode(images)
        encodings = [self._encode_once(image[None]) for image in images]
        with torch.autocast(images.device.type, enabled=False):  # bfloat16 autocast cannot join float16
            return Encoding.join(encodings)

    def _encode_once(self, image: Tensor) -> Encoding:
        cache, identity = self._cache
        key = digest(identity, image.permute(0, 2, 3, 1), str(torch.is_autocast_enabled(image.device.type)))
        stored = cache.get(key)
        if stored is None:
            fresh = self.encode(image)
            stored = {str(depth): level.half().cpu() for depth, level in enumerate(fresh.maps)}
            stored |= {} if fresh.token is None else {"token": fresh.token.float().cpu()}
            cache.put(key, stored)
        stored = {name: tensor.to(image.device) for name, tensor in stored.items()}
        token = stored.pop("token", None)
        return Encoding(list(stored.values()), self.normalise(image), token)

    def decode_cached(self, encoding: Encoding) -> Output:
        return self.decode(encoding._replace(maps=[level.float() for level in encoding.maps]))

    @cached_property
    def _cache(self) -> tuple[DiskCache, str]:
        extraction = self.feature_maps.__qualname__
        identity = digest(extraction, self.encoder, str(self.size_multiple), weights_digest(self.backbone))
        return DiskCache("features", self.cache_gb), identity

    def compile_training(self, mode: str | None) -> None:
        """Compile the two halves apart, since methods add noise between them."""
        for name in ("feature_maps", "pixel_features"):
            setattr(self, name, torch.compile(getattr(self, name), dynamic=False, mode=mode))


def conv_block(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False),
        nn.BatchNorm2d(outputs),
        nn.ReLU(inplace=True),
    )
