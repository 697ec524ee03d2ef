"""From images of any size to labels, in bounded memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.errors import UserError
from semiseg.networks import Network
from semiseg.networks.upsampling import upsampled_argmax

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
        """`tile`, or its default."""
        return self.tile or (2048 if self.window else 1024)

    def __str__(self) -> str:
        if self.window:
            return (
                f"window {self.window}, stride {round(self.window * self.stride)}, tiles of {self.tile_side}"
            )
        return f"whole image, tiles of {self.tile_side}"


class Segmentation(NamedTuple):
    """Labels and, if it was asked for, their confidence from 0 to 255. Both are uint8 [B, H, W]."""

    labels: Tensor
    confidence: Tensor


class _TileSpan(NamedTuple):
    """A tile along one axis."""

    source: slice  # its input, with margins
    length: int  # that input's length in the output
    kept: slice  # the part of that which is not margin
    target: slice  # where that part goes


def mean_logits(logits: Sequence[Tensor]) -> Tensor:
    """Return the logits of an ensemble's mean softmax, at the last member's resolution."""
    if len(logits) == 1:
        return logits[0]
    size = logits[-1].shape[-2:]
    probabilities = [F.interpolate(member.float(), size, mode="bilinear").softmax(1) for member in logits]
    return torch.stack(probabilities).mean(0).clamp(min=1e-12).log()


def even_spans(length: int, longest: int) -> list[tuple[int, int]]:
    """Cover `length` with the fewest spans of nearly equal length, each at most `longest`."""
    count = math.ceil(length / longest)
    return list(pairwise(length * index // count for index in range(count + 1)))


@dataclass
class Segmenter:
    """One network, or an ensemble, under an inference rule. `cached` uses the encoders' feature cache."""

    networks: Sequence[Network]
    inference: Inference
    cached: bool = False

    @torch.no_grad()
    def __call__(self, images: Tensor, size: Sequence[int], confidence: bool = False) -> Segmentation:
        """Segment images [B, bands, h, w] at the output height and width `size`."""
        labels = images.new_empty((len(images), *size), dtype=torch.uint8)
        confidences = labels.new_empty(labels.shape if confidence else (0,))
        row_spans = _tile_spans(images.shape[-2], size[0], self.inference.tile_side)
        column_spans = _tile_spans(images.shape[-1], size[1], self.inference.tile_side)
        for rows, columns in product(row_spans, column_spans):
            logits = self.logits(images[:, :, rows.source, columns.source])
            tile_labels, probability = upsampled_argmax(logits, (rows.length, columns.length), confidence)
            labels[:, rows.target, columns.target] = tile_labels[:, rows.kept, columns.kept]
            if confidence:
                kept = probability[:, rows.kept, columns.kept]
                confidences[:, rows.target, columns.target] = (255 * kept).round()
        return Segmentation(labels, confidences)

    def logits(self, images: Tensor) -> Tensor:
        """Return the logits [B, C, h, w] of images that are seen without tiles."""
        window = self.inference.window
        if window is None:
            return self._forward(images)
        stride = max(1, round(window * self.inference.stride))
        # The last window of each axis is moved inward, as in UniMatch V2.
        starts = ([*range(0, side - window, stride), max(0, side - window)] for side in images.shape[-2:])
        total, votes = None, images.new_zeros(images.shape[-2:], dtype=torch.float32)
        for top, left in product(*starts):
            where = (..., slice(top, top + window), slice(left, left + window))
            crop = images[where]
            logits = F.interpolate(self._forward(crop).float(), crop.shape[-2:], mode="bilinear")
            if total is None:
                total = logits.new_zeros((*logits.shape[:2], *votes.shape))
            total[where] += logits.softmax(1)
            votes[where] += 1
        assert total is not None
        return total.div_(votes).clamp_(min=1e-12).log_()

    def _forward(self, images: Tensor) -> Tensor:
        if self.cached:
            outputs = [network.decode_cached(network.encode_cached(images)) for network in self.networks]
        else:
            outputs = [network(images) for network in self.networks]
        return mean_logits([output.logits for output in outputs])


def _tile_spans(length: int, output_length: int, longest: int) -> list[_TileSpan]:
    def in_output(position: int) -> int:
        return position * output_length // length

    spans = []
    for start, stop in even_spans(length, longest):
        source = slice(max(0, start - TILE_MARGIN), min(length, stop + TILE_MARGIN))
        target = slice(in_output(start), in_output(stop))
        offset = in_output(source.start)
        kept = slice(target.start - offset, target.stop - offset)
        spans.append(_TileSpan(source, length=in_output(source.stop) - offset, kept=kept, target=target))
    return spans
