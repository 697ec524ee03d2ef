"""What passes into, through and out of a network."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Encoding(NamedTuple):
    """What an encoder makes of a batch of images."""

    maps: list[Tensor]  # each [B, D, h, w], from shallow to deep
    image: Tensor  # the normalised input, for decoders that look at it again
    token: Tensor | None = None  # [B, D], the class token if there is one

    @property
    def channels(self) -> int:
        """The width of the widest map."""
        return max(level.shape[1] for level in self.maps)

    def apply(self, function: Callable[[Tensor], Tensor]) -> Encoding:
        """Change the maps and the image alike, as by a crop. The class token is dropped."""
        return Encoding([function(level) for level in self.maps], function(self.image))

    def scale_channels(self, factors: Tensor) -> Encoding:
        """Multiply every map by `factors` [B, channels]. Narrower maps take the leading channels' factors."""
        maps = [level * factors[:, : level.shape[1], None, None].to(level.dtype) for level in self.maps]
        return self._replace(maps=maps)

    @staticmethod
    def concatenate(parts: Sequence[Encoding]) -> Encoding:
        """Join batches."""
        if len(parts) == 1:
            return parts[0]
        tokens = [part.token for part in parts if part.token is not None]
        # Under bfloat16 autocast, `cat` refuses the float16 of cached maps.
        with torch.autocast(parts[0].image.device.type, enabled=False):
            return Encoding(
                maps=[_join(levels) for levels in zip(*(part.maps for part in parts), strict=True)],
                image=_join([part.image for part in parts]),
                token=torch.cat(tokens) if tokens else None,
            )


def to_compute_dtype(maps: Tensor) -> Tensor:
    """Cast cached maps to autocast's type, or without autocast to float32."""
    device = maps.device.type
    return maps.to(torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32)


def _join(maps: Sequence[Tensor]) -> Tensor:
    """Concatenate with the channels last in memory, as the heads want. `cat` of single crops is not."""
    return torch.cat([each.permute(0, 2, 3, 1) for each in maps]).permute(0, 3, 1, 2)


class Output(NamedTuple):
    """What a network makes of a batch of images."""

    features: Tensor  # [B, D, h, w], the classifier's input
    logits: Tensor  # [B, C, h, w]; the cells cover the image exactly, whatever its size


@dataclass(frozen=True)
class EncodedImages:
    """A batch of images that frozen encoders have seen already. It stands in for their pixels.

    Networks, `cutmix` and `concatenate` take it where they take pixels, so a method need not know which
    of the two it has.
    """

    pixels: Tensor  # uint8 [B, bands, H, W], for the dashboards
    encodings: dict[nn.Module, Encoding]  # by encoder, which a student shares with its teachers
    dropout: Tensor  # [B] on the CPU: the share of each image's channels that a student loses

    def __len__(self) -> int:
        return len(self.pixels)

    def apply(self, function: Callable[[Tensor], Tensor]) -> EncodedImages:
        """Change the pixels and every map alike, as by a crop."""
        encodings = {encoder: encoding.apply(function) for encoder, encoding in self.encodings.items()}
        return EncodedImages(function(self.pixels), encodings, self.dropout)

    def with_dropout(self, rate: float) -> EncodedImages:
        """Return the same images with this much channel dropout, which is drawn anew for each student."""
        return replace(self, dropout=torch.full_like(self.dropout, rate))

    def encoding_by(self, encoder: nn.Module, with_dropout: bool) -> Encoding:
        """Return one encoder's maps, ready for its head."""
        encoding = self.encodings[encoder].apply(to_compute_dtype)
        if not with_dropout:
            return encoding
        rates = self.dropout[:, None]
        is_kept = torch.rand(len(self), encoding.channels) >= rates
        return encoding.scale_channels((is_kept / (1 - rates)).to(encoding.image.device))

    @staticmethod
    def concatenate(parts: Sequence[EncodedImages]) -> EncodedImages:
        """Join batches."""
        return EncodedImages(
            pixels=torch.cat([part.pixels for part in parts]),
            encodings={
                encoder: Encoding.concatenate([part.encodings[encoder] for part in parts])
                for encoder in parts[0].encodings
            },
            dropout=torch.cat([part.dropout for part in parts]),
        )


Images = Tensor | EncodedImages
"""A batch of images: uint8 pixels [B, bands, H, W], or their cached features."""
