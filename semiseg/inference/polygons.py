"""Predicted masks as polygons, in COCO's JSON or in GeoJSON."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import rasterio
from rasterio import features, warp

from semiseg import IGNORE
from semiseg.datasets.names import find_background
from semiseg.inference.mosaics import open_raster
from semiseg.io.files import JsonObject, write_text
from semiseg.io.images import is_tiff, read_header, read_stored
from semiseg.io.predicted import NOTE

Ring = Sequence[Sequence[float]]


def write_geojson(mask: Path, classes: Sequence[str]) -> None:
    """Write a mask's regions beside it: in longitude and latitude if it has a place, and else in pixels."""
    regions = [
        {"type": "Feature", "properties": {"class": classes[index]}, "geometry": geometry}
        for geometry, index in _regions(mask, classes, on_earth=True)
    ]
    collection = {"type": "FeatureCollection", NOTE: True, "features": regions}
    write_text(mask.with_suffix(".predicted.geojson"), json.dumps(collection, ensure_ascii=False))


def write_coco(path: Path, masks: Mapping[str, Path], classes: Sequence[str]) -> None:
    """Write the regions of all the masks, which are given by their images' names, in one file."""
    images: list[JsonObject] = []
    annotations: list[JsonObject] = []
    for name, mask in masks.items():
        height, width = _size(mask)
        images.append({"id": len(images) + 1, "file_name": name, "width": width, "height": height})
        for geometry, index in _regions(mask, classes, on_earth=False):
            outline, *holes = geometry["coordinates"]
            corner = np.min(outline, axis=0)
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": len(images),
                    "category_id": index,
                    "segmentation": [_as_one_ring(outline, holes)],
                    "bbox": [*corner.tolist(), *(np.max(outline, axis=0) - corner).tolist()],
                    "area": _area(outline) - sum(map(_area, holes)),
                    "iscrowd": 0,
                }
            )
    categories = [{"id": index, "name": name} for index, name in enumerate(classes)]
    content = {"info": {NOTE: True}, "images": images, "categories": categories, "annotations": annotations}
    write_text(path, json.dumps(content, ensure_ascii=False))


def _regions(mask: Path, classes: Sequence[str], on_earth: bool) -> Iterator[tuple[JsonObject, int]]:
    """Yield each connected region but the background's, outlined along its pixels' edges."""
    left_out = (IGNORE, find_background(classes))
    if not is_tiff(mask):
        shapes = features.shapes(read_stored(mask).values[..., 0])
        yield from ((geometry, int(index)) for geometry, index in shapes if index not in left_out)
        return
    with open_raster(mask) as raster:
        for geometry, index in features.shapes(rasterio.band(raster, 1)):
            if index in left_out:
                continue
            if on_earth and raster.crs:
                geometry = warp.transform_geom(raster.crs, "EPSG:4326", geometry)
            else:
                rings = [[~raster.transform * point for point in ring] for ring in geometry["coordinates"]]
                geometry = geometry | {"coordinates": [np.round(ring).tolist() for ring in rings]}
            yield geometry, int(index)


def _size(mask: Path) -> tuple[int, int]:
    if not is_tiff(mask):
        return read_header(mask).size
    with open_raster(mask) as raster:
        return raster.height, raster.width


def _as_one_ring(outline: Ring, holes: Sequence[Ring]) -> list[float]:
    """COCO has no holes, so each is joined to the outline by a cut without width."""
    points = list(outline)
    for hole in holes:
        corner = (hole[0][0], outline[0][1])  # Along the axes, so that the cut crosses no pixel's centre.
        points += [corner, *hole, corner, outline[0]]
    return [coordinate for point in points for coordinate in point]


def _area(ring: Ring) -> float:
    x, y = np.transpose(ring)
    return float(abs(x[:-1] @ y[1:] - y[:-1] @ x[1:]) / 2)
