"""A trained model, for use from Python and by the commands."""

from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from semiseg.errors import UserError
from semiseg.inference.checkpoint import load_network, read_checkpoint
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import Inference, Segmenter
from semiseg.io.images import read_image
from semiseg.runtime import hardware


class Model:
    """The networks of a checkpoint, ready to segment.

    Args:
        ckpt_path: A checkpoint.
        network: `best` (on validation), `ensemble`, or a name: mutual learning has `cnn` and `transformer`.
        device: By default a GPU, if there is one.
        inference: Replaces the rule that the run validated with.
        allow: Class paths of networks from outside semiseg that the checkpoint may name.
    """

    def __init__(
        self,
        ckpt_path: str | Path,
        network: str = "best",
        device: str | torch.device | None = None,
        inference: Inference | None = None,
        allow: Collection[str] = (),
    ) -> None:
        checkpoint = read_checkpoint(ckpt_path)
        self.stored = checkpoint["semiseg"]
        names = list(self.stored["networks"])
        choices = {"best": [self.stored["best"]], "ensemble": names} | {name: [name] for name in names}
        if network not in choices:
            raise UserError(f"{ckpt_path} has no network {network!r}. Choose from {', '.join(choices)}.")
        self.device = torch.device(device or hardware.best_device())
        self.spec = DataSpec(**self.stored["spec"])
        self.classes = self.spec.classes
        self.inference = inference or Inference(**self.stored["inference"])
        self.networks = {
            name: load_network(checkpoint, name, allow).to(self.device) for name in choices[network]
        }

    def __call__(self, image: str | Path | np.ndarray) -> np.ndarray:
        """Class indices, uint8 [H, W], for an image file or an array [H, W, bands] (RGB order)."""
        name = "The image" if isinstance(image, np.ndarray) else str(image)
        pixels = image if isinstance(image, np.ndarray) else read_image(Path(image))
        if pixels.ndim == 2:
            pixels = pixels[..., None].repeat(self.spec.bands, 2)
        return self.segment(self.spec.prepare(pixels, name)[None], pixels.shape[:2])[0][0].numpy()

    def segment(self, images: Tensor, size: Sequence[int], confidence: bool = False) -> tuple[Tensor, Tensor]:
        """`Segmenter`'s result for prepared images, on the CPU."""
        segmenter = Segmenter(list(self.networks.values()), self.inference)
        with torch.inference_mode(), hardware.autocast(self.device):
            labels, certainty = segmenter(images.to(self.device), size, confidence)
        return labels.cpu(), certainty.cpu()
