"""Masks and images as people see them: the palette, overlays, and writing them to files."""

import colorsys
from collections.abc import Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, PngImagePlugin

from semiseg import IGNORE
from semiseg.io.files import atomic_path

STRIP_ROWS = 256
"""Huge images are converted this many rows at a time, so that they need no float copy."""


def _palette() -> np.ndarray:
    colours = [(0.0, 0.0, 0.0)]
    for index in range(254):
        # Steps of the golden ratio keep the hues of the first few classes far apart.
        hue = 0.618034 * index % 1
        saturation = (0.85, 0.55)[index // 3 % 2]
        brightness = (0.95, 0.8, 0.65)[index % 3]
        colours.append(colorsys.hsv_to_rgb(hue, saturation, brightness))
    colours.append((1.0, 1.0, 1.0))
    return np.round(np.array(colours) * 255).astype(np.uint8)


PALETTE = _palette()
"""A distinct colour for each mask value: black for class 0, white for ignored pixels."""


def to_rgb(image: np.ndarray) -> np.ndarray:
    """Return the first three bands as uint8 for display. Deeper images are stretched to their own range."""
    image = np.atleast_3d(image)
    image = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    if image.dtype == np.uint8:
        return np.ascontiguousarray(image)
    step = max(1, max(image.shape) // 512)
    low, high = np.percentile(image[::step, ::step], (1, 99), axis=(0, 1))
    gain = 255 / np.where(high > low, high - low, 1)
    rgb = np.empty(image.shape, np.uint8)
    for top in range(0, len(image), STRIP_ROWS):
        strip = slice(top, top + STRIP_ROWS)
        rgb[strip] = ((image[strip] - low) * gain).clip(0, 255)
    return rgb


def overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Blend an image with its classes' colours. Ignored pixels show the image alone."""
    rgb = to_rgb(image)
    blend = (PALETTE // 2)[mask]
    blend += rgb // 2
    np.copyto(blend, rgb, where=(mask == IGNORE)[..., None])
    return blend


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize a mask to a height and width, by the value under each new pixel's centre."""
    height, width = size
    return cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT)


def write_picture(
    path: Path, picture: np.ndarray | Image.Image, notes: Mapping[str, str] | None = None
) -> None:
    """Write a PNG or JPEG atomically, favouring speed over size."""
    if isinstance(picture, np.ndarray):
        picture = Image.fromarray(picture)
    texts = PngImagePlugin.PngInfo()
    for key, text in (notes or {}).items():
        texts.add_text(key, text)
    with atomic_path(path) as temporary:
        picture.save(temporary, compress_level=1, quality=90, pnginfo=texts)


def write_mask(path: Path, mask: np.ndarray, notes: Mapping[str, str] | None = None) -> None:
    """Write class indices as a palette PNG, which shows in colour and reads back as indices."""
    picture = Image.fromarray(np.asarray(mask, np.uint8))
    picture.putpalette(PALETTE.tobytes())
    write_picture(path, picture, notes)
