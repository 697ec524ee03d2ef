"""The `export` workflow."""

import logging
from pathlib import Path

from semiseg.errors import UserError
from semiseg.inference.onnx import write_onnx
from semiseg.model import Model
from semiseg.workflows.signature import PathLike, workflow

log = logging.getLogger(__name__)


@workflow
def export(ckpt_path: PathLike, output: PathLike, *, network: str = "best") -> Path:
    """Write an ONNX model for any batch and image size, with preprocessing and class names inside.

    Args:
        ckpt_path: The checkpoint.
        output: The .onnx file.
        network: best, ensemble, or a name such as cnn.

    Returns:
        The file.
    """
    path = Path(output).expanduser()
    if path.suffix.lower() != ".onnx":
        raise UserError(f"--output {output} does not end in .onnx. Give a name such as model.onnx.")
    difference = write_onnx(Model(ckpt_path, network, device="cpu"), path)
    log.info(f"Wrote {path}. In ONNX Runtime its probabilities are within {difference:.1g} of PyTorch's.")
    return path
