"""Reading image files of any depth and orientation."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from semiseg.errors import UserError

MAX_PIXELS = 150_000_000
NO_DATA_FROM = 1e30
"""Values beyond this, like NaN and infinity, mark "no data" and are read as 0."""
TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".pgm", ".ppm", *TIFF_SUFFIXES)
_PILLOW_LIMIT_LOCK = threading.Lock()


class Header(NamedTuple):
    """What is known of an image without decoding it."""

    size: tuple[int, int]
    """Height and width of the upright image."""
    orientation: int
    """The EXIF orientation, from 1 (upright) to 8."""

    @property
    def is_sideways(self) -> bool:
        """Whether the stored rows are the upright image's columns."""
        return self.orientation > 4


def is_image(name: str) -> bool:
    """Tell by its suffix whether a file is an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def pixel_limit() -> int:
    """Return the most pixels that one image may have."""
    return int(os.environ.get("SEMISEG_MAX_PIXELS") or MAX_PIXELS)


def read_header(path: Path) -> Header:
    """Read an image's size and orientation."""
    with _open(path) as (_, header):
        return header


def read_image(path: Path) -> np.ndarray:
    """Read an upright image [H, W, bands] of uint8, uint16 or float32. Grey and palette give three bands."""
    return _as_image(*read_stored(path))


def pixels_of(image: Image.Image) -> np.ndarray:
    """Convert a PIL image to what `read_image` would give for it."""
    return _as_image(*_values_of(image))


def read_stored(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Read a file's upright values [H, W, bands], without alpha, and its palette if it has one."""
    with _open(path) as (file, header):
        if isinstance(file, tifffile.TiffFile):
            pixels, palette = _decode_tiff(file)
        else:
            pixels, palette = _decode_with_pillow(file, path)
    return upright(_with_bands(pixels), header.orientation), palette


def _with_bands(pixels: np.ndarray) -> np.ndarray:
    return np.atleast_3d(pixels.astype(np.uint8) * np.uint8(255) if pixels.dtype == bool else pixels)


def _as_image(values: np.ndarray, palette: np.ndarray | None) -> np.ndarray:
    pixels = _with_bands(values)
    if palette is not None:
        return palette[pixels[..., 0]]
    if pixels.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
        pixels[~(np.abs(pixels) < NO_DATA_FROM)] = 0
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels as an EXIF orientation asks."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    row_step = -1 if orientation in (3, 4, 7, 8) else 1
    column_step = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::row_step, ::column_step])


def align_mask(mask: np.ndarray, image: Header) -> np.ndarray:
    """Turn a mask that was drawn on a sideways photo's stored pixels. Only its shape can show that."""
    if image.is_sideways and mask.shape != image.size:
        return upright(mask, image.orientation)
    return mask


@contextmanager
def _open(path: Path) -> Iterator[tuple[Image.Image | tifffile.TiffFile, Header]]:
    is_tiff = str(path).lower().endswith(TIFF_SUFFIXES)
    try:
        with (
            open(path, "rb") as stream,
            tifffile.TiffFile(stream) if is_tiff else _open_with_pillow(stream) as file,
        ):
            yield file, _checked_header(file, path)
    except (UserError, MemoryError):
        raise
    except Image.UnidentifiedImageError as error:
        raise UserError(f"Cannot read the image {path}: unknown format. Replace or remove it.") from error
    except Exception as error:  # Each codec has its own errors for a damaged file.
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {reason}. Replace or remove it.") from error


def _open_with_pillow(stream: IO[bytes]) -> Image.Image:
    """Our limit replaces Pillow's, which warns at 10,000 x 10,000. That one is global, so it is put back."""
    with _PILLOW_LIMIT_LOCK:
        pillow_limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            return Image.open(stream)
        finally:
            Image.MAX_IMAGE_PIXELS = pillow_limit


def _checked_header(file: Image.Image | tifffile.TiffFile, path: Path) -> Header:
    if isinstance(file, tifffile.TiffFile):
        shape = file.series[0].shape
        height, width = shape[1:] if _has_bands_first(file) else shape[:2]
        orientation = file.pages.first.tags.valueof(ExifTags.Base.Orientation, 1)
    else:
        width, height = file.size
        # The PNG plugin's own getexif decodes all the pixels.
        orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)
    if height * width > pixel_limit():
        raise UserError(
            f"{path} has {width} x {height} pixels, above the limit of {pixel_limit():,}. "
            "Cut it into tiles, or raise the limit with the variable SEMISEG_MAX_PIXELS."
        )
    header = Header(size=(height, width), orientation=int(orientation) if orientation in range(1, 9) else 1)
    return header._replace(size=(width, height)) if header.is_sideways else header


def _has_bands_first(file: tifffile.TiffFile) -> bool:
    shape, axes = file.series[0].shape, file.series[0].axes
    if len(shape) == 2:
        return False
    if len(shape) != 3:
        raise ValueError(f"it is a stack of shape {shape}, not one image")
    if "S" in (axes[0], axes[2]):  # tifffile's name for the axis of samples.
        return axes[0] == "S"
    return shape[0] <= shape[2]


def _decode_tiff(file: tifffile.TiffFile) -> tuple[np.ndarray, np.ndarray | None]:
    page, pixels = file.pages.first, file.series[0].asarray()
    if _has_bands_first(file):
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        shift = 8 if page.colormap.max() > 255 else 0
        return pixels, (page.colormap.T >> shift).astype(np.uint8)
    if page.photometric == tifffile.PHOTOMETRIC.SEPARATED and pixels.dtype == np.uint8:
        height, width = pixels.shape[:2]
        cmyk = Image.frombytes("CMYK", (width, height), pixels[..., :4].tobytes())
        return np.array(cmyk.convert("RGB")), None
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and pixels.dtype.kind in "bu":
        return ~pixels, None
    # Writers flag the fourth band of deep imagery as alpha by default, though it is usually infrared.
    flagged_as_alpha = len(page.extrasamples) == 1 and page.extrasamples[0] != 0
    if flagged_as_alpha and pixels.dtype == np.uint8:
        return pixels[..., :-1], None
    return pixels, None


def _decode_with_pillow(file: Image.Image, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    if _is_16_bit_png(file):  # Pillow cuts deep colour to 8 bits.
        pixels = np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes()))
        colour_bands = 3 if pixels.shape[2] > 2 else 1
        return pixels[..., :colour_bands], None
    return _values_of(file)


def _values_of(file: Image.Image) -> tuple[np.ndarray, np.ndarray | None]:
    if file.mode == "P":
        pixels, palette = np.array(file), np.zeros((256, 3), np.uint8)
        colours = np.reshape(file.getpalette() or [], (-1, 3))
        palette[: len(colours)] = colours
        return pixels, palette
    if file.mode in ("1", "L", "RGB", "F") or file.mode.startswith("I"):
        return np.array(file), None
    return np.array(file.convert("L" if file.mode == "LA" else "RGB")), None


def _is_16_bit_png(file: Image.Image) -> bool:
    """Tell a PNG of 16 bits a band, which Pillow's mode does not show for colour images."""
    return file.format == "PNG" and ";16" in str(getattr(file, "tile", ""))


def is_plain_photo(path: Path) -> bool:
    """Tell whether a file is an upright 8-bit JPEG or PNG without alpha, which every tool shows alike."""
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return False
    with _open(path) as (file, header):
        assert isinstance(file, Image.Image)
        return (
            header.orientation == 1
            and file.format in ("JPEG", "PNG")
            and file.mode in ("L", "RGB", "P")
            and not _is_16_bit_png(file)
        )
