"""Reading image files of any depth and orientation."""

import math
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

import imagecodecs
import numpy as np
import pi_heif
import tifffile
from PIL import ExifTags, Image

from semiseg.errors import UserError
from semiseg.io import tiff

MAX_PIXELS = 150_000_000
NO_DATA_FROM = 1e30
"""Values beyond this, like NaN and infinity, mark "no data" and are read as 0."""
IMAGE_SUFFIXES = (
    *(".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".pgm", ".ppm", *tiff.SUFFIXES),
    *(".heic", ".heif", ".avif", ".jp2", ".j2k"),
)
_PILLOW_LIMIT_LOCK = threading.Lock()
if ".heic" not in Image.EXTENSION:  # The user's program may have registered a plugin that can write too.
    pi_heif.register_heif_opener()


class Header(NamedTuple):
    """What is known of an image without decoding it."""

    size: tuple[int, int]
    """Height and width of the upright image."""
    orientation: int
    """The EXIF orientation, from 1 (upright) to 8."""
    no_data: float | None = None
    """The value that a GeoTIFF declares for pixels without data."""

    @property
    def is_sideways(self) -> bool:
        """Whether the stored rows are the upright image's columns."""
        return self.orientation > 4


class Stored(NamedTuple):
    """A file's upright content, before it is taken as an image or as a mask."""

    values: np.ndarray  # [H, W, bands], without alpha
    palette: np.ndarray | None = None  # [256, 3]
    alpha: np.ndarray | None = None  # [H, W]
    no_data: float | None = None

    def missing(self) -> np.ndarray | None:
        """Return the pixels [H, W] that have the declared no-data value, if there are any."""
        if self.no_data is None:
            return None
        with np.errstate(over="ignore"):
            matches = np.isnan(self.values) if math.isnan(self.no_data) else self.values == self.no_data
        # A real pixel may have 0 or 255 in one band, but never -9999.
        could_be_real = self.no_data == 0 or self.values.dtype == np.uint8
        missing = matches.all(2) if could_be_real else matches.any(2)
        return missing if missing.any() else None


def is_image(name: str) -> bool:
    """Tell by its suffix whether a file is an image."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def is_tiff(path: Path | str) -> bool:
    """Tell by its suffix whether a file is a TIFF."""
    return str(path).lower().endswith(tiff.SUFFIXES)


def pixel_limit() -> int:
    """Return the most pixels that one image may have."""
    return int(os.environ.get("SEMISEG_MAX_PIXELS") or MAX_PIXELS)


def is_mosaic(path: Path) -> bool:
    """Tell whether a file is a TIFF with a place on the earth, or one too large to hold in memory."""
    if not is_tiff(path):
        return False
    try:
        with open_image(path) as file:
            assert isinstance(file, tifffile.TiffFile)
            page = file.pages.first
            return page.is_geotiff or page.imagelength * page.imagewidth > pixel_limit()
    except UserError:  # It is reported when it is read.
        return False


def read_header(path: Path) -> Header:
    """Read an image's size and orientation."""
    with open_image(path) as file:
        return _checked_header(file, path)


def read_image(path: Path) -> np.ndarray:
    """Read an upright image [H, W, bands] of uint8, uint16 or float32. Grey and palette give three bands."""
    return read_with_missing(path)[0]


def read_with_missing(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """Do as `read_image`, and also return the pixels [H, W] of declared no-data, which are read as 0."""
    return image_of(read_stored(path))


def image_of(stored: Stored) -> tuple[np.ndarray, np.ndarray | None]:
    """Take a file's content as an image, as `read_with_missing` does."""
    missing = stored.missing()
    pixels = _as_image(stored)
    if missing is not None:
        pixels[missing] = 0
    return pixels, missing


def pixels_of(image: Image.Image) -> np.ndarray:
    """Convert a PIL image to what `read_image` would give for it."""
    return _as_image(_values_of(image))


def read_stored(path: Path) -> Stored:
    """Read a file's upright content."""
    with open_image(path) as file:
        header = _checked_header(file, path)
        stored = Stored(*tiff.decode(file)) if isinstance(file, tifffile.TiffFile) else _decode(file, path)
    values, palette, alpha, _ = stored
    alpha = None if alpha is None else upright(alpha, header.orientation)
    return Stored(upright(_with_bands(values), header.orientation), palette, alpha, header.no_data)


def _with_bands(pixels: np.ndarray) -> np.ndarray:
    return np.atleast_3d(pixels.astype(np.uint8) * np.uint8(255) if pixels.dtype == bool else pixels)


def _as_image(stored: Stored) -> np.ndarray:
    pixels = _with_bands(stored.values)
    if stored.palette is not None:
        return stored.palette[pixels[..., 0]]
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
def open_image(path: Path) -> Iterator[Image.Image | tifffile.TiffFile]:
    """Open a file with its library. Any failure, inside the block too, becomes a message that names it."""
    try:
        with (
            open(path, "rb") as stream,
            tifffile.TiffFile(stream) if is_tiff(path) else _open_with_pillow(stream) as file,
        ):
            yield file
    except UserError, MemoryError:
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
    no_data = None
    if isinstance(file, tifffile.TiffFile):
        height, width = tiff.size_of(file)
        orientation = file.pages.first.tags.valueof(ExifTags.Base.Orientation, 1)
        no_data = tiff.declared_no_data(file)
    else:
        if file.format in ("GIF", "PNG", "WEBP") and getattr(file, "is_animated", False):
            raise ValueError("it is an animation, not one image")
        width, height = file.size
        # The PNG plugin's own getexif decodes all the pixels.
        orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)
    if height * width > pixel_limit():
        raise UserError(
            f"{path} has {width} x {height} pixels, above the limit of {pixel_limit():,}. "
            "Cut it into tiles, or raise the limit with the variable SEMISEG_MAX_PIXELS."
        )
    header = Header((height, width), int(orientation) if orientation in range(1, 9) else 1, no_data)
    return header._replace(size=(width, height)) if header.is_sideways else header


def _decode(file: Image.Image, path: Path) -> Stored:
    """Pillow cuts deep colour to 8 bits, so imagecodecs decodes the formats that may have it."""
    if _is_16_bit_png(file):
        pixels = np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes()))
        has_alpha = pixels.shape[2] in (2, 4)
    elif file.format == "JPEG2000" and file.mode != "P":
        pixels = np.atleast_3d(imagecodecs.jpeg2k_decode(Path(path).read_bytes()))
        has_alpha = pixels.shape[2] in (2, 4) and pixels.dtype == np.uint8
    else:
        return _values_of(file)
    return Stored(pixels[..., :-1], alpha=pixels[..., -1]) if has_alpha else Stored(pixels)


