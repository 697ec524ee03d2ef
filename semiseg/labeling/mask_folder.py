"""Masks kept as pictures: CVAT's Segmentation mask 1.1, and the plain folder of a pack."""

import functools
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image

from semiseg import IGNORE
from semiseg.datasets.names import split_in
from semiseg.errors import UserError
from semiseg.io import images
from semiseg.io.files import file_digest
from semiseg.labeling.annotations import UNPAINTED, AnnotatedImage, Export, reading

Colour = tuple[int, ...]
BLACK = (0, 0, 0)
WHITE = (255, 255, 255)
VOC_BORDER = (224, 224, 192)
STRAY_SHARE = 1e-4
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class MaskFile:
    """A picture in the legend's colours, or of positions in the legend."""

    path: Path = field(repr=False, compare=False)
    digest: str
    legend: Sequence[tuple[str | None, Colour]]
    """A label of None stands for unpainted."""
    white: Literal["undeclared", "ignore", "class"] = "undeclared"
    """What 255 is, unless the legend says."""

    def is_blank(self) -> bool:
        labels = {label: 0 for label, _ in self.legend if label}
        with Image.open(self.path) as picture:
            return picture.getcolors(1) is not None and bool((self.paint(labels) == UNPAINTED).all())

    def paint(self, indices: Mapping[str, int]) -> np.ndarray:
        meanings = [UNPAINTED if label is None else indices[label] for label, _ in self.legend]
        by_colour: dict[Colour, int] = {VOC_BORDER: IGNORE}
        if self.white != "undeclared":
            by_colour[WHITE] = meanings[1] if self.white == "class" else IGNORE
        by_colour |= {colour: meaning for (_, colour), meaning in zip(self.legend, meanings, strict=True)}

        codes, found = _read_codes(self.path)
        table = {code: by_colour[colour] for code, (colour, _, _) in found.items() if colour in by_colour}
        positions = {code: position for code, (_, position, _) in found.items() if position is not None}
        colours = {colour for colour, _, _ in found.values()}
        if len(positions) == len(found) and not (len(table) == len(colours) == len(found)):
            # These are indices, and a palette's spare entries are black whatever they stand for.
            table = {code: meaning for code, meaning in table.items() if found[code][0] != BLACK}
            by_position = {IGNORE: IGNORE} if self.white == "ignore" else {}
            by_position |= enumerate(meanings)
            table |= {code: by_position[p] for code, p in positions.items() if p in by_position}
        if strays := sorted((found[code] for code in found.keys() - table), key=lambda stray: -stray[2]):
            listed = ", ".join(f"{c if p is None else p} on {count} pixels" for c, p, count in strays[:5])
            if sum(count for _, _, count in strays) >= STRAY_SHARE * codes.size:
                raise UserError(
                    f"{self.path} has values that belong to no class: {listed}. "
                    "Repaint them, or declare them in labelmap.txt as name:R,G,B::, "
                    "with the name __ignore__ to leave them unlabelled."
                )
            _warn_once(f"{self.path}: undeclared values count as unlabelled: {listed}.")
        mask = np.full(codes.shape, IGNORE, np.uint8)
        for code, meaning in table.items():
            mask[codes == code] = meaning
        return mask


def palette_colour(index: int) -> Colour:
    return tuple(images.PALETTE[index].tolist())


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)


def _read_codes(path: Path) -> tuple[np.ndarray, dict[int, tuple[Colour, int | None, int]]]:
    """A number for each pixel, and for each number its colour, the index it could be, and its count."""
    pixels, palette = images.read_stored(path)
    in_colour = pixels.shape[2] >= 3
    codes: np.ndarray = pixels[..., 0].astype(np.uint32 if in_colour else np.uint16)
    if in_colour:
        codes = codes << 16 | pixels[..., 1].astype(np.uint32) << 8 | pixels[..., 2]
    found: dict[int, tuple[Colour, int | None, int]] = {}
    # Masks are long runs, so counting runs is much faster than sorting pixels.
    flat = codes.ravel()
    starts = np.flatnonzero(np.r_[True, flat[1:] != flat[:-1]])
    distinct, run_codes = np.unique(flat[starts], return_inverse=True)
    counts = np.bincount(run_codes, np.diff(starts, append=flat.size)).astype(int)
    for code, count in zip(distinct.tolist(), counts.tolist(), strict=True):
        if in_colour:
            colour = tuple((code & 0xFFFFFF).to_bytes(3))
            found[code] = colour, colour[0] if len(set(colour)) == 1 else None, count
        else:
            found[code] = (code,) * 3 if palette is None else tuple(palette[code].tolist()), code, count
    return codes, found


