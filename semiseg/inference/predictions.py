"""Predicting many image files, and writing their masks."""

import logging
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from semiseg import IGNORE
from semiseg.errors import UserError, first_few
from semiseg.inference.areas import Areas
from semiseg.inference.resolution import spec_for
from semiseg.inference.streaming import READ_AHEAD_PIXELS, Loaded, batched, load, read_ahead
from semiseg.io.images import is_tiff, read_header
from semiseg.io.pictures import overlay, to_rgb, write_picture
from semiseg.io.predicted import write_prediction
from semiseg.model import Model

WRITER_THREADS = 4
MOST_WAITING = 64
log = logging.getLogger(__name__)


def write_predictions(
    model: Model, masks: dict[Path, Path], folder: Path, *, overlays: bool = False, confidence: bool = False
) -> dict[Path, Areas]:
    """Write each image's mask below `folder`. Return the areas, for the images that could be read.

    Reading and writing overlap with the network's work.
    """
    areas = {}
    for mosaic in (image for image, mask in masks.items() if is_tiff(mask)):
        from semiseg.inference.mosaics import predict_mosaic  # GDAL is slow to import.

        try:
            areas[mosaic] = Areas(
                *predict_mosaic(
                    model, mosaic, masks[mosaic], folder, overlays=overlays, confidence=confidence
                )
            )
        except UserError as error:
            log.warning(f"Skipping {mosaic.name}: {error}")

    whole = [image for image, mask in masks.items() if not is_tiff(mask)]
    images = read_ahead(whole, partial(load, spec=model.spec, resolution=model.resolution), skipped=[])
    progress = tqdm(images, desc="Predicting", total=len(whole), mininterval=1, disable=not whole)
    jobs: dict[Path, Future[Areas]] = {}
    writing: deque[Future[Areas]] = deque()
    with ThreadPoolExecutor(WRITER_THREADS) as writers:
        for group, batch in batched(progress, model.device):
            result = model.segment(batch, group[0].size, confidence=confidence)
            for index, loaded in enumerate(group):
                job = writers.submit(
                    _write,
                    masks[loaded.path],
                    folder,
                    labels=result.labels[index].numpy(),
                    missing=loaded.missing,
                    confidence=result.confidence[index].numpy() if confidence else None,
                    overlay_on=loaded if overlays else None,
                    classes=model.classes,
                )
                writing.append(job)
                jobs[loaded.path] = job
            while len(writing) > min(MOST_WAITING, READ_AHEAD_PIXELS // group[0].area):
                writing.popleft().result()
    return areas | {image: job.result() for image, job in jobs.items()}


def check_resolutions(model: Model, masks: dict[Path, Path]) -> None:
    """Stop before any work if an image's resolution is in doubt, and say how many are rescaled."""
    rescaled = []
    for image in (image for image, mask in masks.items() if not is_tiff(mask)):
        try:
            size = read_header(image).size
        except UserError:  # It is named when it is read.
            continue
        if spec_for(model.spec, size, model.resolution, str(image)) is not model.spec:
            rescaled.append(image)
    if rescaled and model.resolution == "auto":
        log.warning(
            f"{len(rescaled)} images have the training images' shape but not their size, and are rescaled "
            f"to it: {first_few(rescaled)}. If they are mosaics or crops, add --resolution keep."
        )


def _write(
    path: Path,
    folder: Path,
    *,
    labels: np.ndarray,
    missing: np.ndarray | None,
    confidence: np.ndarray | None,
    overlay_on: Loaded | None,
    classes: list[str],
) -> Areas:
    if missing is not None:
        labels = np.where(missing, np.uint8(IGNORE), labels)
    write_prediction(path, labels, listed_in=folder)
    pixels = np.bincount(labels.ravel(), minlength=len(classes))
    if confidence is not None:
        write_picture(path.with_suffix(".confidence.png"), confidence)
    if overlay_on is not None:
        height, width = labels.shape
        image = cv2.resize(to_rgb(overlay_on.image.permute(1, 2, 0).numpy()), (width, height))
        from semiseg.io.legend import with_legend  # Its font is slow to find.

        write_picture(
            path.with_suffix(".overlay.jpg"),
            with_legend(overlay(image, labels), classes, np.flatnonzero(pixels).tolist()),
        )
    return Areas(pixels[: len(classes)].copy())
