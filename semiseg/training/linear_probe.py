"""A linear classifier on a frozen encoder's tokens, which learns from a few labelled ones in a second."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.networks import Encoding
from semiseg.networks.guided_vit import smooth_within_edges

WIDTH = 384
MOST_FITTED = 20_000
WEIGHT_DECAY = 0.2
CELLS_PER_TOKEN = 4
COLOUR_CONTRAST = 4.0
"""Neighbouring cells mix their labels unless their colours are this many times a standard deviation apart."""
DILATIONS = (4, 2, 1, 2, 1)
TOKENS_PER_CLASS = 16
TOKENS_FOR_AXES = 64


def tokens_of(encoding: Encoding) -> Tensor:
    """Join one image's maps on the deepest one's grid, as tokens [h, w, D]."""
    grid = encoding.maps[-1].shape[-2:]
    with torch.autocast(encoding.image.device.type, enabled=False):
        maps = [
            each if each.shape[-2:] == grid else F.adaptive_avg_pool2d(each, (grid[0], grid[1]))
            for each in encoding.maps
        ]
        return torch.cat(maps, 1)[0].permute(1, 2, 0)


def labeled_tokens(
    mask: Tensor, grid: Sequence[int], classes: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Return the positions and classes of the tokens under a mask's labels, a few of each class."""
    rows, columns = (mask < classes).nonzero(as_tuple=True)
    positions = rows * grid[0] // mask.shape[0] * grid[1] + columns * grid[1] // mask.shape[1]
    votes = (positions * classes + mask[rows, columns]).bincount(minlength=grid[0] * grid[1] * classes)
    counts, labels = votes.view(-1, classes).max(1)
    order = torch.randperm(len(counts), generator=generator)
    order = order[counts[order] > 0]
    chosen = torch.cat([order[labels[order] == index][:TOKENS_PER_CLASS] for index in range(classes)])
    return chosen, labels[chosen]


class ProbeExamples:
    """Keeps a few tokens of each image: `tokens` with their `labels`, and `any_tokens` for whitening."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.tokens: list[Tensor] = []
        self.labels: list[Tensor] = []
        self.any_tokens: list[Tensor] = []
        self._generator = torch.Generator().manual_seed(0)

    def add(self, tokens: Tensor, mask: Tensor) -> None:
        """Draw from an image's tokens [h, w, D], under its mask [H, W]."""
        positions, labels = labeled_tokens(mask, tokens.shape[:2], self.classes, self._generator)
        tokens = tokens.flatten(0, 1)
        order = torch.randperm(len(tokens), generator=self._generator)
        self.any_tokens.append(tokens[order[:TOKENS_FOR_AXES]])
        self.tokens.append(tokens[positions])
        self.labels.append(labels)


@dataclass(frozen=True)
class Whitening:
    """Projects tokens on their principal axes, half whitened, to about unit length."""

    mean: Tensor
    axes: Tensor

    @classmethod
    def fit(cls, tokens: Tensor) -> Self:
        """Find the axes of tokens [N, D]."""
        sample = tokens[:: 1 + len(tokens) // MOST_FITTED].float()
        variances, axes = torch.linalg.eigh(torch.cov(sample.T, correction=0))
        variances, axes = (
            variances[-WIDTH:].clamp(min=1e-3 * variances.mean().item() + 1e-12),
            axes[:, -WIDTH:],
        )
        return cls(sample.mean(0), axes * variances**-0.25 / variances.sqrt().sum().sqrt())

    def __call__(self, tokens: Tensor) -> Tensor:
        """Project tokens [..., D]."""
        return (tokens.float() - self.mean) @ self.axes


@dataclass(frozen=True)
class LinearProbe:
    """Logistic regression on whitened tokens. Every class weighs the same, as it does in mIoU."""

    weights: Tensor  # [width, C]
    bias: Tensor  # [C]

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, classes: int, rare_margin: float = 0.0) -> Self:
        """Learn from features [N, width] and labels [N]. A class without a label is never predicted.

        In training, `rare_margin` times the log of each class's count is added to its logit, so that rarer
        classes learn wider margins (logit adjustment; Menon et al., 2021).
        """
        with torch.inference_mode(False), torch.enable_grad():
            features, labels = features.clone(), labels.clone()
            counts = labels.bincount(minlength=classes)
            absent = torch.where(counts > 0, 0.0, -30.0)
            class_weights = 1 / counts.clamp(min=1)
            offsets = absent + rare_margin * counts.clamp(min=1).log()
            weights = torch.zeros(features.shape[1], classes, requires_grad=True)
            bias = torch.zeros(classes, requires_grad=True)
            optimiser = torch.optim.LBFGS(
                [weights, bias], max_iter=60, history_size=10, line_search_fn="strong_wolfe"
            )

            def closure() -> Tensor:
                optimiser.zero_grad()
                loss = F.cross_entropy(features @ weights + bias + offsets, labels, weight=class_weights)
                loss = loss + WEIGHT_DECAY * weights.square().sum() / (2 * len(labels))
                loss.backward()
                return loss

            optimiser.step(closure)
        return cls(weights.detach(), bias.detach() + absent)

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits [..., C] of features [..., width]."""
        return features.float() @ self.weights + self.bias

    def segment(self, features: Tensor, image: Tensor) -> Tensor:
        """Label an image [1, bands, H, W] from its features [h, w, width], along its colours' edges."""
        cells = CELLS_PER_TOKEN * features.shape[0], CELLS_PER_TOKEN * features.shape[1]
        logits = F.interpolate(self(features).permute(2, 0, 1)[None], cells, mode="bilinear")
        colours = F.adaptive_avg_pool2d(image.float(), cells).contiguous()
        guide = COLOUR_CONTRAST * colours / colours.std((2, 3)).mean().clamp(min=1)
        smooth = logits.softmax(1).contiguous()
        for dilation in DILATIONS:
            smooth = smooth_within_edges(smooth, guide, dilation)
        return F.interpolate(smooth, image.shape[-2:], mode="bilinear")[0].max(0).indices.byte()
