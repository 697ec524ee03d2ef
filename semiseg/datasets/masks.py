"""The mask decoder: from a label as it is stored to class indices.

A *value* is what a mask holds at a pixel: a grey level, a palette index or a colour. A colour is
stored as minus its 24-bit number, except that a grey colour is its level, so that a mask reads the
same whether it was saved as grey or as RGB.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

import cv2
import numpy as np
from PIL import ImageColor

from semiseg import IGNORE
from semiseg.datasets.measuring import Versioned, measure_all
from semiseg.errors import UserError
from semiseg.io.files import JsonObject, file_digest
from semiseg.io.images import read_stored

MOST_VALUES = 2048
STRAY_SHARE = 1e-4
"""Undeclared values on less than this share of the pixels are treated as unlabelled."""


class Annotation(Versioned, Protocol):
    """One image's label in an annotation tool's export."""

    classes: tuple[str, ...]

    def render(self) -> np.ndarray:
        """Draw it as uint8 [H, W] indices into `classes`."""


@runtime_checkable
class RawMask(Versioned, Protocol):
    """Something that holds values as a mask file does."""

    def read_values(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Do as the function of this name."""


Label = Path | RawMask | Annotation


def colour_values(rgb: np.ndarray | Sequence[Sequence[int]]) -> np.ndarray:
    """Convert colours [..., 3] to values."""
    red, green, blue = np.moveaxis(np.asarray(rgb), -1, 0).astype(np.int32, order="C")
    is_grey = (red == green) & (green == blue)
    return np.where(is_grey, red, -(red << 16 | green << 8 | blue))


def colour_of(value: int) -> tuple[int, ...]:
    """Convert a value back to red, green and blue."""
    return tuple((-value).to_bytes(3)) if value < 0 else (value,) * 3


def parse_value(setting: int | str) -> int:
    """Read a grey level, or a colour such as `#ff0000`, from a setting."""
    if str(setting).isdecimal():
        return int(setting)
    try:
        return int(colour_values([ImageColor.getrgb(str(setting))[:3]])[0])
    except ValueError as error:
        raise UserError(
            f'The mask value {setting!r} is neither a grey level nor a colour like "#ff0000".'
        ) from error


def format_value(value: int) -> str:
    """Write a value as a setting would give it."""
    return str(value) if value >= 0 else f'"#{-value:06x}"'


def read_values(label: Label) -> tuple[np.ndarray, np.ndarray | None]:
    """Read the values [H, W] of a label and, if it has a palette, the colour value of each index."""
    if not isinstance(label, Path):
        return label.read_values() if isinstance(label, RawMask) else (label.render(), None)
    if label.suffix == ".mat":
        return _read_sbd(label), None
    pixels, palette, alpha, no_data = read_stored(label)
    if alpha is not None and _label_is_in_alpha(pixels, alpha):
        return (alpha >> 8 if alpha.dtype == np.uint16 else alpha).astype(np.uint8), None
    bands = pixels.shape[2]
    if bands == 3 and pixels.dtype == np.uint8:
        return colour_values(pixels), None
    if bands > 1 and (pixels != pixels[..., :1]).any():
        raise UserError(f"The mask {label} has {bands} different bands. Save it as grey or 8-bit RGB.")
    values = pixels[..., 0]
    if values.dtype != np.uint8:
        is_label = values >= 0  # Negative numbers and NaN mark "no data".
        if no_data is not None and no_data > IGNORE:  # A declared 0 is usually the background.
            is_label &= values != no_data
        values = np.where(is_label, values, np.uint8(IGNORE))
        if (values % 1).any() or values.max() >= 2**24:
            raise UserError(f"The mask {label} holds fractions or huge numbers. Save it as class indices.")
        values = values.astype(np.int32)
    return values, None if palette is None else colour_values(palette)


def _label_is_in_alpha(pixels: np.ndarray, alpha: np.ndarray) -> bool:
    """It is, unless the colours are flat and tell the opaque part from the rest by themselves."""
    is_opaque = alpha > np.iinfo(alpha.dtype).max // 2
    if is_opaque.all():
        return False
    is_like_next = (pixels[:, 1:] == pixels[:, :-1]).all(2)
    shown = is_like_next[is_opaque[:, 1:]] if is_opaque[:, 1:].any() else is_like_next
    is_photo = shown.size > 0 and shown.mean() < 0.5
    return bool(is_photo or (pixels == pixels[0, 0]).all())


def _read_sbd(path: Path) -> np.ndarray:
    from scipy.io import loadmat  # Slow to import, and only SBD needs it.

    try:
        return loadmat(path, simplify_cells=True)["GTcls"]["Segmentation"]
    except Exception as error:
        raise UserError(f"Cannot read the SBD mask {path}: {error!r}. Unpack SBD again.") from error


