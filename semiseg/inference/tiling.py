"""From images of any size to labels, in bounded memory."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.errors import UserError
from semiseg.losses.upsampling import upsampled_argmax
from semiseg.networks import Network

TILE_MARGIN = 64


@dataclass(frozen=True)
class Inference:
    """How a whole image is segmented.

    Args:
        window: Sum the softmaxes of sliding windows of this side. By default the image is seen whole.
        stride: The step between windows, as a share of their side.
        tile: Images with a longer side than this are cut into tiles, which are segmented apart with a
            margin of 64 pixels. By default 1024, or 2048 with sliding windows.
    """

    window: int | None = None
    stride: float = 2 / 3
    tile: int | None = None

    def __post_init__(self) -> None:
        if not 0 < self.stride <= 1:
            raise UserError(f"inference.stride={self.stride} would leave gaps. Give a share in (0, 1].")
        for name, side in (("window", self.window), ("tile", self.tile)):
            if side is not None and side < 16:
                raise UserError(f"inference.{name}={side} is too small. Give a side of 16 pixels or more.")

    @property
    def tile_side(self) -> int:
        return self.tile or (2048 if self.window else 1024)

    def __str__(self) -> str:
        rule = (
            f"window {self.window}, stride {round(self.window * self.stride)}"
            if self.window
            else "whole image"
        )
        return f"{rule}, tiles of {self.tile_side}"


def mean_logits(logits: Sequence[Tensor]) -> Tensor:
    """Logits of the mean softmax, at the last member's resolution."""
    if len(logits) == 1:
        return logits[0]
    size = logits[-1].shape[-2:]
    probabilities = [F.interpolate(member.float(), size, mode="bilinear").softmax(1) for member in logits]
    return torch.stack(probabilities).mean(0).clamp(min=1e-12).log()


def cut(length: int, longest: int) -> list[tuple[int, int]]:
    """The fewest spans of nearly equal length, each at most `longest`, that cover `length`."""
    count = -(-length // longest)
    return list(pairwise(length * index // count for index in range(count + 1)))


@dataclass
class Segmenter:
    """One network, or an ensemble, under an inference rule. `cached` uses the encoders' feature cache."""

    networks: Sequence[Network]
    inference: Inference
    cached: bool = False

    @torch.no_grad()
    def __call__(
        self, images: Tensor, size: Sequence[int], confidence: bool = False
    ) -> tuple[Tensor, Tensor]:
        """Labels and, if asked, confidence (0 to 255), both uint8 [B, *size], for images [B, bands, h, w]."""
        labels = images.new_empty((len(images), *size), dtype=torch.uint8)
        certainty = labels.new_empty(labels.shape if confidence else (0,))
        axes = (
            _tile_axis(side, out, self.inference.tile_side)
            for side, out in zip(images.shape[-2:], size, strict=True)
        )
        for (rows, height, kept_rows, to_rows), (columns, width, kept_columns, to_columns) in product(*axes):
            logits = self._logits(images[:, :, rows, columns])
            tile_labels, probability = upsampled_argmax(logits, (height, width), confidence)
            labels[:, to_rows, to_columns] = tile_labels[:, kept_rows, kept_columns]
            if confidence:
                certainty[:, to_rows, to_columns] = (255 * probability[:, kept_rows, kept_columns]).round()
        return labels, certainty

    def _logits(self, images: Tensor) -> Tensor:
        window = self.inference.window
        if window is None:
            return self._whole(images)
        stride = max(1, round(window * self.inference.stride))
        total = votes = None
        # The last window of each axis is moved inward, as in UniMatch V2.
        starts = ([*range(0, side - window, stride), max(0, side - window)] for side in images.shape[-2:])
        for top, left in product(*starts):
            where = (..., slice(top, top + window), slice(left, left + window))
            part = images[where]
            probabilities = F.interpolate(
                self._whole(part).float(), part.shape[-2:], mode="bilinear"
            ).softmax(1)
            if total is None or votes is None:
                total = probabilities.new_zeros((*probabilities.shape[:2], *images.shape[-2:]))
                votes = probabilities.new_zeros(images.shape[-2:])
            total[where] += probabilities
            votes[where] += 1
        assert total is not None and votes is not None
        return total.div_(votes).clamp_(min=1e-12).log_()

    def _whole(self, images: Tensor) -> Tensor:
        outputs = (
            net.decode_cached(net.encode_cached(images)) if self.cached else net(images)
            for net in self.networks
        )
        return mean_logits([output.logits for output in outputs])


def _tile_axis(length: int, output_length: int, longest: int) -> list[tuple[slice, int, slice, slice]]:
    """Per tile: its input with margins, that input's output length, the part kept, and where it goes."""
    tiles = []
    for start, stop in cut(length, longest):
        before, after = max(0, start - TILE_MARGIN), min(length, stop + TILE_MARGIN)
        first, begin, end, last = (edge * output_length // length for edge in (before, start, stop, after))
        tiles.append(
            (slice(before, after), last - first, slice(begin - first, end - first), slice(begin, end))
        )
    return tiles
