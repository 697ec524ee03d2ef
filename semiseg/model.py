"""A trained model, for use from Python and by the workflows."""

import os
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import overload

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from semiseg import IGNORE
from semiseg.errors import UserError
from semiseg.inference.checkpoint import Checkpoint
from semiseg.inference.resolution import Resolution, spec_for
from semiseg.inference.tiling import Inference, Segmentation, Segmenter
from semiseg.io.images import pixels_of, read_with_missing
from semiseg.runtime import hardware

AnyImage = str | Path | np.ndarray | Image.Image | Tensor


class Model:
    """The networks of a checkpoint, ready to segment.

    Args:
        ckpt_path: A checkpoint.
        network: `best` (on validation), `ensemble`, or a name: mutual learning has `cnn` and `transformer`.
        device: By default a GPU, if there is one.
        inference: Replaces the rule that the run validated with.
        allow: Class paths of networks from outside semiseg that the checkpoint may name.
        resolution: For images of another size than in training: `rescale` them to that, `keep` their
            pixels' size as for a mosaic, or tell by their shape (`auto`).
    """

    def __init__(
        self,
        ckpt_path: str | Path,
        network: str = "best",
        device: str | torch.device | None = None,
        inference: Inference | None = None,
        allow: Collection[str] = (),
        resolution: Resolution = "auto",
    ) -> None:
        checkpoint = Checkpoint.read(ckpt_path)
        self.record = checkpoint.record
        names = list(self.record.networks)
        choices = {"best": [self.record.best], "ensemble": names} | {name: [name] for name in names}
        if network not in choices:
            raise UserError(
                f"{ckpt_path} has no network {network!r}. Choose from {', '.join(choices)}. "
                "A run's last.ckpt has all of its learners."
            )
        self.device = torch.device(device or hardware.best_device())
        self.spec = self.record.spec
        self.resolution = resolution
        self.classes = self.spec.classes
        self.inference = inference or self.record.inference
        self.networks = {
            name: checkpoint.load_network(name, allow).to(self.device) for name in choices[network]
        }

    @overload
    def __call__(self, image: AnyImage) -> np.ndarray: ...
    @overload
    def __call__(self, image: list[AnyImage] | tuple[AnyImage, ...]) -> list[np.ndarray]: ...
    def __call__(
        self, image: AnyImage | list[AnyImage] | tuple[AnyImage, ...]
    ) -> np.ndarray | list[np.ndarray]:
        """Return indices into `classes`, uint8 [H, W], for an image, or a list of them for a list.

        Args:
            image: A file, a PIL image, an array [H, W, bands] in RGB order, or a tensor [bands, H, W].
                An array or tensor with a batch dimension gives [B, H, W].
        """
        if isinstance(image, list | tuple):
            return [self(each) for each in image]
        if isinstance(image, np.ndarray | Tensor) and image.ndim == 4:
            return np.stack([self(each) for each in image])
        if isinstance(image, Tensor):
            images = (image[None] if image.ndim == 2 else image)[None]
            spec = spec_for(self.spec, image.shape[-2:], self.resolution, "The image")
            return self.segment(spec.prepare_batch(images), image.shape[-2:]).labels[0].numpy()
        pixels, missing = _as_array(image)
        name = str(image) if isinstance(image, str | os.PathLike) else "The image"
        spec = spec_for(self.spec, pixels.shape[:2], self.resolution, name)
        labels = self.segment(spec.prepare(pixels, name)[None], pixels.shape[:2]).labels[0].numpy()
        return labels if missing is None else np.where(missing, np.uint8(IGNORE), labels)

    def segment(self, images: Tensor, size: Sequence[int], confidence: bool = False) -> Segmentation:
        """Segment prepared images [B, bands, h, w] at a given size. The result is on the CPU."""
        segmenter = Segmenter(list(self.networks.values()), self.inference)
        with torch.inference_mode(), hardware.autocast(self.device):
            result = segmenter(images.to(self.device), size, confidence=confidence)
        return Segmentation(result.labels.cpu(), result.confidence.cpu())

    def set_window(self, window: int | None) -> None:
        """Use sliding windows of this side, or with 0 the whole image. None changes nothing."""
        if window is not None:
            self.inference = replace(self.inference, window=window or None)


def _as_array(image: object) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the pixels, and those that a file declares to have no data."""
    if isinstance(image, np.ndarray):
        return image, None
    if isinstance(image, Image.Image):
        return pixels_of(ImageOps.exif_transpose(image)), None
    if isinstance(image, str | os.PathLike):
        return read_with_missing(Path(image).expanduser())
    raise UserError(
        f"Cannot segment a {type(image).__name__}. Give a path, an array, a PIL image, a tensor or a list."
    )