@dataclass
class MaskStatistics:
    """What one label holds."""

    size: tuple[int, int]
    digest: str
    counts: dict[int, int]
    """Pixels of each value."""
    interior_counts: dict[int, int]
    """Pixels of each value whose neighbours all have it too. A soft edge has none."""
    palette: dict[int, int]
    """The colour of each palette index in use."""
    pieces: int
    """How many separate regions above 0 there are, not counting very thin ones."""
    palette_is_trimmed: bool
    """Whether the palette holds only the colours in use, as when an optimiser made it."""

    def histogram(self, *, by_colour: bool, interior: bool = False) -> Counter[int]:
        """Count the pixels of each value. With `by_colour`, a palette index counts as its colour."""
        total: Counter[int] = Counter()
        for value, count in (self.interior_counts if interior else self.counts).items():
            total[self.palette.get(value, value) if by_colour else value] += count
        return total


def mask_statistics(labels: Sequence[Label], root: Path) -> list[MaskStatistics | UserError]:
    """Measure each label of the dataset in `root`, or give the error that reading it raised."""
    results = measure_all(_measure, labels, root=root, title="Reading masks")
    return [result if isinstance(result, UserError) else _from_json(result) for result in results]


def interior_of(values: np.ndarray) -> np.ndarray:
    """Return the pixels whose neighbours all have their value."""
    plane = values if values.dtype == np.uint8 else values.astype(np.float32)
    return cv2.morphologyEx(plane, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) == 0


def _measure(label: Label) -> JsonObject:
    values, palette = read_values(label)
    counts = _count(values)
    is_interior = interior_of(values)
    regions, _ = cv2.connectedComponents((is_interior & (values != 0)).view(np.uint8), connectivity=8)
    return {
        "size": values.shape,
        "digest": file_digest(label) if isinstance(label, Path) else label.name_and_version()[1],
        "counts": counts,
        "interior": _count(values[is_interior]),
        "palette": [] if palette is None else [(index, int(palette[index])) for index, _ in counts],
        "pieces": regions - 1,
        "trimmed": palette is not None and not palette[len(counts) :].any(),
    }


def _from_json(measured: JsonObject) -> MaskStatistics:
    return MaskStatistics(
        size=tuple(measured["size"]),
        digest=measured["digest"],
        counts=dict(measured["counts"]),
        interior_counts=dict(measured["interior"]),
        palette=dict(measured["palette"]),
        pieces=measured["pieces"],
        palette_is_trimmed=measured["trimmed"],
    )


def _count(values: np.ndarray) -> list[tuple[int, int]]:
    """Return the commonest values with their counts. Masks are long runs, so runs are counted."""
    flat = values.ravel()
    if not flat.size:
        return []
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))
    distinct, value_of_run = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(value_of_run, weights=np.diff(starts, append=flat.size))
    commonest = np.argsort(-counts, kind="stable")[:MOST_VALUES]
    return [(int(distinct[position]), int(counts[position])) for position in commonest]


def index_table(values: Sequence[int]) -> dict[int, int]:
    """Map values that are given in class order to their indices. Unless it is among them, 255 is ignored."""
    return {IGNORE: IGNORE} | {value: index for index, value in enumerate(values)}


@dataclass(eq=False)
class MaskDecoder:
    """Turns a label's values into indices into `names`. Values that it does not know become ignored."""

    names: list[str]
    table: dict[int, int] = field(default_factory=dict)
    """The index of each value, or 255 for one that is ignored."""
    by_colour: bool = False
    """Whether palette files are read by colour instead of by index."""
    description: str = "class indices"
    advice: str = ""
    """What to do about an unknown value."""
    fallback: int = IGNORE
    """The index of the values that the table lacks."""

    @classmethod
    def of_indices(cls, names: Sequence[str], advice: str = "") -> Self:
        """Make the decoder of masks that hold the indices themselves."""
        return cls(list(names), index_table(range(len(names))), advice=advice)

    def renumbered(self, indices: Sequence[int], names: list[str]) -> Self:
        """Return a decoder that gives `indices[i]`, an index into `names`, where this one gives `i`."""
        table = {value: indices[old] if old < len(indices) else IGNORE for value, old in self.table.items()}
        fallback = IGNORE if self.fallback == IGNORE else indices[self.fallback]
        return replace(self, names=names, table=table, fallback=fallback)

    def unknown_values(self, statistics: MaskStatistics) -> Counter[int]:
        """Count a label's pixels of each value that belongs to no class."""
        histogram = statistics.histogram(by_colour=self.by_colour)
        return Counter({value: count for value, count in histogram.items() if value not in self.table})

    def read(self, label: Label) -> np.ndarray:
        """Decode a label to uint8 [H, W]."""
        values, palette = read_values(label)
        if values.dtype != np.uint8:
            return self._look_up(values)
        byte_values = palette if self.by_colour and palette is not None else np.arange(256)
        return cv2.LUT(values, self._look_up(byte_values))

    def _look_up(self, values: np.ndarray) -> np.ndarray:
        known, indices = self._sorted_table
        position = np.searchsorted(known, values)
        return np.where(known[position] == values, indices[position], np.uint8(self.fallback))

    @cached_property
    def _sorted_table(self) -> tuple[np.ndarray, np.ndarray]:
        sentinel = (2**30, IGNORE)  # Above every value, so that each search ends inside the table.
        values, indices = zip(*sorted(self.table.items()), sentinel, strict=True)
        return np.array(values, np.int32), np.array(indices, np.uint8)
