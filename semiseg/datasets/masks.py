"""Labels as they are stored, and their translation to class indices.

A *value* is what a mask holds at a pixel: a grey level or palette index, or a colour. A colour is
stored as minus its 24-bit number, except that a grey colour is its level, so that a mask reads the
same whether it was saved as grey or as RGB.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import ImageColor

from semiseg import IGNORE
from semiseg.datasets.measuring import measure_all, short_hash
from semiseg.errors import UserError
from semiseg.io.files import file_digest
from semiseg.io.images import image_header, read_stored, upright
from semiseg.labeling import AnnotatedImage

MOST_VALUES = 2048


@dataclass(frozen=True, eq=False)
class Drawing:
    """One image's annotation in an export."""

    annotation: AnnotatedImage
    classes: tuple[str, ...]

    def stamp(self) -> tuple[str, str]:
        content = short_hash([self.annotation.fingerprint, *self.classes])
        return f"{self.annotation.image} {self.annotation.name}", content

    def __str__(self) -> str:
        return f"the annotation of {self.annotation.name}"


Label = Path | Drawing


def colour_values(rgb: np.ndarray | Sequence[Sequence[int]]) -> np.ndarray:
    red, green, blue = np.moveaxis(np.asarray(rgb), -1, 0).astype(np.int32, order="C")
    return np.where((red == green) & (green == blue), red, -(red << 16 | green << 8 | blue))


def parse_value(value: int | str) -> int:
    """A grey level, or a colour such as `#ff0000`, from a setting."""
    try:
        return (
            int(value)
            if str(value).isdecimal()
            else int(colour_values([ImageColor.getrgb(str(value))[:3]])[0])
        )
    except ValueError as error:
        raise UserError(
            f'The mask value {value!r} is neither a grey level nor a colour like "#ff0000".'
        ) from error


def show_value(value: int) -> str:
    return str(value) if value >= 0 else f'"#{-value:06x}"'


def _read_sbd(path: Path) -> np.ndarray:
    from scipy.io import loadmat  # Slow to import, and only SBD needs it.

    try:
        return loadmat(path, simplify_cells=True)["GTcls"]["Segmentation"]
    except Exception as error:
        raise UserError(f"Cannot read the SBD mask {path}: {error!r}. Unpack SBD again.") from error


def read_values(label: Label) -> tuple[np.ndarray, np.ndarray | None]:
    """The [H, W] values of a label, and the colour of each index if it has a palette."""
    if isinstance(label, Drawing):
        return label.annotation.render(), None
    if label.suffix == ".mat":
        return _read_sbd(label), None
    pixels, palette = read_stored(label)
    if pixels.shape[2] == 3 and pixels.dtype == np.uint8:
        return colour_values(pixels), None
    if pixels.shape[2] > 1 and (pixels != pixels[..., :1]).any():
        raise UserError(
            f"The mask {label} has {pixels.shape[2]} different bands. Save it as grey or 8-bit RGB."
        )
    values = pixels[..., 0]
    if values.dtype != np.uint8:
        values = np.where(values >= 0, values, IGNORE)  # Negative numbers and NaN mark "no data".
        if (values % 1).any() or values.max() >= 1 << 24:
            raise UserError(f"The mask {label} holds fractions or huge numbers. Save it as class indices.")
        values = values.astype(np.int32)
    return values, None if palette is None else colour_values(palette)


def _count(values: np.ndarray) -> list[tuple[int, int]]:
    if values.dtype == np.uint8:
        found, counts, flat = np.arange(256), np.zeros(256, np.int64), values.ravel()
        for start in range(0, flat.size, 1 << 22):  # bincount makes an int64 copy.
            counts += np.bincount(flat[start : start + (1 << 22)], minlength=256)
    else:
        found, counts = np.unique(values, return_counts=True)
    commonest = np.argsort(-counts, kind="stable")[:MOST_VALUES]
    return [(int(found[i]), int(counts[i])) for i in commonest if counts[i]]


def _measure(label: Label) -> dict[str, Any]:
    values, palette = read_values(label)
    counts = _count(values)
    plane = values if values.dtype == np.uint8 else values.astype(np.float32)
    flat = cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0
    return {
        "size": values.shape,
        "digest": label.stamp()[1] if isinstance(label, Drawing) else file_digest(label),
        "counts": counts,
        "solid": _count(values[flat]),
        "colours": [] if palette is None else [(index, int(palette[index])) for index, _ in counts],
        "trimmed": palette is not None and not palette[len(counts) :].any(),
    }


@dataclass
class Survey:
    """What one label holds."""

    size: tuple[int, int]
    digest: str
    counts: dict[int, int]
    """Pixels of each value."""
    solid: dict[int, int]
    """Pixels of each value whose neighbours all have it too. A soft edge has none."""
    colours: dict[int, int]
    """The colour of each palette index in use."""
    trimmed: bool
    """Whether the palette holds only the colours in use, as when an optimiser made it."""

    def tally(self, by_colour: bool, solid: bool = False) -> Counter[int]:
        total: Counter[int] = Counter()
        for value, count in (self.solid if solid else self.counts).items():
            total[self.colours.get(value, value) if by_colour else value] += count
        return total


def survey(labels: Sequence[Label], root: Path) -> list[Survey | UserError]:
    return [
        m
        if isinstance(m, UserError)
        else Survey(
            tuple(m["size"]),
            m["digest"],
            dict(m["counts"]),
            dict(m["solid"]),
            dict(m["colours"]),
            m["trimmed"],
        )
        for m in measure_all(_measure, labels, root, "Reading masks")
    ]


@dataclass(eq=False)
class Coding:
    """Turns a label's values into class indices. Values it does not know become ignored."""

    table: dict[int, int] = field(default_factory=dict)
    by_colour: bool = False
    """Read palette files by colour instead of by index."""
    advice: str = ""
    """What to do about an unknown value."""

    @cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        values, indices = zip(*sorted(self.table.items()), (1 << 30, IGNORE), strict=True)
        return np.array(values, np.int32), np.array(indices, np.uint8)

    def _look_up(self, values: np.ndarray) -> np.ndarray:
        known, indices = self._sorted
        position = np.searchsorted(known, values)
        return np.where(known[position] == values, indices[position], np.uint8(IGNORE))

    def read(self, label: Label) -> np.ndarray:
        values, palette = read_values(label)
        if values.dtype != np.uint8:
            return self._look_up(values)
        return cv2.LUT(
            values, self._look_up(palette if self.by_colour and palette is not None else np.arange(256))
        )


@dataclass(frozen=True, eq=False)
class Sample:
    """A labelled image."""

    path: str
    """Relative to the root."""
    file: Path
    label: Label
    coding: Coding

    def read_mask(self) -> np.ndarray:
        """Upright uint8 [H, W] class indices, with 255 where there is no label."""
        mask = self.coding.read(self.label)
        size, orientation = image_header(self.file)
        # Some tools draw on a photo as it is stored. Only the mask's shape can show that.
        return upright(mask, orientation) if orientation > 4 and mask.shape != size else mask
