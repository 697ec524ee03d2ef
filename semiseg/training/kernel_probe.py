"""A probe with curved boundaries. A linear one stops gaining at about a thousand labelled tokens."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.training.linear_probe import MOST_FITTED, LinearProbe

MOST_LANDMARKS = 2048
KERNEL_SCALE = 3.0
RARE_MARGIN = 0.25
"""The kernel can fit every example, and class weights then no longer help the rare classes."""


def _kernel(features: Tensor, landmarks: Tensor) -> Tensor:
    return (F.normalize(features.float(), dim=-1) @ landmarks.T - 1).exp()


@dataclass(frozen=True)
class KernelProbe(LinearProbe):
    """Logistic regression on the tokens and on a Gaussian kernel of their directions (Nyström's method)."""

    landmarks: Tensor  # [L, width], of unit length
    kernel_weights: Tensor  # [L, C]

    @classmethod
    def fit(cls, features: Tensor, labels: Tensor, classes: int, rare_margin: float = RARE_MARGIN) -> Self:
        """Learn from features [N, width] and labels [N], or from a sample of each large class."""
        generator = torch.Generator().manual_seed(0)
        order = torch.randperm(len(labels), generator=generator)
        kept = torch.cat(
            [order[labels[order] == index][: MOST_FITTED // classes] for index in range(classes)]
        )
        features, labels = features[kept], labels[kept]
        chosen = torch.randperm(len(kept), generator=generator)[:MOST_LANDMARKS]
        landmarks = F.normalize(features[chosen], dim=-1)
        variances, axes = torch.linalg.eigh(_kernel(landmarks, landmarks))
        basis = KERNEL_SCALE * axes / variances.clamp(min=1e-4).sqrt()
        extended = torch.cat([features, _kernel(features, landmarks) @ basis], dim=1)
        fitted = LinearProbe.fit(extended, labels, classes, rare_margin=rare_margin)
        on_tokens, on_kernel = fitted.weights.split([features.shape[1], len(landmarks)])
        return cls(on_tokens, fitted.bias, landmarks=landmarks, kernel_weights=basis @ on_kernel)

    def __call__(self, features: Tensor) -> Tensor:
        """Return the logits [..., C] of features [..., width]."""
        return super().__call__(features) + _kernel(features, self.landmarks) @ self.kernel_weights
