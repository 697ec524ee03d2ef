"""Well-known mask palettes, and whether a palette file's labels are its indices or its colours."""

from collections.abc import Sequence

from semiseg import IGNORE
from semiseg.datasets.masks import MaskStatistics, colour_values
from semiseg.io.pictures import PALETTE

CLASSES_IF_UNNAMED = 32
"""Without class names, a colour counts as a well-known palette's only if its index is below this."""


def _voc_colour(index: int) -> list[int]:
    """Deal the index's bits out to red, green and blue in turn, from each band's highest bit down."""
    colour = [0, 0, 0]
    for bit in range(8):
        rank, band = divmod(bit, 3)
        colour[band] |= (index >> bit & 1) << (7 - rank)
    return colour


def _indices_by_value(colours: Sequence[Sequence[int]]) -> dict[int, int]:
    return {value: index for index, value in enumerate(colour_values(colours).tolist())}


VOC_COLOURS = _indices_by_value([_voc_colour(index) for index in range(256)])
SEMISEG_COLOURS = _indices_by_value(PALETTE.tolist())
VOC_BORDER = int(colour_values([_voc_colour(IGNORE)])[0])


def has_semiseg_palette(mask: MaskStatistics) -> bool:
    """Tell whether a mask is a palette file with the indices and colours that semiseg writes."""
    return bool(mask.palette) and all(SEMISEG_COLOURS.get(c) == index for index, c in mask.palette.items())


def palettes_hold_colours(masks: Sequence[MaskStatistics], declared: Sequence[int]) -> bool:
    """Tell whether the indices in palette files are an accident of saving, and the colours are the labels.

    Args:
        masks: All the masks, with or without a palette.
        declared: The classes' values, if a table or a setting gives them.
    """
    paletted = [mask for mask in masks if mask.palette]
    repeats_a_colour = any(len(set(mask.palette.values())) < len(mask.palette) for mask in paletted)
    if not paletted or repeats_a_colour:
        return False
    pairs = {pair for mask in paletted for pair in mask.palette.items()}
    indices = {index for index, _ in pairs}
    colours = {colour for _, colour in pairs}

    colours_are_declared = colours <= {*declared, IGNORE}
    indices_are_declared = indices <= {*declared, IGNORE}
    if declared and colours_are_declared != indices_are_declared:
        return colours_are_declared

    values_elsewhere = {value for mask in masks if not mask.palette for value in mask.counts}
    if colours <= values_elsewhere and not indices <= values_elsewhere:
        return True
    has_semiseg_colours = min(colours) < 0 and colours <= SEMISEG_COLOURS.keys()
    if has_semiseg_colours and not all(has_semiseg_palette(mask) for mask in paletted):
        return True
    a_colour_has_two_indices = len(colours) < len(pairs)
    an_index_has_two_colours = len(indices) < len(pairs)
    all_are_trimmed = all(mask.palette_is_trimmed for mask in paletted)
    return a_colour_has_two_indices or (an_index_has_two_colours and all_are_trimmed)


def indices_of_colours(
    values: Sequence[int], masks: Sequence[MaskStatistics], classes: int
) -> dict[int, int]:
    """Return the index of each colour, if all among `values` come from one palette. Else return nothing.

    The palette of the `masks` that have one is tried first, then VOC's, then semiseg's.
    """
    classes = classes or CLASSES_IF_UNNAMED
    own = {colour: index for mask in masks for index, colour in mask.palette.items()}
    for palette in (own, VOC_COLOURS, SEMISEG_COLOURS):
        if any(value < 0 and value not in palette for value in values):
            continue
        indices = [palette[value] for value in values if value in palette]
        if palette is own or all(index < classes or index == IGNORE for index in indices):
            # A grey level that could be an index stays one.
            return {colour: index for colour, index in palette.items() if not 0 <= colour < classes}
    return {}
