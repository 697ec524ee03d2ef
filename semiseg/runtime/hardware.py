"""The fast settings for the machine at hand."""

import torch


def fastest_dtype(device_type: str) -> torch.dtype:
    """Return the type to autocast to. Emulated bfloat16 is far slower than float32, so it must be native."""
    if device_type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if device_type == "cpu" and torch.cpu._is_avx512_bf16_supported():
        return torch.bfloat16
    return torch.float32


def autocast(device: torch.device) -> torch.autocast:
    """Autocast to the device's fastest type."""
    dtype = fastest_dtype(device.type)
    enabled = dtype != torch.float32
    return torch.autocast(device.type, dtype=dtype if enabled else None, enabled=enabled)


def best_device() -> torch.device:
    """Return a GPU if there is one, and else the CPU."""
    return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