def _values_of(file: Image.Image) -> Stored:
    if file.mode == "P":
        pixels, palette = np.array(file), np.zeros((256, 3), np.uint8)
        colours = np.reshape(file.getpalette() or [], (-1, 3))
        palette[: len(colours)] = colours
        return Stored(pixels, palette)
    if file.mode in ("1", "L", "RGB", "F") or file.mode.startswith("I"):
        return Stored(np.array(file))
    alpha = np.array(file.getchannel("A")) if "A" in file.getbands() else None
    return Stored(np.array(file.convert("L" if file.mode == "LA" else "RGB")), alpha=alpha)


def _is_16_bit_png(file: Image.Image) -> bool:
    """Tell a PNG of 16 bits a band, which Pillow's mode does not show for colour images."""
    return file.format == "PNG" and ";16" in str(getattr(file, "tile", ""))


def is_plain_photo(path: Path) -> bool:
    """Tell whether a file is an upright 8-bit JPEG or PNG without alpha, which every tool shows alike."""
    if path.suffix.lower() not in (".jpg", ".jpeg", ".png"):
        return False
    with open_image(path) as file:
        assert isinstance(file, Image.Image)
        return (
            _checked_header(file, path).orientation == 1
            and file.format in ("JPEG", "PNG")
            and file.mode in ("L", "RGB", "P")
            and not _is_16_bit_png(file)
        )
