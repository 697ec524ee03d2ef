"""The `export` command."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.errors import UserError
from semiseg.inference.tiling import mean_logits
from semiseg.io.files import atomic_path
from semiseg.model import Model

log = logging.getLogger(__name__)
TOLERANCE = 5e-3
CHECKED_SHAPES = ((1, 150, 233), (2, 301, 97))


class Deployed(nn.Module):
    """From images [B, H, W, bands] as they are read to labels [B, H, W] and probabilities [B, C, H, W]."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.networks, self.spec = nn.ModuleList(model.networks.values()), model.spec
        self.gain, self.offset = (nn.Buffer(torch.from_numpy(each)) for each in model.spec.gain_and_offset())

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = (image.float() * self.gain + self.offset).clamp(0, 255).round().permute(0, 3, 1, 2)
        pixels = self.spec.rescale(pixels)
        logits = mean_logits([network(pixels).logits for network in self.networks])
        logits = F.interpolate(logits, image.shape[1:3], mode="bilinear")
        return logits.argmax(1).to(torch.uint8), logits.softmax(1)


def export(ckpt_path: str, output: str, network: str = "best") -> None:
    """Write an ONNX model for any batch and image size, with preprocessing and class names inside.

    Args:
        ckpt_path: The checkpoint.
        output: The .onnx file.
        network: best, ensemble, or a name such as cnn.
    """
    target = Path(output).expanduser()
    if target.suffix.lower() != ".onnx":
        raise UserError(f"--output {output} does not end in .onnx. Give a name such as model.onnx.")
    model = Model(ckpt_path, network, "cpu")
    deployed = Deployed(model).eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    free = torch.export.Dim.DYNAMIC
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            deployed,
            (_noise(model, (2, 331, 417)),),
            input_names=["image"],
            output_names=["labels", "probabilities"],
            dynamic_shapes=({0: free, 1: free, 2: free},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(model.classes, ensure_ascii=False)
    with atomic_path(target) as partial:
        program.save(partial, external_data=False)
        difference = _largest_difference(partial, deployed, model)
        if not difference <= TOLERANCE:
            raise UserError(
                f"ONNX Runtime's probabilities differ from PyTorch's by {difference:.2g}, so {target} was "
                "not written. This network does not export faithfully; use `predict`, or another network."
            )
    log.info(f"Wrote {target}. In ONNX Runtime its probabilities are within {difference:.1g} of PyTorch's.")


def _noise(model: Model, shape: tuple[int, int, int]) -> Tensor:
    """Random images in the model's own range: uint8, or float32 for deeper ones."""
    image = np.random.default_rng(0).integers(0, 256, (*shape, model.spec.bands), dtype=np.uint8)
    gain, offset = model.spec.gain_and_offset()
    return torch.from_numpy(image if model.spec.value_range is None else (image - offset) / gain)


@torch.no_grad()
def _largest_difference(path: Path, deployed: Deployed, model: Model) -> float:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    images = [_noise(model, shape) for shape in CHECKED_SHAPES]
    gaps = [session.run(["probabilities"], {"image": x.numpy()})[0] - deployed(x)[1].numpy() for x in images]
    return float(np.max([np.abs(gap).max() for gap in gaps]))
