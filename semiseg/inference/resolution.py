"""Images far larger or smaller than a model's training images: other resolutions, or other extents."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec

Resolution = Literal["auto", "rescale", "keep"]
"""`rescale` takes an image as a whole view like the training images, and `keep` as a mosaic or a crop."""
SAME_WITHIN = 1.3
"""Training rescales its images by more than this anyway."""
DOUBTFUL_FROM = 2.0
ASPECT_TOLERANCE = 0.02
LARGEST_PHOTO = 64_000_000
"""Pixels. A larger image of another shape is a mosaic."""


def describe_sizes(sizes: Sequence[tuple[int, int]]) -> tuple[list[float], float | None]:
    """Return the `sides` and the `aspect` of a `DataSpec`, for training images of these sizes."""
    if not sizes:
        return [], None
    sides = np.percentile(
        [math.sqrt(height * width) for height, width in sizes], (5, 50, 95), method="nearest"
    )
    aspects = [max(size) / min(size) for size in sizes]
    low, high = np.percentile(aspects, (5, 95), method="nearest")
    return sides.tolist(), float(low) if high / low < 1 + ASPECT_TOLERANCE else None


def spec_for(spec: DataSpec, size: Sequence[int], resolution: Resolution, name: str) -> DataSpec:
    """Return the spec whose scale shows an image's objects at the size that the model learnt them."""
    if resolution == "keep" or (resolution == "auto" and not spec.sides):
        return spec
    if not spec.sides:
        raise UserError(
            "This checkpoint does not know its training images' size, so it cannot rescale to it."
        )
    (height, width), (smallest, usual, largest) = size, spec.sides
    side = math.sqrt(height * width)
    rescaled = replace(spec, scale=spec.scale * usual / side)
    if resolution == "rescale":
        return rescaled
    if smallest / SAME_WITHIN <= side <= largest * SAME_WITHIN:
        return spec
    # Tiles and their mosaics are both square as a rule, so only another shape tells of a camera.
    is_cameras_shape = spec.aspect is not None and spec.aspect > 1 + ASPECT_TOLERANCE
    if is_cameras_shape and math.isclose(max(size) / min(size), spec.aspect or 0, rel_tol=ASPECT_TOLERANCE):
        return rescaled
    if side < DOUBTFUL_FROM * largest or height * width > LARGEST_PHOTO:
        return spec
    raise UserError(
        f"{name} is {width} x {height}, which is {side / usual:.1f} times as large as the training images. "
        "If it shows the same kind of view in more pixels, add --resolution rescale. If it shows more, as "
        "a mosaic does, add --resolution keep."
    )
