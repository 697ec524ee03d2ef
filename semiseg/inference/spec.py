"""What a model must know about the data that it is trained on."""

from dataclasses import dataclass, field
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.errors import UserError
from semiseg.io.images import NO_DATA_FROM
from semiseg.io.pictures import STRIP_ROWS


@dataclass
class DataSpec:
    """Kept in the checkpoint, so that images are prepared in the same way wherever the model runs.

    Args:
        classes: Class names, by index.
        bands: Channels per image.
        value_range: Per-band values that map to 0 and to 255, for images that are not 8-bit.
        scale: Factor by which every image is resized before the network sees it.
        class_pixels: Labelled training pixels per class.
        sides: The smallest, usual and largest square root of the training images' areas.
        aspect: Their longer side over their shorter one, if they all have the same.
    """

    classes: list[str]
    bands: int = 3
    value_range: list[list[float]] | None = None
    scale: float = 1.0
    class_pixels: list[int] = field(default_factory=list)
    sides: list[float] = field(default_factory=list)
    aspect: float | None = None

    def prepare(self, image: np.ndarray, name: str = "The image") -> Tensor:
        """Turn an image [H, W, bands], or [H, W] if grey, into the network's input, uint8 [bands, h, w]."""
        if image.ndim == 2:
            image = image[..., None].repeat(self.bands, axis=2)
        if image.ndim != 3 or image.shape[2] != self.bands:
            raise UserError(
                f"{name} has shape {image.shape}, but the model takes height x width x {self.bands} bands. "
                "Convert it to match the training images."
            )
        self._check_depth(image.dtype == np.uint8, f"{name} holds {image.dtype} values")
        pixels = torch.from_numpy(np.require(image, requirements=["C", "W"])).permute(2, 0, 1)
        return self.rescale(self._to_bytes(pixels[None]))[0]

    def prepare_batch(self, images: Tensor) -> Tensor:
        """Turn a user's tensor [B, bands, H, W] into the network's input, uint8 [B, bands, h, w].

        For a model of 8-bit images, floats run from 0 to 1, as torchvision makes them, or from 0 to 255.
        """
        if images.ndim == 4 and images.shape[1] == 1:
            images = images.expand(-1, self.bands, -1, -1)
        if images.ndim != 4 or images.shape[1] != self.bands:
            raise UserError(
                f"The images have shape {tuple(images.shape)}, but the model takes "
                f"batch x {self.bands} bands x height x width."
            )
        if self.value_range is None and images.is_floating_point():
            low, high = (float(limit) for limit in images.detach().aminmax())
            if not 0 <= low <= high <= 255:
                raise UserError(
                    f"The images hold values from {low:.3g} to {high:.3g}. The model normalises them "
                    "itself, so give uint8, or floats from 0 to 1."
                )
            images = (images * (255 if high <= 1 else 1)).round().byte()
        self._check_depth(images.dtype == torch.uint8, f"The images hold {images.dtype} values")
        return self.rescale(self._to_bytes(images))

    def to_byte_range(self, images: Tensor) -> Tensor:
        """Map each band of images [B, bands, H, W] to whole numbers from 0 to 255, as floats."""
        values = images.float()
        if self.value_range is None:
            return values
        low, high = torch.tensor(self.value_range, dtype=torch.float32, device=images.device)[..., None, None]
        gain = 255 / (high - low).clamp(min=1e-12)
        values = torch.where(values.abs() < NO_DATA_FROM, values, 0)
        return (values * gain - low * gain).clamp(0, 255).round()

    def rescale(self, images: Tensor) -> Tensor:
        """Resize images [B, bands, H, W] by `scale`."""
        if self.scale == 1:
            return images
        sides = [torch.sym_max(1, torch.sym_int(side * self.scale + 0.5)) for side in images.shape[-2:]]
        size = cast(list[int], sides)  # Symbolic only during an export.
        if images.is_cpu:
            return F.interpolate(images, size, mode="bilinear", antialias=True)
        # Only the CPU resizes bytes.
        return F.interpolate(images.float(), size, mode="bilinear", antialias=True).round().to(images.dtype)

    def _to_bytes(self, images: Tensor) -> Tensor:
        if self.value_range is None:
            return images
        result = torch.empty_like(images, dtype=torch.uint8)
        for top in range(0, images.shape[2], STRIP_ROWS):
            strip = slice(top, top + STRIP_ROWS)
            result[:, :, strip] = self.to_byte_range(images[:, :, strip])
        return result

    def _check_depth(self, is_8_bit: bool, finding: str) -> None:
        if is_8_bit != (self.value_range is None):
            expected = "8-bit" if self.value_range is None else "16-bit or floating-point"
            raise UserError(
                f"{finding}, but the model takes {expected} images. Convert to match the training images."
            )
