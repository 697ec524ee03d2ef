"""What a model must know about the data that it is trained on."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.errors import UserError


@dataclass
class DataSpec:
    """Kept in the checkpoint, so that images are prepared in the same way wherever the model runs.

    Args:
        classes: Class names, by index.
        bands: Channels per image.
        value_range: Per-band values that map to 0 and to 255, for images that are not 8-bit.
        scale: Factor by which every image is resized before the network sees it.
        class_pixels: Labelled training pixels per class.
    """

    classes: list[str]
    bands: int = 3
    value_range: list[list[float]] | None = None
    scale: float = 1.0
    class_pixels: list[int] = field(default_factory=list)

    def prepare(self, image: np.ndarray, name: str = "The image") -> Tensor:
        """Turn an image [H, W, bands] as read into the network's input, uint8 [bands, h, w]."""
        self._check(image, name)
        if self.value_range is not None:
            image = self._to_bytes(image)
        pixels = torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
        return self.rescale(pixels[None])[0]

    def rescale(self, images: Tensor) -> Tensor:
        if self.scale == 1:
            return images
        size: list[Any] = [
            torch.sym_max(1, torch.sym_int(side * self.scale + 0.5)) for side in images.shape[-2:]
        ]
        return F.interpolate(images, size, mode="bilinear", antialias=True)

    def gain_and_offset(self) -> tuple[np.ndarray, np.ndarray]:
        """Per-band `gain` and `offset` such that `value * gain + offset` runs from 0 to 255."""
        low, high = np.array(self.value_range or [[0], [255]], dtype=np.float32)
        gain = 255 / np.maximum(high - low, np.float32(1e-12))
        return gain, -low * gain

    def _to_bytes(self, image: np.ndarray) -> np.ndarray:
        gain, offset = self.gain_and_offset()
        result = np.empty(image.shape, np.uint8)
        for top in range(0, len(image), 256):  # in strips: a float copy of a large image would not fit
            result[top : top + 256] = (image[top : top + 256] * gain + offset).clip(0, 255).round()
        return result

    def _check(self, image: np.ndarray, name: str) -> None:
        if image.ndim != 3 or image.shape[2] != self.bands:
            raise UserError(
                f"{name} has shape {image.shape}, but the model takes height x width x {self.bands} bands. "
                "Convert it to match the training images."
            )
        if (image.dtype == np.uint8) != (self.value_range is None):
            expected = "8-bit" if self.value_range is None else "16-bit or floating-point"
            raise UserError(
                f"{name} holds {image.dtype} values, but the model takes {expected} images. "
                "Convert it to match the training images."
            )
