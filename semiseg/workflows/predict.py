"""The `predict` command."""

import logging
from collections import Counter, deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
from PIL import Image
from tqdm import tqdm

from semiseg.errors import UserError
from semiseg.inference.streaming import READ_AHEAD_PIXELS, Loaded, batched, load, read_ahead
from semiseg.io.files import atomic_path
from semiseg.io.images import RUN_MARKER, find_images, overlay, to_rgb, write_mask
from semiseg.model import Model
from semiseg.runtime import distributed
from semiseg.workflows.launch import Hardware, ranks

log = logging.getLogger(__name__)


def predict(
    ckpt_path: str,
    input: list[str] | str,
    output: str,
    network: str = "best",
    overlays: bool = False,
    confidence: bool = False,
    window: int | None = None,
    trainer: Hardware = Hardware(),
) -> None:
    """Write one PNG of class indices per image, at its original size and relative path.

    Args:
        ckpt_path: The checkpoint.
        input: An image or a folder, or a list of them.
        output: The folder for the masks.
        network: best, ensemble, or a name such as cnn.
        overlays: Also write each image with its classes' colours, as NAME.overlay.jpg.
        confidence: Also write each pixel's confidence, from 0 to 255, as NAME.confidence.png.
        window: Sliding windows of this side; 0 for the whole image. By default, as in validation.
        trainer: The devices that share the images.
    """
    folder = Path(output).expanduser()
    targets = plan_outputs(
        [Path(each).expanduser() for each in ([input] if isinstance(input, str) else input)], folder
    )
    with ranks(vars(trainer)) as device:
        model = Model(ckpt_path, network, device)
        if window is not None:
            model.inference = replace(model.inference, window=window or None)
        with distributed.first_rank_first():
            folder.mkdir(parents=True, exist_ok=True)
            if not any(folder.iterdir()):
                (folder / RUN_MARKER).touch()  # so that predictions are never taken for images or labels
        share = dict([*targets.items()][distributed.rank() :: distributed.world_size()])
        shares = distributed.gathered(write_predictions(model, share, overlays, confidence))
    skipped = [path for paths in shares for path in paths]
    log.info(f"Wrote {len(targets) - len(skipped)} masks to {folder}.")
    if skipped:
        raise UserError(f"{len(skipped)} images got no mask, such as {skipped[0]}. The reasons are above.")


def write_predictions(
    model: Model, targets: dict[Path, Path], overlays: bool = False, confidence: bool = False
) -> list[Path]:
    """Returns the images that could not be read. Reading and writing overlap with the network's work."""
    skipped: list[Path] = []
    images = read_ahead(targets, partial(load, spec=model.spec), skipped)
    writing: deque[Future[None]] = deque()
    with ThreadPoolExecutor(4) as writers:
        for group, batch in batched(tqdm(images, "Predicting", len(targets), mininterval=1), model.device):
            labels, certainty = model.segment(batch, group[0].size, confidence)
            for index, loaded in enumerate(group):
                extra = certainty[index].numpy() if confidence else None
                writing.append(
                    writers.submit(
                        _write, targets[loaded.path], loaded, labels[index].numpy(), extra, overlays
                    )
                )
            while len(writing) > min(64, READ_AHEAD_PIXELS // labels[0].numel()):
                writing.popleft().result()
        for future in writing:
            future.result()
    return skipped


def plan_outputs(inputs: Sequence[Path], folder: Path) -> dict[Path, Path]:
    """Each image's mask file. It refuses to write over anything but earlier predictions."""
    names: dict[Path, Path] = {}
    for source in inputs:
        if not source.exists():
            raise UserError(f"--input {source} does not exist. Give an image or a folder of images.")
        prefix = Path(source.resolve().name if len(inputs) > 1 else "")
        found = {source / name: prefix / name for name in find_images(source)} if source.is_dir() else {}
        names |= found if source.is_dir() else {source: Path(source.name)}
    if not names:
        raise UserError(f"Found no image in {', '.join(map(str, inputs))}. Check --input.")
    stems = Counter(name.with_suffix("") for name in names.values())
    # a.jpg and a.png would share a.png, so they keep their own suffixes too.
    targets = {
        image: folder / (name.with_suffix(".png") if stems[name.with_suffix("")] == 1 else f"{name}.png")
        for image, name in names.items()
    }
    [(target, count)] = Counter(targets.values()).most_common(1)
    if count > 1:
        raise UserError(f"{count} inputs would be written to {target}. Give their common folder as --input.")
    if not (folder / RUN_MARKER).exists() and (taken := next(filter(Path.exists, targets.values()), None)):
        raise UserError(f"{taken} exists, and is no prediction. Give a new or empty folder as --output.")
    if any(source.resolve() == folder.resolve() for source in inputs):
        raise UserError(
            f"--output {folder} is the input, where masks would pass for labels. Give another folder."
        )
    return targets


def _write(
    target: Path, loaded: Loaded, labels: np.ndarray, certainty: np.ndarray | None, overlays: bool
) -> None:
    write_mask(target, labels)
    if certainty is not None:
        with atomic_path(target.with_suffix(".confidence.png")) as partial_file:
            Image.fromarray(certainty).save(partial_file, compress_level=1)
    if overlays:
        image = cv2.resize(to_rgb(loaded.image.permute(1, 2, 0).numpy()), labels.shape[::-1])
        with atomic_path(target.with_suffix(".overlay.jpg")) as partial_file:
            Image.fromarray(overlay(image, labels)).save(partial_file, quality=90)
