"""Labels that are spread over several mask files: one for each object, or one for each class."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from semiseg.datasets.claims import flags_to_choose
from semiseg.datasets.masks import interior_of, read_values
from semiseg.errors import UserError
from semiseg.io.files import file_digest, short_hash

RIVAL_OVERLAP = 0.6
"""Two masks with this intersection over union are two versions of one label."""


@dataclass(frozen=True, eq=False)
class ObjectMasks:
    """A `RawMask` of several files, each with some of the objects. The smaller lies on top."""

    paths: Sequence[Path]

    def __str__(self) -> str:
        return str(self.paths[0])

    def name_and_version(self) -> tuple[str, str]:
        """Return a name, and a hash of the files."""
        return str(self), short_hash(map(file_digest, self.paths))

    def read_values(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the values that are not 0 of all the files, and the first one's palette."""
        parts = {path: read_values(path) for path in self.paths}
        first, palette = parts[self.paths[0]]
        merged = np.zeros(first.shape, np.result_type(*{values.dtype for values, _ in parts.values()}))
        for path, inside in _largest_first({path: values != 0 for path, (values, _) in parts.items()}):
            merged[inside] = parts[path][0][inside]
        return merged, palette


@dataclass(eq=False)
class ClassMasks:
    """An `Annotation` of black and white masks, each of one class. The smaller lies on top."""

    class_of: Mapping[Path, str]
    classes: tuple[str, ...]
    """The background, and then the classes of the whole dataset."""

    def __str__(self) -> str:
        return str(next(iter(self.class_of)))

    def name_and_version(self) -> tuple[str, str]:
        """Return a name, and a hash of the files and their classes."""
        parts = [(file_digest(path), name) for path, name in self.class_of.items()]
        return str(self), short_hash([*parts, *self.classes])

    def render(self) -> np.ndarray:
        """Return uint8 [H, W] indices into `classes`."""
        regions = {path: self._inside(path) for path in self.class_of}
        mask = np.zeros(next(iter(regions.values())).shape, np.uint8)
        for path, inside in _largest_first(regions):
            mask[inside] = self.classes.index(self.class_of[path])
        return mask

    def _inside(self, path: Path) -> np.ndarray:
        values, _ = read_values(path)
        levels = np.abs(values)
        brightest = int(levels.max())
        # JPEG noise leaves flat patches near black and near white, but none between.
        is_between = (levels > 0.2 * brightest) & (levels < 0.8 * brightest)
        if (is_between & interior_of(values)).any():
            raise UserError(
                f"{path} holds several classes, though its image has other masks too. Choose with "
                f"{flags_to_choose([each.as_posix() for each in self.class_of])}, or name each class's "
                "masks: "
                '--data.masks \'{road: "*_road.png", car: "*_car.png"}\'.'
            )
        return levels > brightest / 2


def _largest_first(regions: Mapping[Path, np.ndarray]) -> Iterator[tuple[Path, np.ndarray]]:
    areas = {path: np.count_nonzero(inside) for path, inside in regions.items()}
    paths = sorted(regions, key=lambda path: -areas[path])
    topmost = np.full(regions[paths[0]].shape, -1)
    for position, path in enumerate(paths):
        inside = regions[path]
        if inside.shape != topmost.shape:
            raise UserError(
                f"{path} and {paths[0]} belong to one image, but differ in size. Export them again."
            )
        for other, shared in zip(*np.unique(topmost[inside], return_counts=True), strict=True):
            if other >= 0 and shared >= RIVAL_OVERLAP * (areas[path] + areas[paths[other]] - shared):
                rivals = [paths[other].as_posix(), path.as_posix()]
                raise UserError(
                    f"{rivals[0]} and {rivals[1]} mark nearly the same pixels, so they are two versions of "
                    f"one label. Choose with {flags_to_choose(rivals)}."
                )
        topmost[inside] = position
        yield path, inside
