"""What `trainer.deterministic` needs to train a Vision Transformer on CUDA."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


class BicubicByMatrices(TorchFunctionMode):
    """Turns timm's resizing of the position embedding into two matrix products.

    CUDA has no deterministic gradient of bicubic interpolation, and timm takes no other function for it.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.interpolate and kwargs.get("mode") == "bicubic":
            return _resize(*args, **kwargs)
        return func(*args, **kwargs)


def _resize(maps: Tensor, size: Sequence[int], **options: Any) -> Tensor:
    def weights(cells: int, new_cells: int) -> Tensor:
        identity = torch.eye(cells, device=maps.device)[None, None]
        return F.interpolate(identity, (new_cells, cells), **options)[0, 0]

    with torch.autocast(maps.device.type, enabled=False):
        rows, columns = map(weights, maps.shape[-2:], size, strict=True)
        return rows @ maps @ columns.T
