"""The `export` workflow."""

import logging
from pathlib import Path

from semiseg.errors import UserError, require_within
from semiseg.inference.onnx import write_onnx
from semiseg.inference.resolution import Resolution
from semiseg.model import Model
from semiseg.workflows.signature import PathLike, workflow

LONGEST_SIDE = 12_000
log = logging.getLogger(__name__)


@workflow
def export(
    ckpt_path: PathLike,
    output: PathLike,
    *,
    network: str = "best",
    size: tuple[int, int] | None = None,
    resolution: Resolution = "auto",
    probabilities: bool = True,
) -> Path:
    """Write an ONNX model, with preprocessing and class names inside.

    Args:
        ckpt_path: The checkpoint.
        output: The .onnx file.
        network: best, ensemble, or a name such as cnn.
        size: [HEIGHT,WIDTH] of one image, as TensorRT and OpenVINO prefer. By default any size and batch.
        resolution: With a size, as for `predict`.
        probabilities: False leaves out that output, which is quicker.

    Returns:
        The file.
    """
    path = Path(output).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UserError(f"--output {output} does not end in .onnx. Give a name such as model.onnx.")
    if size:
        require_within(1, LONGEST_SIDE, height=size[0], width=size[1])
    write_onnx(Model(ckpt_path, network, device="cpu", resolution=resolution), path, size, probabilities)
    log.info(f"Wrote {path}. ONNX Runtime agrees with PyTorch on it.")
    return path
