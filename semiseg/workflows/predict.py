"""The `predict` workflow."""

import logging
from dataclasses import dataclass
from pathlib import Path

from semiseg.inference.predictions import plan_outputs, write_predictions
from semiseg.io.folders import OUTPUT_MARKER
from semiseg.model import Model
from semiseg.runtime import distributed
from semiseg.workflows.launch import Hardware, HardwareSettings, launch
from semiseg.workflows.signature import NO_SETTINGS, PathLike, workflow

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PredictResult:
    """The masks that were written."""

    masks: dict[Path, Path]
    """Each image's mask file."""
    skipped: list[Path]
    """The images that could not be read."""
    classes: list[str]
    """What the masks' values stand for."""


@workflow
def predict(
    ckpt_path: PathLike,
    input: list[PathLike] | PathLike,
    output: PathLike,
    *,
    network: str = "best",
    overlays: bool = False,
    confidence: bool = False,
    window: int | None = None,
    trainer: HardwareSettings = NO_SETTINGS,
) -> PredictResult:
    """Write one PNG of class indices per image, at its original size and relative path.

    Args:
        ckpt_path: The checkpoint.
        input: An image or a folder, or a list of them.
        output: The folder for the masks.
        network: best, ensemble, or a name such as cnn.
        overlays: Also write each image with its classes' colours, as NAME.overlay.jpg.
        confidence: Also write each pixel's confidence, from 0 to 255, as NAME.confidence.png.
        window: Sliding windows of this side, or 0 for the whole image. By default, as in the run.
        trainer: The devices that share the images: accelerator, devices and num_nodes.
    """
    inputs = input if isinstance(input, list) else [input]
    folder = Path(output).expanduser()
    masks = plan_outputs([Path(each).expanduser() for each in inputs], folder)
    with launch(Hardware(**trainer)) as device:
        model = Model(ckpt_path, network, device)
        model.set_window(window)
        with distributed.first_rank_first():
            folder.mkdir(parents=True, exist_ok=True)
            if not any(folder.iterdir()):
                (folder / OUTPUT_MARKER).touch()  # So that predictions are never taken for images or labels.
        share = dict(list(masks.items())[distributed.rank() :: distributed.world_size()])
        skipped_here = write_predictions(model, share, overlays=overlays, confidence=confidence)
        skipped = [image for of_rank in distributed.all_gather(skipped_here) for image in of_rank]
    for image in skipped:
        del masks[image]
    log.info(f"Wrote {len(masks)} masks to {folder}.")
    return PredictResult(masks=masks, skipped=skipped, classes=model.classes)
