"""Reading a device's results without leaving it idle."""

import torch
from torch import Tensor


class HostCopy:
    """Named tensors on their way to the host. Only `read` waits, and only for the work queued before them."""

    def __init__(self, tensors: dict[str, Tensor]) -> None:
        self._tensors = {name: each.to("cpu", non_blocking=each.is_cuda) for name, each in tensors.items()}
        on_gpu = any(each.is_cuda for each in tensors.values())
        self._copied = torch.cuda.current_stream().record_event() if on_gpu else None

    def read(self) -> dict[str, Tensor]:
        """Return the tensors, once they have arrived."""
        if self._copied is not None:
            self._copied.synchronize()
        return self._tensors
