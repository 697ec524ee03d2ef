"""The pictures that the page shows."""

import io
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageDraw

from semiseg.io.images import read_image
from semiseg.io.legend import font
from semiseg.io.pictures import PALETTE, resize_mask, to_rgb

WHOLE_SIDE = 1280
CLOSE_SIDE = 480
NAMED_SHARE = 0.002
"""A predicted region gets its class's name written on it from this share of the image."""


@lru_cache(maxsize=4)
def _pixels(file: Path) -> np.ndarray:
    return to_rgb(read_image(file))


def whole_view(file: Path) -> bytes:
    """Return a JPEG of the upright image."""
    picture = Image.fromarray(_pixels(file))
    picture.thumbnail((WHOLE_SIDE, WHOLE_SIDE))
    return _encoded(picture, "JPEG")


def close_view(file: Path, x: int, y: int, reach: int) -> bytes:
    """Return a JPEG of the pixels within `reach` of one, which lies in its middle."""
    pixels = _pixels(file)
    top, left = max(0, y - reach), max(0, x - reach)
    part = Image.fromarray(pixels[top : y + reach + 1, left : x + reach + 1])
    side, corner_x, corner_y = 2 * reach + 1, x - reach - left, y - reach - top
    box = (corner_x, corner_y, corner_x + side, corner_y + side)
    return _encoded(part.crop(box).resize((CLOSE_SIDE, CLOSE_SIDE), Image.Resampling.BICUBIC), "JPEG")


def prediction_view(labels: np.ndarray, classes: Sequence[str]) -> bytes:
    """Return a translucent PNG of labels [H, W], with outlines and names besides the colours."""
    scale = 900 / max(labels.shape)
    labels = resize_mask(
        labels, (max(1, round(scale * labels.shape[0])), max(1, round(scale * labels.shape[1])))
    )
    layer = np.dstack([PALETTE[labels], np.full(labels.shape, 110, np.uint8)])
    layer[cv2.morphologyEx(labels, cv2.MORPH_GRADIENT, np.ones((2, 2), np.uint8)) > 0] = 255
    picture = Image.fromarray(layer)
    pen = ImageDraw.Draw(picture)
    for index in np.unique(labels).tolist():
        inside = np.pad(labels == index, 1).astype(np.uint8)
        _, regions, statistics, _ = cv2.connectedComponentsWithStats(inside)
        depth = cv2.distanceTransform(inside, cv2.DIST_L2, 3)
        for region in np.flatnonzero(statistics[1:, cv2.CC_STAT_AREA] >= NAMED_SHARE * labels.size) + 1:
            y, x = np.unravel_index(np.where(regions == region, depth, 0).argmax(), depth.shape)
            pen.text(
                (int(x), int(y)),
                classes[index],
                "white",
                font(16),
                anchor="mm",
                stroke_width=2,
                stroke_fill="black",
            )
    return _encoded(picture, "PNG")


def _encoded(picture: Image.Image, format: str) -> bytes:
    picture.save(content := io.BytesIO(), format, quality=92, compress_level=1)
    return content.getvalue()
