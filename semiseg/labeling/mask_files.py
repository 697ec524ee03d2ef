"""Annotations that are pictures, as in CVAT's mask exports and in a plain folder of masks."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.masks import STRAY_SHARE, MaskDecoder, MaskStatistics, format_value, mask_statistics
from semiseg.errors import UserError, first_few
from semiseg.labeling.annotations import UNPAINTED

Colour = tuple[int, ...]
Legend = list[tuple[str | None, Colour]]
"""The label and colour of each of a decoder's indices. A label of None stands for unpainted."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskFile:
    """A `Drawing` that is stored as a mask."""

    digest: str
    legend: Legend
    path: Path = field(compare=False)
    statistics: MaskStatistics = field(compare=False)
    decoder: MaskDecoder = field(compare=False)

    def __repr__(self) -> str:
        # Stored runs hold a hash of exactly this text.
        return f"MaskFile(digest={self.digest!r}, legend={self.legend!r}, white='undeclared')"

    def is_blank(self) -> bool:
        """Tell whether every pixel is unpainted."""
        unpainted = {index for index, (label, _) in enumerate(self.legend) if label is None}
        values = self.statistics.histogram(by_colour=self.decoder.by_colour)
        return all(self.decoder.table.get(value) in unpainted for value in values)

    def paint(self, indices: Mapping[str, int]) -> np.ndarray:
        """Decode the file, unless more than a few of its pixels belong to no class."""
        unknown = self.decoder.unknown_values(self.statistics)
        height, width = self.statistics.size
        if unknown.total() >= STRAY_SHARE * height * width:
            listed = [f"{format_value(value)} on {count} pixels" for value, count in unknown.most_common()]
            raise UserError(
                f"{self.path} has values that belong to no class: {first_few(listed, 5)}. "
                "Repaint them, or declare them in labelmap.txt as name:R,G,B::, "
                "with the name __ignore__ to leave them unlabelled."
            )
        table = np.full(256, IGNORE, np.uint8)
        table[: len(self.legend)] = [UNPAINTED if name is None else indices[name] for name, _ in self.legend]
        return table[self.decoder.read(self.path)]


def measure_masks(folder: Path, names: Sequence[str]) -> dict[str, MaskStatistics]:
    """Measure the masks of a folder, and raise the error of the first that cannot be read."""
    measured = {}
    for name, result in zip(names, mask_statistics([folder / name for name in names], folder), strict=True):
        if isinstance(result, UserError):
            raise result
        measured[name] = result
    return measured


def mask_drawings(
    folder: Path, masks: Mapping[str, MaskStatistics], decoder: MaskDecoder, legend: Legend
) -> dict[str, MaskFile]:
    """Make each mask's drawing, and warn of those with a few pixels that belong to no class."""
    with_strays = [
        name
        for name, mask in masks.items()
        if 0 < decoder.unknown_values(mask).total() < STRAY_SHARE * mask.size[0] * mask.size[1]
    ]
    if with_strays:
        log.warning(f"A few undeclared values count as unlabelled in {folder}: {first_few(with_strays)}.")
    return {
        name: MaskFile(
            digest=mask.digest, legend=legend, path=folder / name, statistics=mask, decoder=decoder
        )
        for name, mask in masks.items()
    }
