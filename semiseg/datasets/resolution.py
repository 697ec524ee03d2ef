"""How finely a network sees the data, in values and in pixels. Both follow the labelled objects."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.samples import Sample
from semiseg.io.images import read_image, read_with_missing

ValueRange = list[list[float]]
"""The values of each band that stand for black, and those that stand for white."""
RANGE_IMAGES = 64
IMAGES_PER_CLASS = 3


def range_of(image: np.ndarray, missing: np.ndarray | None) -> ValueRange | None:
    """Return an image's robust low and high values, or None if it has no data at all."""
    step = max(1, max(image.shape[:2]) // 512)
    pixels = image[::step, ::step]
    pixels = pixels.reshape(-1, image.shape[2]) if missing is None else pixels[~missing[::step, ::step]]
    return np.percentile(pixels, (0.1, 99.9), axis=0).tolist() if len(pixels) else None


def common_range(ranges: Sequence[ValueRange | None]) -> ValueRange | None:
    """Join some images' ranges, leaving out the extremes and those with other bands than the first."""
    known = [each for each in ranges if each]
    if not known:
        return None
    lows, highs = np.swapaxes([each for each in known if len(each[0]) == len(known[0][0])], 0, 1)
    low = np.percentile(lows, 5, axis=0, method="lower")
    high = np.percentile(highs, 95, axis=0, method="higher")
    return [low.tolist(), np.where(high > low, high, low + 1).tolist()]


def measure_value_range(paths: Sequence[Path]) -> ValueRange | None:
    """Measure robust low and high values of each band on an even sample of images. 8-bit ones have none."""
    images = map(read_with_missing, paths[:: max(1, len(paths) // RANGE_IMAGES)])
    return common_range([range_of(image, missing) for image, missing in images if image.dtype != np.uint8])


def widened_to_classes(value_range: ValueRange, samples: Sequence[Sample], pixels: np.ndarray) -> ValueRange:
    """Widen a range to the usual values of every class, however few its `pixels` [samples, classes] are."""
    low, high = np.array(value_range)
    richest = np.argsort(-pixels, axis=0, kind="stable")[:IMAGES_PER_CLASS]
    for position in list(dict.fromkeys(richest.ravel().tolist()))[:RANGE_IMAGES]:
        image, mask = read_image(samples[position].file), samples[position].read_mask()
        for index in np.flatnonzero((richest == position).any(0)):
            if len(values := image[mask == index]):
                usual_low, usual_high = np.percentile(values[:: 1 + len(values) // 2**16], (10, 90), axis=0)
                low, high = np.minimum(low, usual_low), np.maximum(high, usual_high)
    return [low.tolist(), high.tolist()]


def class_widths(pixels: np.ndarray, interior: np.ndarray) -> list[float]:
    """Estimate how wide each class's objects are, from each mask's pixels of each index, [masks, 256].

    A stripe has two edge pixels for each pixel of its length, so its width is 2 * area / edge pixels.
    Mostly unlabelled masks do not count, since a scribble says nothing about its object's width.
    """
    is_dense = 2 * pixels[:, IGNORE] < pixels.sum(1)
    areas, edges = pixels[is_dense].sum(0), (pixels - interior)[is_dense].sum(0)
    return [2 * area / edge if edge else math.inf for area, edge in zip(areas, edges, strict=True)]


def working_scale(
    sizes: Sequence[tuple[int, int]], working_size: int | None, widths: Mapping[str, float], min_width: float
) -> tuple[float, str]:
    """Return the factor by which images are resized, and the reason for it.

    Args:
        sizes: The labelled images' heights and widths.
        working_size: The larger of them get about the area of a square of this side.
        widths: The width of each class's objects, in pixels.
        min_width: No class is shrunk below this.
    """
    if working_size is None or not sizes:
        return 1.0, ""
    side = math.sqrt(np.percentile([height * width for height, width in sizes], 90))
    # In quarter octaves, so that a few more labels seldom change it and empty the feature cache.
    scale = min(2.0, 2 ** (round(4 * math.log2(working_size / side)) / 4))
    thinnest = min(widths, key=lambda name: widths[name], default=None)
    if thinnest is None or scale >= 1 or scale * widths[thinnest] >= min_width:
        return scale, "data.working_size"
    scale = min(1.0, 2 ** (math.ceil(4 * math.log2(min_width / widths[thinnest])) / 4))
    return scale, f"{thinnest!r} is only {widths[thinnest]:.0f} pixels wide; see data.min_width"
