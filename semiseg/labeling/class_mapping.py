"""Matching an export's labels to the classes that a project already has."""

import logging
from collections.abc import Sequence

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.names import find_background, find_class
from semiseg.datasets.problems import Problems
from semiseg.errors import first_few
from semiseg.labeling.annotations import UNPAINTED

MAX_GAP_SHARE = 0.05
"""Up to this share of unpainted pixels are taken for gaps between regions, and not for a forgotten class."""
log = logging.getLogger(__name__)


def map_classes(
    labels: Sequence[str],
    pixels: np.ndarray,
    known: Sequence[str],
    problems: Problems,
    *,
    unpainted: str,
    add_classes: bool,
) -> tuple[list[str], np.ndarray]:
    """Return the project's classes after an import, and a table [256] from the export's indices to them.

    Args:
        labels: The export's classes.
        pixels: The pixels of each of the export's indices, [256].
        known: The project's classes. Without any, it takes the export's.
        problems: Gets the labels that fit no class.
        unpainted: A class name, ignore, or auto for the background class.
        add_classes: Whether unknown labels become new classes.
    """
    classes = list(known or labels)
    if known:
        may_add_background = unpainted == "background" and add_classes
    else:
        may_add_background = unpainted in ("auto", "background")
    if may_add_background and pixels[UNPAINTED] and find_background(classes) is None:
        classes.insert(len(known), "background")

    table = np.full(256, IGNORE, np.uint8)
    for value, label in enumerate(labels):
        if add_classes and pixels[value] and find_class(label, classes) is None:
            classes.append(label)
        if (index := find_class(label, classes)) is not None:
            table[value] = index
        elif pixels[value]:
            problems.errors.append(
                f"The label {label!r}, on {pixels[value]} pixels, is not among {first_few(classes, 30)}. "
                "Rename it in the tool, or pass --add_classes."
            )
    if unpainted != "ignore" and pixels[UNPAINTED]:
        table[UNPAINTED] = _unpainted_index(unpainted, pixels[UNPAINTED] / pixels.sum(), classes, problems)
    return classes, table


def _unpainted_index(setting: str, share: float, classes: Sequence[str], problems: Problems) -> int:
    name = "background" if setting == "auto" else setting
    if (index := find_class(name, classes)) is not None:
        return index
    if setting == "auto" and share <= MAX_GAP_SHARE:
        log.info(f"{share:.2%} of the pixels are unpainted, and stay unlabelled.")
    else:
        problems.errors.append(
            f"{share:.1%} of the pixels are unpainted, and there is no class {name!r}. "
            "Pass --unpainted ignore "
            f"to leave them unlabelled, or --unpainted CLASS with one of {first_few(classes, 30)}."
        )
    return IGNORE
