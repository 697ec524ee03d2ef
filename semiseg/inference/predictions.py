"""Predicting many image files, and writing their masks."""

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from semiseg import IGNORE
from semiseg.inference.streaming import READ_AHEAD_PIXELS, Loaded, batched, load, read_ahead
from semiseg.io.pictures import overlay, to_rgb, write_picture
from semiseg.io.predicted import write_prediction
from semiseg.model import Model

WRITER_THREADS = 4
MOST_WAITING = 64


def write_predictions(
    model: Model, masks: dict[Path, Path], folder: Path, *, overlays: bool = False, confidence: bool = False
) -> list[Path]:
    """Write each image's mask below `folder`, and return the images that could not be read.

    Reading and writing overlap with the network's work.
    """
    skipped: list[Path] = []
    images = read_ahead(masks, partial(load, spec=model.spec), skipped)
    progress = tqdm(images, desc="Predicting", total=len(masks), mininterval=1)
    writing: deque[Future[None]] = deque()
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
                )
                writing.append(job)
            while len(writing) > min(MOST_WAITING, READ_AHEAD_PIXELS // group[0].area):
                writing.popleft().result()
        for job in writing:
            job.result()
    return skipped


def _write(
    path: Path,
    folder: Path,
    *,
    labels: np.ndarray,
    missing: np.ndarray | None,
    confidence: np.ndarray | None,
    overlay_on: Loaded | None,
) -> None:
    if missing is not None:
        labels = np.where(missing, np.uint8(IGNORE), labels)
    write_prediction(path, labels, listed_in=folder)
    if confidence is not None:
        write_picture(path.with_suffix(".confidence.png"), confidence)
    if overlay_on is not None:
        height, width = labels.shape
        image = cv2.resize(to_rgb(overlay_on.image.permute(1, 2, 0).numpy()), (width, height))
        write_picture(path.with_suffix(".overlay.jpg"), overlay(image, labels))
