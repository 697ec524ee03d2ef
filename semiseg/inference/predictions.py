"""Predicting many image files, and writing their masks."""

from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from tqdm import tqdm

from semiseg.errors import UserError
from semiseg.inference.streaming import READ_AHEAD_PIXELS, Loaded, batched, load, read_ahead
from semiseg.io.folders import OUTPUT_MARKER, find_images
from semiseg.io.pictures import overlay, to_rgb, write_mask, write_picture
from semiseg.model import Model

WRITER_THREADS = 4
MOST_WAITING = 64


def plan_outputs(inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Return each image's mask file. It refuses to write over anything but earlier predictions."""
    names: dict[Path, Path] = {}
    for source in inputs:
        if not source.exists():
            raise UserError(f"--input {source} does not exist. Give an image or a folder of images.")
        if source.is_dir():
            prefix = Path(source.resolve().name if len(inputs) > 1 else "")
            names |= {source / name: prefix / name for name in find_images(source)}
        else:
            names[source] = Path(source.name)
    if not names:
        raise UserError(f"Found no image in {', '.join(str(source) for source in inputs)}. Check --input.")

    stems = Counter(name.with_suffix("") for name in names.values())
    masks = {}
    for image, name in names.items():
        # a.jpg and a.png would share a.png, so they keep their own suffixes too.
        is_unique = stems[name.with_suffix("")] == 1
        masks[image] = folder / (name.with_suffix(".png") if is_unique else f"{name}.png")
    [(commonest, count)] = Counter(masks.values()).most_common(1)
    if count > 1:
        raise UserError(
            f"{count} inputs would be written to {commonest}. Give their common folder as --input."
        )
    if not (folder / OUTPUT_MARKER).exists():
        for mask in masks.values():
            if mask.exists():
                raise UserError(
                    f"{mask} exists, and is not a prediction. Give a new or empty folder as --output."
                )
    if any(source.resolve() == folder.resolve() for source in inputs):
        raise UserError(
            f"--output {folder} is the input, where masks would pass for labels. Give another folder."
        )
    return masks


def write_predictions(
    model: Model, masks: dict[Path, Path], *, overlays: bool = False, confidence: bool = False
) -> list[Path]:
    """Write each image's mask, and return the images that could not be read.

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
                    labels=result.labels[index].numpy(),
                    confidence=result.confidence[index].numpy() if confidence else None,
                    overlay_on=loaded if overlays else None,
                )
                writing.append(job)
            while len(writing) > min(MOST_WAITING, READ_AHEAD_PIXELS // group[0].area):
                writing.popleft().result()
        for job in writing:
            job.result()
    return skipped


def _write(path: Path, labels: np.ndarray, confidence: np.ndarray | None, overlay_on: Loaded | None) -> None:
    write_mask(path, labels)
    if confidence is not None:
        write_picture(path.with_suffix(".confidence.png"), confidence)
    if overlay_on is not None:
        height, width = labels.shape
        image = cv2.resize(to_rgb(overlay_on.image.permute(1, 2, 0).numpy()), (width, height))
        write_picture(path.with_suffix(".overlay.jpg"), overlay(image, labels))
