"""A model as an ONNX file, with its preprocessing inside."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.errors import UserError
from semiseg.inference.resolution import spec_for
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import mean_logits
from semiseg.io.files import atomic_path
from semiseg.model import Model

TOLERANCE = 5e-3
MOST_DISAGREEMENT = 0.01
"""The share of the labels of random images that may differ. On noise, many pixels are ties."""
TRACED_SHAPE = (2, 331, 417)
CHECKED_SHAPES = ((1, 150, 233), (2, 301, 97))


class _Pipeline(nn.Module):
    """From images [B, H, W, bands] as they are read to labels [B, H, W] and probabilities [B, C, H, W]."""

    def __init__(self, model: Model, size: Sequence[int] | None, probabilities: bool) -> None:
        super().__init__()
        self.networks = nn.ModuleList(model.networks.values())
        self.spec = spec_for(model.spec, size, model.resolution, "--size") if size else model.spec
        self.probabilities = probabilities
        self.resampling = _Resampling(size, self.spec.scale) if size and self.spec.scale != 1 else None

    def forward(self, image: Tensor) -> tuple[Tensor, ...]:
        # TensorRT can do nothing with uint8 but cast it from and to floats.
        pixels = self.spec.to_byte_range(image.float().permute(0, 3, 1, 2))
        pixels = self.resampling(pixels) if self.resampling else self.spec.rescale(pixels)
        logits = mean_logits([network(pixels).logits for network in self.networks])
        labels = F.interpolate(logits, image.shape[1:3], mode="bilinear").argmax(1).float().to(torch.uint8)
        if not self.probabilities:
            return (labels,)
        # A runtime computes every output, asked for or not, so the softmax comes before the upsampling.
        return labels, F.interpolate(logits.softmax(1), image.shape[1:3], mode="bilinear")


class _Resampling(nn.Module):
    """`DataSpec.rescale` for one size, as two matrix products. TensorRT has no antialiased resizing."""

    rows: Tensor
    columns: Tensor

    def __init__(self, size: Sequence[int], scale: float) -> None:
        super().__init__()
        for name, side in zip(("rows", "columns"), size, strict=True):
            shape = max(1, int(side * scale + 0.5)), side
            weights = F.interpolate(torch.eye(side)[None, None], shape, mode="bilinear", antialias=True)
            self.register_buffer(name, weights[0, 0])

    def forward(self, images: Tensor) -> Tensor:
        return self.rows @ images @ self.columns.T


def write_onnx(
    model: Model, path: Path, size: Sequence[int] | None = None, probabilities: bool = True
) -> None:
    """Write a CPU model, for any batch and size or for one image of `size`, if ONNX Runtime agrees."""
    pipeline = _Pipeline(model, size, probabilities).eval()
    pipeline.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
    shapes = [(1, size[0], size[1])] if size else CHECKED_SHAPES
    dynamic = torch.export.Dim.DYNAMIC
    with warnings.catch_warnings(action="ignore"):
        program = torch.onnx.export(
            pipeline,
            (_random_images(model.spec, shapes[0] if size else TRACED_SHAPE),),
            input_names=["image"],
            output_names=["labels", "probabilities"] if probabilities else ["labels"],
            dynamic_shapes=None if size else ({0: dynamic, 1: dynamic, 2: dynamic},),
            verbose=False,
        )
    assert program is not None
    program.model.metadata_props["classes"] = json.dumps(model.classes, ensure_ascii=False)
    onnxruntime.disable_telemetry_events()
    with atomic_path(path) as temporary:
        program.save(temporary, external_data=False)
        if size:
            _fold_constants(temporary)
        if difference := _difference(temporary, pipeline, shapes):
            raise UserError(
                f"In ONNX Runtime, {difference}, so {path} was not written. This network does not export "
                "faithfully; use `predict`, or another network."
            )


def _fold_constants(path: Path) -> None:
    """At a fixed size, the resizing of a Transformer's position embedding can be done once and for all."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options, providers=["CPUExecutionProvider"])


def _random_images(spec: DataSpec, shape: tuple[int, int, int]) -> Tensor:
    """Draw images in the model's own range: uint8, or float32 for deeper ones."""
    images = np.random.default_rng(0).integers(0, 256, (*shape, spec.bands), dtype=np.uint8)
    if spec.value_range is None:
        return torch.from_numpy(images)
    low, high = np.array(spec.value_range, np.float32)
    return torch.from_numpy(low + images * ((high - low) / 255))


@torch.no_grad()
def _difference(path: Path, pipeline: _Pipeline, shapes: Sequence[tuple[int, int, int]]) -> str | None:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    for shape in shapes:
        images = _random_images(pipeline.spec, shape)
        labels, *probabilities = session.run(None, {"image": images.numpy()})
        our_labels, *our_probabilities = pipeline(images)
        for exported, original in zip(probabilities, our_probabilities, strict=True):
            if not (largest := np.abs(exported - original.numpy()).max()) <= TOLERANCE:
                return f"the probabilities differ from PyTorch's by {largest:.2g}"
        if (share := (labels != our_labels.numpy()).mean()) > MOST_DISAGREEMENT:
            return f"{share:.0%} of the labels differ from PyTorch's"
    return None
