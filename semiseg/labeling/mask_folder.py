"""A plain folder of masks, for any paint program."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.classes import CLASS_FILES, ClassTable, find_class_table, read_class_table
from semiseg.datasets.mask_values import infer_decoder
from semiseg.datasets.masks import MaskDecoder, MaskStatistics
from semiseg.datasets.palettes import has_semiseg_palette
from semiseg.datasets.problems import Problems
from semiseg.datasets.source import MaskSettings
from semiseg.errors import UserError
from semiseg.io.files import read_lines, write_text
from semiseg.io.folders import find_images
from semiseg.io.predicted import write_prediction
from semiseg.labeling.annotations import AnnotatedImage, Export
from semiseg.labeling.mask_files import Legend, mask_drawings, measure_masks
from semiseg.labeling.pack_items import PackItem, hex_colour, palette_colour

FORMAT = "mask folder"


def read_mask_folder(
    folder: Path, known: Sequence[str], settings: MaskSettings, problems: Problems
) -> Export:
    """Read masks that are named after their images, as `--data.root` would read them.

    Args:
        folder: The masks' folder, or the one that holds `masks`.
        known: The project's classes, which serve if the folder names none.
        settings: What the user said about the masks' values.
        problems: Gets what the masks do not settle.
    """
    masks_folder = folder / "masks" if (folder / "masks").is_dir() else folder
    top = folder.parent if folder.name == "masks" else folder
    names = find_images(masks_folder)
    if masks_folder.name != "masks":
        names = [name for name in names if name.lower().endswith(".png")]
    if not names:
        return Export(FORMAT, classes=[], images=[])

    # A pack always has a classes.txt, so a labelmap.txt beside it was put there on purpose.
    class_files = [name for name in CLASS_FILES if (top / name).is_file() and read_lines(top / name)]
    if "labelmap.txt" in class_files:
        class_files = ["labelmap.txt"]
    table = find_class_table(settings.classes, top, class_files, known=known)
    if not table.names:
        table = ClassTable(list(known), origin="the run")
    if not table.names:
        raise UserError(f"No classes are known yet. Name them in {top / 'classes.txt'}, one a line from 0.")

    # Pre-annotations lie among masks that people made in their own way, so each kind is read apart.
    by_kind: dict[str, dict[str, MaskStatistics]] = defaultdict(dict)
    for name, mask in measure_masks(masks_folder, names).items():
        by_kind[_kind_of(mask)][name] = mask
    export = Export(FORMAT, classes=[], images=[])
    for kind, masks in sorted(by_kind.items()):
        decoder = MaskDecoder.of_indices(table.names)
        if kind != "semiseg's palette":
            decoder = infer_decoder(
                list(masks.values()),
                table,
                problems,
                mask_values=settings.parsed_mask_values(),
                ignore_values=settings.parsed_ignore_values(),
                objects=settings.objects,
            )
        legend: Legend = [(name, palette_colour(index)) for index, name in enumerate(decoder.names)]
        export.classes += decoder.names
        for name, drawing in mask_drawings(masks_folder, masks, decoder, legend).items():
            export.images.append(AnnotatedImage(name, source=drawing.path, drawing=drawing))
    return export


def _kind_of(mask: MaskStatistics) -> str:
    if has_semiseg_palette(mask):
        return "semiseg's palette"
    return "colour" if min(mask.histogram(by_colour=True)) < 0 else "grey"


def write_pack(items: Iterable[PackItem], classes: Sequence[str], prefix: Path) -> list[str]:
    """Write `images`, `masks` and `classes.txt` beside `prefix`, and return the steps to follow."""
    folder = prefix.parent
    class_file = folder / "classes.txt"
    # The masks of earlier packs depend on the order of this list, so it is only added to.
    listed = read_class_table(class_file, known=classes).names if class_file.is_file() else []
    added = [name for name in classes if name not in listed]
    listed += added
    if added or not class_file.is_file():
        write_text(class_file, "".join(f"{name}\n" for name in listed))
    positions = np.full(256, IGNORE, np.uint8)
    positions[: len(classes)] = [listed.index(name) for name in classes]

    (folder / "masks").mkdir(exist_ok=True)
    for item in items:
        item.copy_to(folder)
        path = folder / "masks" / f"{item.stem}.png"
        if item.pre_annotation is not None and not path.exists():
            write_prediction(path, positions[item.pre_annotation])

    painting = "Paint class numbers, and name them in classes.txt, one a line from 0 (usually background)."
    if listed:
        legend = [f"{index} {name} {hex_colour(palette_colour(index))}" for index, name in enumerate(listed)]
        painting = f"Paint class numbers or their colours: {', '.join(legend)}."
    return [
        f"Label the files in images/, in the order of {prefix.name}.csv.",
        "For each, correct or create the PNG of the same name in masks/.",
        painting,
    ]
