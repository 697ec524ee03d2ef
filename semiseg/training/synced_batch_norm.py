"""BatchNorm over all ranks. torch's own makes the host wait for the device in every layer."""

from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from semiseg.runtime.distributed import stack_over_ranks, sum_over_ranks

CELLS = (0, 2, 3)


class _Normalise(torch.autograd.Function):
    """Normalises by the statistics of all ranks, and carries the gradient through them.

    With z = (x - mean) / std and means over all ranks' cells:

        d loss / d x = weight / std * (g - mean(g) - z * mean(g * z))
    """

    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, statistics: tuple[Tensor, ...], eps: float
    ) -> Tensor:
        mean, variance, count = statistics
        ctx.save_for_backward(maps, weight, mean, variance, count)
        ctx.eps = eps
        return F.batch_norm(maps, mean, variance, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        maps, weight, mean, variance, count = ctx.saved_tensors
        normalised = F.batch_norm(maps, mean, variance, eps=ctx.eps)
        of_weight = (upstream * normalised).sum(CELLS, dtype=torch.float32)
        of_bias = upstream.sum(CELLS, dtype=torch.float32)
        gain = weight * (variance + ctx.eps).rsqrt()
        slope, offset = sum_over_ranks(torch.stack([of_weight, of_bias])) * (gain / -count)
        through_statistics = F.batch_norm(maps, mean, variance, slope, offset, eps=ctx.eps)
        return through_statistics.addcmul_(upstream, gain[:, None, None]), of_weight, of_bias, None, None


class SyncedBatchNorm(nn.BatchNorm2d):
    """Takes over a layer's weights and statistics, and the activation that timm's layers have inside."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, layer: nn.BatchNorm2d) -> None:
        super().__init__(layer.num_features, layer.eps, layer.momentum)
        for name, tensor in (*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)):
            setattr(self, name, tensor)
        self.drop = getattr(layer, "drop", nn.Identity())
        self.act = getattr(layer, "act", nn.Identity())
        self.train(layer.training)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise maps [B, C, h, w]."""
        if self.training:
            normalised = _Normalise.apply(input, self.weight, self.bias, self._statistics(input), self.eps)
        else:
            normalised = super().forward(input)
        return self.act(self.drop(normalised))

    @torch.no_grad()
    def _statistics(self, maps: Tensor) -> tuple[Tensor, ...]:
        """Return the mean, the variance and the number of all ranks' cells, and update the running ones."""
        variance, mean = torch.var_mean(maps.float(), CELLS, correction=0)
        count = torch.full_like(mean, maps.numel() // len(mean))
        means, variances, counts = stack_over_ranks(torch.stack([mean, variance, count])).unbind(1)
        count = counts.sum(0)
        shares = counts / count
        mean = (shares * means).sum(0)
        variance = (shares * (variances + (means - mean).square())).sum(0)
        assert self.momentum is not None
        self.running_mean.lerp_(mean, self.momentum)
        self.running_var.lerp_(variance * count / (count - 1), self.momentum)
        return mean, variance, count


def synchronise_batch_norm(module: nn.Module) -> None:
    """Replace the BatchNorm layers below a module. Unusual ones, as without weights, get torch's version."""
    for name, child in module.named_children():
        if isinstance(child, SyncedBatchNorm):
            continue
        if (
            isinstance(child, nn.BatchNorm2d)
            and child.affine
            and child.track_running_stats
            and child.momentum
        ):
            setattr(module, name, SyncedBatchNorm(child))
        elif isinstance(child, nn.BatchNorm1d | nn.BatchNorm2d | nn.BatchNorm3d):
            setattr(module, name, convert_sync_batchnorm(child).train(child.training))
        else:
            synchronise_batch_norm(child)
