"""The `predict` workflow."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from semiseg.errors import first_few
from semiseg.inference.areas import Areas, write_areas
from semiseg.inference.outputs import Plan, plan_outputs
from semiseg.inference.predictions import check_resolutions, write_predictions
from semiseg.inference.resolution import Resolution
from semiseg.model import Model
from semiseg.runtime import distributed
from semiseg.workflows.launch import HardwareSettings, launch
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
    kept: list[Path]
    """The masks that were not replaced, because a person has made or edited them."""


@workflow
def predict(
    ckpt_path: PathLike,
    input: list[PathLike] | PathLike,
    output: PathLike,
    *,
    network: str = "best",
    format: Literal["masks", "coco", "geojson"] = "masks",
    resolution: Resolution = "auto",
    overlays: bool = False,
    confidence: bool = False,
    window: int | None = None,
    trainer: HardwareSettings = NO_SETTINGS,
) -> PredictResult:
    """Write each image's mask, as a PNG or a GeoTIFF, and a table of the classes' areas.

    Args:
        ckpt_path: The checkpoint.
        input: An image or a folder, or a list of them.
        output: The folder for the masks.
        network: best, ensemble, or a name such as cnn.
        format: coco or geojson also writes the regions as polygons.
        resolution: For images of another size than in training: rescale photos, or keep a mosaic's.
        overlays: Also write each image with its classes' colours, as NAME.overlay.jpg.
        confidence: Also write each pixel's confidence, from 0 to 255, as NAME.confidence.png.
        window: Sliding windows of this side, or 0 for the whole image. By default, as in the run.
        trainer: The devices that share the images: accelerator, devices and num_nodes.
    """
    inputs = input if isinstance(input, list) else [input]
    folder = Path(output).expanduser()
    with launch(trainer) as device:
        model = Model(ckpt_path, network, device, resolution=resolution)
        model.set_window(window)
        sources = [Path(each).expanduser() for each in inputs]
        with distributed.first_rank_first():
            plan = plan_outputs(sources, folder, bands=model.spec.bands, pages=model.record.data.get("pages"))
        check_resolutions(model, plan.masks)
        distributed.barrier()  # No rank may write while another is still looking at what is there.
        folder.mkdir(parents=True, exist_ok=True)
        share = dict(list(plan.masks.items())[distributed.rank() :: distributed.world_size()])
        areas: dict[Path, Areas] = {}
        for of_rank in distributed.all_gather(
            write_predictions(model, share, folder, overlays=overlays, confidence=confidence)
        ):
            areas |= of_rank
        skipped = [image for image in plan.masks if image not in areas]
        for image in skipped:
            del plan.masks[image]
        if distributed.rank() == 0:
            write_areas(
                folder, {plan.names[image].as_posix(): areas[image] for image in plan.masks}, model.classes
            )
            _write_polygons(format, plan, folder, model.classes)
    if plan.kept:
        log.warning(f"Kept {len(plan.kept)} masks that a person has made or edited: {first_few(plan.kept)}.")
    if plan.not_images:
        log.warning(
            f"{len(plan.not_images)} files are no images, and get no mask: {first_few(plan.not_images)}."
        )
    log.info(f"Wrote {len(plan.masks)} masks to {folder}.")
    return PredictResult(masks=plan.masks, skipped=skipped, classes=model.classes, kept=plan.kept)


def _write_polygons(format: str, plan: Plan, folder: Path, classes: list[str]) -> None:
    if format == "masks":
        return
    from semiseg.inference import polygons  # GDAL is slow to import.

    if format == "coco":
        masks = {plan.names[image].as_posix(): mask for image, mask in plan.masks.items()}
        polygons.write_coco(folder / "predictions.coco.json", masks, classes)
    else:
        for mask in plan.masks.values():
            polygons.write_geojson(mask, classes)
