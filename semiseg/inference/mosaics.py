"""Predicting GeoTIFFs and huge TIFFs window by window, in memory that does not grow with their size."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path

import numpy as np
import rasterio
from rasterio.enums import ColorInterp
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader
from rasterio.windows import Window
from tqdm import tqdm

from semiseg import IGNORE
from semiseg.errors import UserError
from semiseg.inference.resolution import spec_for
from semiseg.inference.tiling import TILE_MARGIN
from semiseg.io.files import atomic_path
from semiseg.io.images import Stored, image_of
from semiseg.io.legend import with_legend
from semiseg.io.pictures import PALETTE, overlay, to_rgb, write_picture
from semiseg.io.predicted import NOTE, add_to_list, raster_digest
from semiseg.model import Model

BLOCK = 256
TILE_CACHE_BYTES = 2**23
STRIP_CACHE_BYTES = 2**28
"""Every window of a row needs the same strips, which must not be decoded again for each."""
OVERLAY_SIDE = 2048


@contextmanager
def open_raster(path: Path) -> Iterator[DatasetReader]:
    """Open a TIFF with rasterio. Its failures, inside the block too, become a message that names the file."""
    try:
        with (
            warnings.catch_warnings(action="ignore", category=NotGeoreferencedWarning),
            rasterio.open(path, driver="GTiff") as raster,
        ):
            has_strips = raster.block_shapes[0][1] == raster.width
            with rasterio.Env(GDAL_CACHEMAX=STRIP_CACHE_BYTES if has_strips else TILE_CACHE_BYTES):
                yield raster
    except RasterioError as error:
        raise UserError(f"Cannot work on {path}: {error.__cause__ or error}") from error


def predict_mosaic(
    model: Model, image: Path, mask: Path, folder: Path, *, overlays: bool, confidence: bool
) -> tuple[np.ndarray, float | None]:
    """Write a mask on the image's grid. Return each value's pixels, and a pixel's square metres."""
    pixels = np.zeros(IGNORE + 1, np.int64)
    with open_raster(image) as source, atomic_path(mask) as temporary:
        # A map's pixels have their size on the ground, however far it reaches.
        spec = spec_for(
            model.spec, source.shape, "rescale" if model.resolution == "rescale" else "keep", str(image)
        )
        with ExitStack() as stack:
            target = stack.enter_context(rasterio.open(temporary, "w", nodata=IGNORE, **_profile(source)))
            target.write_colormap(1, {index: tuple(colour) for index, colour in enumerate(PALETTE.tolist())})
            if confidence:
                path = stack.enter_context(atomic_path(mask.with_suffix(".confidence.tif")))
                confidences = stack.enter_context(rasterio.open(path, "w", **_profile(source)))
            windows = _windows(
                source.shape, side=model.inference.tile_side / spec.scale, margin=TILE_MARGIN / spec.scale
            )
            for kept, read in tqdm(windows, desc=image.name, delay=2, leave=False):
                values, missing = _read(source, read)
                result = model.segment(spec.prepare(values, str(image))[None], values.shape[:2], confidence)
                labels = result.labels[0].numpy()
                labels = labels if missing is None else np.where(missing, np.uint8(IGNORE), labels)
                inner = Window(
                    kept.col_off - read.col_off, kept.row_off - read.row_off, kept.width, kept.height
                ).toslices()
                target.write(labels[inner], 1, window=kept)
                pixels += np.bincount(labels[inner].ravel(), minlength=len(pixels))
                if confidence:
                    confidences.write(result.confidence[0].numpy()[inner], 1, window=kept)
        digest = raster_digest(temporary)
        with rasterio.open(temporary, "r+") as written:
            written.update_tags(**{NOTE: digest})
            if overlays:
                _write_overlay(source, written, model.classes, mask.with_suffix(".overlay.jpg"))
        add_to_list(folder, mask, digest)
        is_in_metres = source.crs is not None and source.crs.is_projected
        area = (
            abs(source.transform.determinant) * source.crs.linear_units_factor[1] ** 2
            if is_in_metres
            else None
        )
    return pixels, area


def _profile(source: DatasetReader) -> dict[str, object]:
    points, points_crs = source.gcps
    place = (
        {"gcps": points, "crs": points_crs} if points else {"transform": source.transform, "crs": source.crs}
    )
    layout = {
        "tiled": True,
        "blockxsize": BLOCK,
        "blockysize": BLOCK,
        "compress": "deflate",
        "bigtiff": "if_safer",
    }
    return (
        {"driver": "GTiff", "height": source.height, "width": source.width, "count": 1, "dtype": "uint8"}
        | place
        | layout
    )


def _windows(size: tuple[int, int], side: float, margin: float) -> list[tuple[Window, Window]]:
    """Cover an image with whole blocks. Return each part that is kept, with the wider one to read."""
    whole, reach = Window(0, 0, size[1], size[0]), round(margin)
    step = max(size) if max(size) <= side else max(1, int(side - 2 * reach) // BLOCK) * BLOCK
    # Windows at an edge move inward, as each further shape would take more memory.
    height, width = (min(length, step + 2 * reach) for length in size)
    windows = []
    for top, left in product(*(range(0, length, step) for length in size)):
        read_top = min(max(0, top - reach), size[0] - height)
        read_left = min(max(0, left - reach), size[1] - width)
        kept = Window(left, top, step, step).intersection(whole)
        windows.append((kept, Window(read_left, read_top, width, height)))
    return windows


def _read(
    source: DatasetReader, window: Window | None, size: tuple[int, int] | None = None
) -> tuple[np.ndarray, np.ndarray | None]:
    values = np.moveaxis(source.read(window=window, out_shape=size), 0, -1)
    palette = None
    if source.colorinterp[0] == ColorInterp.palette:
        palette = np.array([colour[:3] for colour in source.colormap(1).values()], np.uint8)
    if source.colorinterp[-1] == ColorInterp.alpha and values.dtype == np.uint8:
        values = values[..., :-1]
    return image_of(Stored(values, palette, no_data=source.nodata))


def _write_overlay(source: DatasetReader, mask: DatasetReader, classes: list[str], path: Path) -> None:
    shrink = max(1.0, max(source.shape) / OVERLAY_SIDE)
    size = max(1, round(source.height / shrink)), max(1, round(source.width / shrink))
    labels, (image, _) = mask.read(1, out_shape=size), _read(source, None, size)
    write_picture(path, with_legend(overlay(to_rgb(image), labels), classes, np.unique(labels).tolist()))
