"""Geometric augmentation. Every draw comes from the generator that is passed in."""

import cv2
import numpy as np

from semiseg import IGNORE
from semiseg.io.pictures import resize_mask


def weak_view(
    image: np.ndarray,
    mask: np.ndarray | None,
    rng: np.random.Generator,
    *,
    crop_size: int,
    scale_range: tuple[float, float],
    flip: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """Rescale, pad, crop and flip an image [H, W, bands] and its mask, which is all 0 if not given.

    Padding is IGNORE in the mask. The source is cut before it is resized, so the cost follows the crop.
    """
    scale = rng.uniform(*scale_range)
    rows, height = _random_span(image.shape[0], crop_size, scale, rng)
    columns, width = _random_span(image.shape[1], crop_size, scale, rng)
    view = np.zeros((crop_size, crop_size, image.shape[2]), np.uint8)
    view[:height, :width] = _resize(image[rows, columns], height, width)
    labels = np.full((crop_size, crop_size), IGNORE, np.uint8)
    labels[:height, :width] = 0 if mask is None else resize_mask(mask[rows, columns], (height, width))
    if flip and rng.random() < 0.5:
        return _mirror(view, labels)
    return view, labels


def rescaled_view(
    image: np.ndarray, mask: np.ndarray, rng: np.random.Generator, *, scale: float, mirror: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Rescale an image [H, W, bands] and its mask, and cut them at random to at most their former size."""
    rows, height = _random_span(image.shape[0], image.shape[0], scale, rng)
    columns, width = _random_span(image.shape[1], image.shape[1], scale, rng)
    view = _resize(image[rows, columns], height, width)
    labels = resize_mask(mask[rows, columns], (height, width))
    return _mirror(view, labels) if mirror else (view, labels)


def _random_span(side: int, longest: int, scale: float, rng: np.random.Generator) -> tuple[slice, int]:
    """Draw a part of an axis that is at most `longest` once rescaled. Return it, and that length."""
    length = min(side, max(1, round(longest / scale)))
    start = rng.integers(side - length + 1)
    rescaled_length = longest if length < side else min(longest, max(1, round(side * scale)))
    return slice(start, start + length), rescaled_length


def _resize(image: np.ndarray, height: int, width: int) -> np.ndarray:
    return np.atleast_3d(cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR))


def _mirror(image: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return np.atleast_3d(cv2.flip(image, 1)), cv2.flip(mask, 1)
