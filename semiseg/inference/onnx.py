"""A model as an ONNX file, with its preprocessing inside."""

import json
import warnings
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import mean_logits
from semiseg.io.files import atomic_path
from semiseg.model import Model

TOLERANCE = 5e-3
TRACED_SHAPE = (2, 331, 417)
CHECKED_SHAPES = ((1, 150, 233), (2, 301, 97))


class _Pipeline(nn.Module):
    """From images [B, H, W, bands] as they are read to labels [B, H, W] and probabilities [B, C, H, W]."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.networks = nn.ModuleList(model.networks.values())
        self.spec = model.spec

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        pixels = self.spec.rescale(self.spec.to_byte_range(image.permute(0, 3, 1, 2)))
        logits = mean_logits([network(pixels).logits for network in self.networks])
        logits = F.interpolate(logits, image.shape[1:3], mode="bilinear")
        return logits.argmax(1).to(torch.uint8), logits.softmax(1)


def write_onnx(model: Model, path: Path) -> float:
    """Write a model that is on the CPU, if ONNX Runtime agrees with it. Return the largest difference."""
    pipeline = _Pipeline(model).eval().to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    dynamic = torch.export.Dim.DYNAMIC
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            pipeline,
            (_random_images(model.spec, TRACED_SHAPE),),
            input_names=["image"],
            output_names=["labels", "probabilities"],
            dynamic_shapes=({0: dynamic, 1: dynamic, 2: dynamic},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(model.classes, ensure_ascii=False)
    with atomic_path(path) as temporary:
        program.save(temporary, external_data=False)
        difference = _largest_difference(temporary, pipeline)
        if not difference <= TOLERANCE:
            raise UserError(
                f"ONNX Runtime's probabilities differ from PyTorch's by {difference:.2g}, so {path} was "
                "not written. This network does not export faithfully; use `predict`, or another network."
            )
    return difference


def _random_images(spec: DataSpec, shape: tuple[int, int, int]) -> Tensor:
    """Draw images in the model's own range: uint8, or float32 for deeper ones."""
    images = np.random.default_rng(0).integers(0, 256, (*shape, spec.bands), dtype=np.uint8)
    if spec.value_range is None:
        return torch.from_numpy(images)
    low, high = np.array(spec.value_range, np.float32)
    return torch.from_numpy(low + images * ((high - low) / 255))


@torch.no_grad()
def _largest_difference(path: Path, pipeline: _Pipeline) -> float:
    onnxruntime.disable_telemetry_events()
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    differences = []
    for shape in CHECKED_SHAPES:
        images = _random_images(pipeline.spec, shape)
        (exported,) = session.run(["probabilities"], {"image": images.numpy()})
        _, original = pipeline(images)
        differences.append(np.abs(exported - original.numpy()).max())
    return float(np.max(differences))
