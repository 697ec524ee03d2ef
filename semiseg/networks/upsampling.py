"""Bilinear upsampling fused with what follows it, a tile at a time.

Logits at full resolution are the largest tensors of a training step. Bilinear upsampling is one
matrix product per axis, so each tile is made from the few cells that it needs, used and dropped.
"""

import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import FunctionCtx

# A CPU wants tiles that stay in its cache; a GPU wants few kernel launches.
CPU_TILE_ELEMENTS = 2**20
GPU_TILE_ELEMENTS = 2**26


class _Span(NamedTuple):
    """A stretch of one axis: its pixels, the cells that they are interpolated from, and the weights."""

    pixels: slice
    cells: slice
    weights: Tensor  # [pixels, cells]


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _spans(cells: int, pixels: int, longest: int, device: torch.device) -> list[_Span]:
    weights = F.interpolate(torch.eye(cells)[None], pixels, mode="linear")[0].T
    spans, start = [], 0
    for block in weights.tensor_split(math.ceil(pixels / longest)):
        used = block.any(0).nonzero()
        source = slice(int(used[0]), int(used[-1]) + 1)
        target = slice(start, start + len(block))
        spans.append(_Span(pixels=target, cells=source, weights=block[:, source].contiguous().to(device)))
        start += len(block)
    return spans


def _tiles(logits: Tensor, size: Sequence[int]) -> Iterator[tuple[_Span, _Span, Tensor]]:
    batch, classes, height, width = logits.shape
    budget = CPU_TILE_ELEMENTS if logits.is_cpu else GPU_TILE_ELEMENTS
    side = max(16, int((budget / (batch * classes)) ** 0.5))
    row_spans = _spans(height, size[0], side, logits.device)
    column_spans = _spans(width, size[1], side, logits.device)
    with torch.autocast(logits.device.type, enabled=False):
        for rows, columns in product(row_spans, column_spans):
            cells = logits[:, :, rows.cells, columns.cells].float().contiguous()
            yield rows, columns, rows.weights @ (cells @ columns.weights.T)


def _class_indices(labels: Tensor, classes: int) -> Tensor:
    return labels.long().clamp(max=classes - 1)


def _max_over_classes(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Do as `logits.max(1)`, which a CPU does not vectorise."""
    if not logits.is_cpu:
        return logits.max(1)
    top, last = logits.amax(1, keepdim=True), logits.shape[1] - 1
    # Counted from the last class, so that the first wins a tie.
    places = torch.arange(last, -1, -1, dtype=logits.dtype)[:, None, None]
    is_top = torch.eq(logits, top, out=torch.empty_like(logits))
    return top[:, 0], last - is_top.mul_(places).amax(1)


@torch.no_grad()
def upsampled_argmax(logits: Tensor, size: Sequence[int], confidence: bool = True) -> tuple[Tensor, Tensor]:
    """Return labels (uint8) and their softmax probabilities, [B, *size], for logits [B, C, h, w].

    Without `confidence`, the second tensor is empty.
    """
    labels = logits.new_empty((len(logits), *size), dtype=torch.uint8)
    probabilities = logits.new_empty(labels.shape if confidence else (0,), dtype=torch.float32)
    for rows, columns, tile in _tiles(logits, size):
        where = (..., rows.pixels, columns.pixels)
        top, labels[where] = _max_over_classes(tile)
        if confidence:  # The largest softmax value is 1 / sum(exp(logits - top)).
            probabilities[where] = tile.sub_(top[:, None]).exp_().sum(1).reciprocal_()
    return labels, probabilities


@torch.no_grad()
def upsampled_probability(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the softmax probability of each pixel's label, [B, H, W]."""
    result = logits.new_empty(labels.shape, dtype=torch.float32)
    for rows, columns, tile in _tiles(logits, labels.shape[-2:]):
        where = (..., rows.pixels, columns.pixels)
        index = _class_indices(labels[where], classes=tile.shape[1])
        result[where] = tile.softmax(1).gather(1, index[:, None])[:, 0]
    return result


class _CrossEntropy(torch.autograd.Function):
    """Computes the gradient in the forward pass, while each tile is at hand."""

    @staticmethod
    def forward(ctx: FunctionCtx, logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        total = logits.new_zeros((), dtype=torch.float32)
        gradient = logits.new_zeros(logits.shape, dtype=torch.float32)
        for rows, columns, tile in _tiles(logits, labels.shape[-2:]):
            where = (..., rows.pixels, columns.pixels)
            index, weight = _class_indices(labels[where], tile.shape[1]), weights[where]
            log_probabilities = tile.log_softmax(1)
            total -= (log_probabilities.gather(1, index) * weight).sum()
            # d loss / d tile = sum over k of weight_k * (softmax - one_hot(label_k))
            tile_gradient = log_probabilities.exp_().mul_(weight.sum(1, keepdim=True))
            tile_gradient.scatter_add_(1, index, -weight)
            gradient[:, :, rows.cells, columns.cells] += (rows.weights.T @ tile_gradient) @ columns.weights
        ctx.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(ctx: FunctionCtx, upstream: Tensor) -> tuple[Tensor, None, None]:  # type: ignore[override]
        (gradient,) = ctx.saved_tensors  # type: ignore[attr-defined]
        return gradient.mul_(upstream), None, None  # In place, since it is as large as the logits.


def upsampled_cross_entropy(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """Return the sum over pixels and k of -weights_k * log softmax(upsampled logits)[labels_k], in float32.

    Args:
        logits: [B, C, h, w].
        labels: [B, K, H, W], K sets of labels for the same logits.
        weights: [B, K, H, W]. They must be 0 where the label is no class.
    """
    return _CrossEntropy.apply(logits, labels, weights.float())
