"""What is particular to TIFF files: where their bands are, their pages, and their declared no-data."""

import math
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

SUFFIXES = (".tif", ".tiff")
GDAL_NO_DATA = 42113


def size_of(file: tifffile.TiffFile) -> tuple[int, int]:
    """Return the height and width of a file that holds one image."""
    shape = file.series[0].shape
    if len(_like_the_first(file)) > 1 or len(shape) > 3:
        raise ValueError(f"it is a stack of {count_pages(file)} pages, not one image (see --data.pages)")
    height, width = shape[1:] if _has_bands_first(file) else shape[:2]
    return height, width


def declared_no_data(file: tifffile.TiffFile) -> float | None:
    """Return the value that GDAL's tag gives to pixels without data."""
    text = file.pages.first.tags.valueof(GDAL_NO_DATA)
    return float(text.replace(",", ".")) if text else None


def count_pages(file: tifffile.TiffFile) -> int:
    """Count the pages that may be images of their own. Declared channels and thumbnails are none."""
    series = file.series[0]
    lengths = [length for axis, length in zip(series.axes, series.shape, strict=True) if axis not in "CSYX"]
    return math.prod(lengths) * len(_like_the_first(file))


def write_pages(file: tifffile.TiffFile, folder: Path) -> None:
    """Write each page as `0000.tif` and so on."""
    first, axes = file.pages.first, file.series[0].axes
    band_axes = [index for index, axis in enumerate(axes) if axis in "CS"]
    number = 0
    for series in _like_the_first(file):
        stack = np.moveaxis(series.asarray(out="memmap"), band_axes, range(-len(band_axes), 0))
        for index in np.ndindex(stack.shape[: -2 - len(band_axes)]):
            page = stack[index].reshape(first.imagelength, first.imagewidth, -1)
            has_bands = page.shape[2] > 1
            tifffile.imwrite(
                folder / f"{number:04d}.tif",
                page if has_bands else page[..., 0],
                photometric="minisblack" if has_bands else first.photometric,
                planarconfig="contig" if has_bands else None,
                colormap=first.colormap if first.photometric == tifffile.PHOTOMETRIC.PALETTE else None,
            )
            number += 1


def decode(file: tifffile.TiffFile) -> tuple[np.ndarray, np.ndarray | None, np.ndarray | None]:
    """Return the values with their bands last, the palette if there is one, and the alpha band likewise."""
    page, pixels = file.pages.first, file.series[0].asarray()
    if _has_bands_first(file):
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        shift = 8 if page.colormap.max() > 255 else 0
        return pixels, (page.colormap.T >> shift).astype(np.uint8), None
    if page.photometric == tifffile.PHOTOMETRIC.SEPARATED and pixels.dtype == np.uint8:
        height, width = pixels.shape[:2]
        cmyk = Image.frombytes("CMYK", (width, height), pixels[..., :4].tobytes())
        return np.array(cmyk.convert("RGB")), None, None
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and pixels.dtype.kind in "bu":
        return ~pixels, None, None
    # Writers flag the fourth band of deep imagery as alpha by default, though it is usually infrared.
    flagged_as_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != 0
    if flagged_as_alpha and pixels.dtype == np.uint8:
        return pixels[..., :-1], None, pixels[..., -1]
    return pixels, None, None


def _like_the_first(file: tifffile.TiffFile) -> list[tifffile.TiffPageSeries]:
    """A stack that was saved a page at a time has a series for each."""
    first = file.series[0]
    return [each for each in file.series if (each.shape, each.dtype) == (first.shape, first.dtype)]


def _has_bands_first(file: tifffile.TiffFile) -> bool:
    shape, axes = file.series[0].shape, file.series[0].axes
    if len(shape) == 2:
        return False
    if "S" in (axes[0], axes[2]):  # tifffile's name for the axis of samples.
        return axes[0] == "S"
    return shape[0] <= shape[2]