def read_lines(path: Path) -> list[str]:
    with reading(path):
        return [line.strip() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]


def _read_labelmap(path: Path) -> list[tuple[str, Colour]]:
    legend: dict[Colour, str] = {}
    for line in read_lines(path):
        if line.startswith("#"):
            continue
        name, text = line.rsplit(":", 3)[:2] if ":" in line else (line, "")
        colour = tuple(int(part) for part in text.split(",") if part.strip())
        if len(colour) != 3:
            raise ValueError(f"the line {line!r} is not of the form name:R,G,B::")
        if colour in legend:
            raise ValueError(f"{legend[colour]!r} and {name!r} share the colour {colour}")
        legend[colour] = name.strip()
    return [(name, colour) for colour, name in legend.items()]


def _mask_files(folder: Path, legend: Sequence[tuple[str | None, Colour]]) -> dict[str, MaskFile]:
    return {
        name: MaskFile(folder / name, file_digest(folder / name), legend)
        for name in images.find_images(folder)
    }


def read_cvat_masks(labelmap: Path) -> Export:
    declared = _read_labelmap(labelmap)
    # CVAT adds this label by itself, and gives it to every pixel that nobody painted.
    legend = [(None if name == "background" else name, colour) for name, colour in declared]
    if all(label and colour != BLACK for label, colour in legend):
        legend.append((None, BLACK))
    splits = {
        line.replace("\\", "/"): split
        for listing in sorted(labelmap.parent.glob("ImageSets/Segmentation/*"))
        if (split := split_in(listing.stem)) and not listing.name.startswith(".")
        for line in read_lines(listing)
    }
    annotated = [
        AnnotatedImage(name, mask.path, mask, split=splits.get(name.rpartition(".")[0]))
        for name, mask in _mask_files(labelmap.parent / "SegmentationClass", legend).items()
    ]
    return Export("CVAT segmentation masks", [label for label, _ in legend if label], annotated)


def read_mask_folder(folder: Path, classes: Sequence[str]) -> Export:
    """Masks named after their images, in `folder/masks` or `folder`. `classes` serves if it names none."""
    masks = folder / "masks" if (folder / "masks").is_dir() else folder
    beside = folder.parent if folder.name == "masks" else folder
    if (beside / "labelmap.txt").is_file():
        with reading(beside / "labelmap.txt"):
            legend = _read_labelmap(beside / "labelmap.txt")
    else:
        names = read_lines(beside / "classes.txt") if (beside / "classes.txt").is_file() else []
        legend = [(name, palette_colour(index)) for index, name in enumerate(names or classes)]
    files = {name: replace(mask, white="ignore") for name, mask in _mask_files(masks, legend).items()}
    if masks.name != "masks":
        files = {name: mask for name, mask in files.items() if name.lower().endswith(".png")}
    if files and not legend:
        raise UserError(
            f"No classes are known yet. Name them in {beside / 'classes.txt'}, one a line from 0."
        )

    greys = {}
    for name, mask in files.items():
        found = _read_codes(mask.path)[1].values()
        if all(colour == (position,) * 3 for colour, position, _ in found):
            greys[name] = {position for _, position, _ in found}
    if set().union(*greys.values()) - {0} == {IGNORE} and WHITE not in dict(legend).values():
        if len(legend) != 2:
            raise UserError(
                f"The masks in {masks} hold only 0 and 255, but there are {len(legend)} classes. "
                f"Say which they are in {beside / 'labelmap.txt'}, with lines such as name:255,255,255::"
            )
        files |= {name: replace(files[name], white="class") for name in greys}
    annotated = [AnnotatedImage(name, mask.path, mask) for name, mask in files.items()]
    return Export("mask folder", [name for name, _ in legend], annotated)
