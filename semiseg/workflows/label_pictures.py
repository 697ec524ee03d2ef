"""Drawing a dataset's labels over its images, as training will see them."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from semiseg.datasets.catalog import Catalog
from semiseg.datasets.checks import Findings
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import load
from semiseg.io.folders import OUTPUT_MARKER
from semiseg.io.legend import with_legend
from semiseg.io.pictures import overlay, resize_mask, to_rgb, write_picture

FEWEST_PICTURES = 12
LONGEST_SIDE = 1024
"""Of a larger image, only a part around its rarest class is drawn, since shrinking it would hide faults."""


def draw_labels(catalog: Catalog, findings: Findings, spec: DataSpec, folder: Path) -> list[Path]:
    """Write pictures of some labelled images, each beside its overlay, until every class has been shown."""
    if folder.exists() and any(folder.iterdir()) and not (folder / OUTPUT_MARKER).exists():
        raise UserError(f"--pictures {folder} holds other files. Give a new or empty folder.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / OUTPUT_MARKER).touch()
    for earlier in folder.glob("labels_*.png"):
        earlier.unlink()

    samples = {sample.path: sample for sample in (*catalog.labeled, *catalog.val, *catalog.test)}
    # Images that could not be read, or whose masks could not, are among the errors.
    pixels = {
        path: row for path, row in findings.pixels_by_image.items() if path in findings.digests and row.any()
    }
    written = []
    for number, (path, index) in enumerate(_choose(pixels), 1):
        image = load(samples[path].file, spec).image.permute(1, 2, 0).numpy()
        mask = resize_mask(samples[path].read_mask(), image.shape[:2])
        part = _around(mask == index)
        image, mask = to_rgb(image[part]), mask[part]
        caption = f"{path}, at {spec.scale:.2f} times its size"
        picture = with_legend(
            np.hstack([image, overlay(image, mask)]), spec.classes, np.unique(mask).tolist(), caption
        )
        written.append(folder / f"labels_{number:03d}.png")
        write_picture(written[-1], picture)
    return written


def _choose(pixels: Mapping[str, np.ndarray]) -> list[tuple[str, int]]:
    """Return images, each with the class to show: the richest image of each class, and then a spread."""
    if not pixels:
        return []
    paths, table = list(pixels), np.stack(list(pixels.values()))
    by_rarity = [int(index) for index in np.argsort(table.sum(0), kind="stable") if table[:, index].any()]
    chosen = [(paths[table[:, index].argmax()], index) for index in by_rarity]
    others = [path for path in paths if path not in dict(chosen)]
    room = max(0, FEWEST_PICTURES - len(chosen))
    for path in others[:: max(1, len(others) // max(1, room))][:room]:
        chosen.append((path, next(index for index in by_rarity if pixels[path][index])))
    return chosen


def _around(is_class: np.ndarray) -> tuple[slice, ...]:
    positions = np.flatnonzero(is_class)
    centre = np.unravel_index(positions[len(positions) // 2] if len(positions) else 0, is_class.shape)
    starts = (
        max(0, min(int(at) - LONGEST_SIDE // 2, side - LONGEST_SIDE))
        for at, side in zip(centre, is_class.shape, strict=True)
    )
    return tuple(slice(start, start + LONGEST_SIDE) for start in starts)
