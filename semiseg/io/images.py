"""Finding, reading, drawing and writing image files."""

import colorsys
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from PIL import ExifTags, Image

from semiseg import IGNORE
from semiseg.errors import UserError
from semiseg.io.files import atomic_path

MAX_PIXELS = 150_000_000
"""The most pixels in one image, unless `$SEMISEG_MAX_PIXELS` says otherwise."""
RUN_MARKER = ".semiseg-run"
TIFF_SUFFIXES = (".tif", ".tiff")
IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", ".gif", ".pgm", ".ppm", *TIFF_SUFFIXES)
STRAY_FOLDERS = ("__MACOSX", "__pycache__", "@eaDir")

Image.MAX_IMAGE_PIXELS = None  # Our own limit replaces Pillow's, which warns at 10,000 x 10,000.


def _palette() -> np.ndarray:
    # Steps of the golden ratio keep the hues of the first few classes far apart.
    hues = [(0.618034 * i % 1, (0.85, 0.55)[i // 3 % 2], (0.95, 0.8, 0.65)[i % 3]) for i in range(254)]
    colours = [(0, 0, 0), *(colorsys.hsv_to_rgb(*hue) for hue in hues), (1, 1, 1)]
    return np.round(np.array(colours) * 255).astype(np.uint8)


PALETTE = _palette()
"""A distinct colour for each mask value: black for class 0, white for ignored pixels."""


def walk(folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Yield each visible folder below `folder`, as a prefix such as `a/b/`, with the names of its files."""
    pending: list[tuple[str, tuple[str, ...]]] = [("", ())]
    while pending:
        prefix, ancestors = pending.pop()
        real = os.path.realpath(folder / prefix)
        if real in ancestors:  # Links are followed, but not in circles.
            continue
        try:
            entries = list(os.scandir(real))
        except OSError as error:
            if prefix.endswith("lost+found/"):
                continue
            raise UserError(f"Cannot list the folder {folder / prefix}: {error.strerror}.") from error
        if prefix and any(entry.name == RUN_MARKER for entry in entries):
            continue
        names = []
        for entry in entries:
            if entry.name.startswith("."):
                continue
            if not entry.is_dir():
                names.append(entry.name)
            elif entry.name not in STRAY_FOLDERS:
                pending.append((f"{prefix}{entry.name}/", (*ancestors, real)))
        yield prefix, names


def is_image(name: str) -> bool:
    return name.lower().endswith(IMAGE_SUFFIXES)


def find_images(folder: Path) -> list[str]:
    """Sorted relative paths of the images below `folder`, outside hidden folders and run folders."""
    return sorted(prefix + name for prefix, names in walk(Path(folder)) for name in names if is_image(name))


def _tiff_shape(file: tifffile.TiffFile) -> tuple[tuple[int, ...], bool]:
    """Height and width of a TIFF, and whether its bands are stored first."""
    shape, axes = file.series[0].shape, file.series[0].axes
    if len(shape) not in (2, 3):
        raise ValueError(f"it is a stack of shape {shape}, not one image")
    bands_first = len(shape) == 3 and (axes[0] == "S" or (axes[2] != "S" and shape[0] <= shape[2]))
    return (shape[1:] if bands_first else shape[:2]), bands_first


@contextmanager
def _open(path: Path) -> Iterator[tuple[Image.Image | tifffile.TiffFile, tuple[int, int], int]]:
    """Open a file's header, giving the stored height and width and the EXIF orientation."""
    try:
        is_tiff = str(path).lower().endswith(TIFF_SUFFIXES)
        with tifffile.TiffFile(path) if is_tiff else Image.open(path) as file:
            if isinstance(file, tifffile.TiffFile):
                height, width = _tiff_shape(file)[0]
                orientation = file.pages.first.tags.valueof(ExifTags.Base.Orientation, 1)
            else:
                width, height = file.size
                # The PNG plugin's own getexif decodes all the pixels.
                orientation = Image.Image.getexif(file).get(ExifTags.Base.Orientation, 1)
            limit = int(os.environ.get("SEMISEG_MAX_PIXELS") or MAX_PIXELS)
            if height * width > limit:
                raise UserError(
                    f"{path} has {width} x {height} pixels, above the limit of {limit:,}. "
                    "Cut it into tiles, or raise the limit with the variable SEMISEG_MAX_PIXELS."
                )
            yield file, (height, width), int(orientation) if orientation in range(1, 9) else 1
    except (UserError, MemoryError):
        raise
    except Exception as error:  # Each codec has its own errors for a damaged file.
        reason = getattr(error, "strerror", None) or error
        raise UserError(f"Cannot read the image {path}: {reason}. Replace or remove it.") from error


def image_header(path: Path) -> tuple[tuple[int, int], int]:
    """Upright height and width, and the EXIF orientation, without decoding any pixel."""
    with _open(path) as (_, (height, width), orientation):
        return ((width, height) if orientation > 4 else (height, width)), orientation


def image_size(path: Path) -> tuple[int, int]:
    """Upright height and width, without decoding any pixel."""
    return image_header(path)[0]


def upright(pixels: np.ndarray, orientation: int) -> np.ndarray:
    """Turn stored pixels as an EXIF orientation asks."""
    if orientation > 4:
        pixels = pixels.swapaxes(0, 1)
    rows = -1 if orientation in (3, 4, 7, 8) else 1
    columns = -1 if orientation in (2, 3, 6, 7) else 1
    return np.ascontiguousarray(pixels[::rows, ::columns])


def _decode_tiff(file: tifffile.TiffFile) -> tuple[np.ndarray, np.ndarray | None]:
    page, pixels = file.pages.first, file.series[0].asarray()
    if _tiff_shape(file)[1]:
        pixels = np.moveaxis(pixels, 0, -1)
    if page.photometric == tifffile.PHOTOMETRIC.PALETTE and page.colormap is not None:
        return pixels, (page.colormap.T >> (8 if page.colormap.max() > 255 else 0)).astype(np.uint8)
    if page.photometric == tifffile.PHOTOMETRIC.SEPARATED and pixels.dtype == np.uint8:
        cmyk = Image.frombytes("CMYK", pixels.shape[1::-1], pixels[..., :4].tobytes())
        return np.array(cmyk.convert("RGB")), None
    if page.photometric == tifffile.PHOTOMETRIC.MINISWHITE and pixels.dtype.kind in "bu":
        return ~pixels, None
    # Writers flag the fourth band of deep imagery as alpha by default, though it is usually infrared.
    has_alpha = pixels.dtype == np.uint8 and len(page.extrasamples) == 1 and page.extrasamples[0] != 0
    return (pixels[..., :-1] if has_alpha else pixels), None


def _decode(file: Image.Image, path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    if file.format == "PNG" and ";16" in str(getattr(file, "tile", "")):  # Pillow cuts deep colour to 8 bits.
        pixels = np.atleast_3d(imagecodecs.png_decode(Path(path).read_bytes()))
        return pixels[..., : 3 if pixels.shape[2] > 2 else 1], None
    if file.mode == "P":
        pixels, palette = np.array(file), np.zeros((256, 3), np.uint8)
        colours = np.reshape(file.getpalette() or [], (-1, 3))
        palette[: len(colours)] = colours
        return pixels, palette
    if file.mode in ("1", "L", "RGB", "F") or file.mode.startswith("I"):
        return np.array(file), None
    return np.array(file.convert("L" if file.mode == "LA" else "RGB")), None


def read_stored(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
    """The upright values of a file as [H, W, bands], without alpha, and its palette if it has one."""
    with _open(path) as (file, _, orientation):
        pixels, palette = _decode_tiff(file) if isinstance(file, tifffile.TiffFile) else _decode(file, path)
    if pixels.dtype == bool:
        pixels = pixels.astype(np.uint8) * np.uint8(255)
    return upright(np.atleast_3d(pixels), orientation), palette


def read_image(path: Path) -> np.ndarray:
    """An upright [H, W, bands] image of uint8, uint16 or float32. Grey and palette images get three bands."""
    pixels, palette = read_stored(path)
    if palette is not None:
        return palette[pixels[..., 0]]
    if pixels.dtype not in (np.uint8, np.uint16):
        with np.errstate(over="ignore"):
            pixels = pixels.astype(np.float32, copy=False)
        pixels[~(np.abs(pixels) < 1e30)] = 0  # NaN, infinity, and the -3.4e38 that marks "no data".
    return np.repeat(pixels, 3, axis=2) if pixels.shape[2] == 1 else pixels


def to_rgb(image: np.ndarray) -> np.ndarray:
    """The first three bands as uint8 for display; deeper images are stretched to their own range."""
    image = np.atleast_3d(image)
    image = image[..., :3] if image.shape[2] >= 3 else image[..., [0, 0, 0]]
    if image.dtype == np.uint8:
        return np.ascontiguousarray(image)
    step = max(1, max(image.shape) // 512)
    low, high = np.percentile(image[::step, ::step], (1, 99), axis=(0, 1))
    scale = 255 / np.where(high > low, high - low, 1)
    rgb = np.empty(image.shape, np.uint8)
    for top in range(0, len(image), 256):  # In strips, so that a huge image needs no float copy.
        rgb[top : top + 256] = ((image[top : top + 256] - low) * scale).clip(0, 255)
    return rgb


def write_mask(path: Path, mask: np.ndarray) -> None:
    """Write class indices as a palette PNG, which shows in colour and reads back as indices."""
    picture = Image.fromarray(np.asarray(mask, np.uint8))
    picture.putpalette(PALETTE.tobytes())
    with atomic_path(Path(path)) as partial:
        picture.save(partial, "PNG", compress_level=1)


def overlay(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """The image blended with its classes' colours. Ignored pixels show the image alone."""
    rgb, blend = to_rgb(image), (PALETTE >> 1)[mask]
    blend += rgb >> 1
    np.copyto(blend, rgb, where=(mask == IGNORE)[..., None])
    return blend
