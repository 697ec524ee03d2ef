"""Working out which class each value in a set of mask files stands for."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from semiseg import IGNORE
from semiseg.datasets.classes import ClassTable
from semiseg.datasets.masks import STRAY_SHARE, MaskDecoder, MaskStatistics, format_value, index_table
from semiseg.datasets.palettes import VOC_BORDER, indices_of_colours, palettes_hold_colours
from semiseg.datasets.problems import Problems
from semiseg.errors import first_few

LARGEST_VOID_SHARE = 0.2
"""Where 255 covers more than this and might be a class, the user has to say."""
MANY_OBJECTS = 24
LEVEL_GAP = 8
"""Values this far apart are grey levels chosen for the eye, not indices."""


@dataclass
class _Histogram:
    """The pixels of each value over all masks, and those of them that lie on no edge."""

    counts: Counter[int]
    interior: Counter[int]

    @property
    def has_colours(self) -> bool:
        return min(self.counts) < 0

    @cached_property
    def has_soft_edges(self) -> bool:
        """Whether this is black and white with blurred edges or JPEG noise."""
        greys = [value for value in self.counts if 0 < value < 255]
        if len(greys) < 3 or self.has_colours:
            return False
        if not 128 <= max(self.counts) <= 255 or max(greys) < 32:
            return False
        near_black_or_white = sum(count for value, count in self.counts.items() if not 16 <= value < 240)
        grey_pixels = sum(self.counts[value] for value in greys)
        interior_grey_pixels = sum(self.interior[value] for value in greys)
        return 2 * near_black_or_white > self.counts.total() and interior_grey_pixels <= 0.1 * grey_pixels

    @cached_property
    def common(self) -> list[int]:
        """The values that are classes rather than strays, black first."""
        least = STRAY_SHARE * self.counts.total()
        common = {value for value, count in self.counts.items() if count >= least or value == IGNORE}
        if self.has_colours and len(common) > 8:  # Edges between colours may be blended.
            common = {value for value in common if self.interior[value]} or common
        if len(common) == 1:  # A rare foreground is all there is to learn.
            common = {value for value, _ in self.counts.most_common(2)}
        # A rare value that continues the indices is a rare class.
        following = max(common - {IGNORE}, default=0) + 1
        while following in self.counts and following not in common:
            is_speck_in_binary_mask = common == {0, IGNORE} and not self.interior[following]
            if is_speck_in_binary_mask:
                break
            common.add(following)
            following += 1
        return sorted(common, key=lambda value: (value < 0, abs(value)))

    def renamed(self, new_values: dict[int, int]) -> _Histogram:
        result = _Histogram(Counter(), Counter())
        for value, count in self.counts.items():
            result.counts[new_values.get(value, value)] += count
        for value, count in self.interior.items():
            result.interior[new_values.get(value, value)] += count
        return result


def infer_decoder(
    masks: Sequence[MaskStatistics],
    classes: ClassTable,
    problems: Problems,
    *,
    mask_values: Sequence[int] = (),
    ignore_values: Sequence[int] = (),
    objects: bool | None = None,
) -> MaskDecoder:
    """Make the decoder for some mask files. What their content does not settle is noted in `problems`.

    Args:
        masks: What each file holds.
        classes: The classes that were named, if any.
        problems: Gets the errors and warnings.
        mask_values: The value of each class, if the user gave it.
        ignore_values: Values that the user said mean "no label".
        objects: Whether each object has a number of its own, if the user said.
    """
    ignore_values = [*ignore_values, *classes.ignored_values]
    by_colour = palettes_hold_colours(masks, declared=mask_values or classes.values)
    histogram = _Histogram(Counter(), Counter())
    for mask in masks:
        histogram.counts.update(mask.histogram(by_colour=by_colour))
        histogram.interior.update(mask.histogram(by_colour=by_colour, interior=True))
    for value in ignore_values:
        del histogram.counts[value]

    table_gives_levels = not classes.has_colours and classes.values != list(range(len(classes.values)))
    may_be_objects = objects is None and not mask_values and not classes.values
    if objects or (may_be_objects and _are_numbered_objects(masks, len(classes.names))):
        decoder = _from_objects(histogram, classes, problems, is_confirmed=bool(objects))
    elif mask_values or table_gives_levels:
        decoder = _from_listed_values(list(mask_values or classes.values), classes.names, histogram, problems)
    elif not histogram.counts:
        decoder = MaskDecoder.of_indices(classes.names)
    elif classes.has_colours and _follows_colour_table(histogram, classes):
        decoder = _from_colour_table(classes, histogram, problems)
    else:
        aliases = {}
        if histogram.has_colours:
            aliases = indices_of_colours(histogram.common, [] if by_colour else masks, len(classes.names))
        decoder = _from_content(histogram.renamed(aliases), classes, problems)
        decoder.table |= {colour: decoder.table[i] for colour, i in aliases.items() if i in decoder.table}
    decoder.table |= dict.fromkeys(ignore_values, IGNORE)
    decoder.by_colour = by_colour
    return decoder


def _are_numbered_objects(masks: Sequence[MaskStatistics], named_classes: int) -> bool:
    """Objects are numbered one after another, each is one piece, and images differ in how many they have."""
    numbers = [sorted(mask.counts.keys() - {0, IGNORE}) for mask in masks]
    filled = [(each, mask.pieces) for each, mask in zip(numbers, masks, strict=True) if each and each[0] > 0]
    counts = {len(each) for each, _ in filled}
    has_many = max(counts, default=0) >= MANY_OBJECTS
    has_varying = len(counts) >= 3 and max(counts) >= 4
    if not (has_many or has_varying) or max(each[-1] for each, _ in filled) < named_classes:
        return False
    fitting = [
        each
        for each, pieces in filled
        if len(each) >= 0.8 * (each[-1] - each[0] + 1) and 0.3 * len(each) <= pieces <= 1.5 * len(each)
    ]
    return len(fitting) >= 0.9 * len(filled)


def _from_objects(
    histogram: _Histogram, classes: ClassTable, problems: Problems, is_confirmed: bool
) -> MaskDecoder:
    if not is_confirmed:
        problems.errors.append(
            f"The masks hold {len(histogram.counts)} values, which look like a number for each object. To "
            "make everything above 0 one class, add --data.objects true. If each value is a class, add "
            "--data.objects false."
        )
    elif len(classes.names) > 2:
        problems.errors.append(
            f"--data.objects gives one class and the background, but {classes.origin} names "
            f"{len(classes.names)}. Give --data.classes '[background, NAME]'."
        )
    names = _two_classes(classes.names[:2], has_soft_edges=False).names
    table = dict.fromkeys(histogram.counts, 1) | {0: 0}
    return MaskDecoder(names, table, description="numbered objects of one class", fallback=1)


def values_in_names(names: Sequence[str]) -> list[int]:
    """Return the values behind the names that classes get when the data has none. Real names give none."""
    matches = [re.fullmatch(r"class_(\d+)|colour_([0-9a-f]{6})", name) for name in names]
    values = [int(match[1]) if match[1] else -int(match[2], 16) for match in matches if match]
    return values if len(values) == len(names) else []


def _names_for(values: Iterable[int]) -> list[str]:
    return [f"class_{value}" if value >= 0 else f"colour_{-value:06x}" for value in values]


def _flag_for(values: Iterable[int]) -> str:
    return f"--data.mask_values='[{','.join(format_value(value) for value in values)}]'"


def _listing(values: Sequence[int]) -> str:
    return first_few([format_value(value) for value in values], 12)


def _cut_at_128(black: int, white: int) -> dict[int, int]:
    return {value: white if value >= 128 else black for value in range(256)}


def _from_listed_values(
    values: list[int], names: list[str], histogram: _Histogram, problems: Problems
) -> MaskDecoder:
    names = names or (["background", "foreground"] if values == [0, 255] else _names_for(values))
    if len(names) != len(values) or len(set(values)) < len(values):
        problems.errors.append(
            f"{_flag_for(values)} must give one value of its own to each of {len(names)} classes."
        )
        names = _names_for(values)
    table = index_table(values)
    if set(values) == {0, 255} and histogram.has_soft_edges:
        table = _cut_at_128(black=table[0], white=table[255])
    return MaskDecoder(names, table, description=f"the values {_listing(values)}")


def _follows_colour_table(histogram: _Histogram, classes: ClassTable) -> bool:
    """Grey masks beside a table of colours may still be black and white, or two grey levels."""
    if histogram.has_colours or IGNORE in classes.values:
        return True
    if histogram.common == [0, IGNORE]:
        return False
    return len(classes.names) > 2 or set(histogram.common) <= {*classes.values, IGNORE}


def _from_colour_table(classes: ClassTable, histogram: _Histogram, problems: Problems) -> MaskDecoder:
    if set(classes.values) == {0, 255} and histogram.has_soft_edges:
        return _from_listed_values(classes.values, classes.names, histogram, problems)
    by_index = {number: index for index, number in enumerate(classes.numbers or range(len(classes.names)))}
    by_colour = {value: index for index, value in enumerate(classes.values)}
    # Black is also index 0, so the other values have to show which of the two is meant.
    if not histogram.has_colours and not set(histogram.common) <= {*classes.values, IGNORE}:
        table = by_colour | by_index
    else:
        table = by_index | by_colour
        for value, count in Counter(classes.values).items():
            if count > 1 and value in histogram.counts:
                problems.errors.append(
                    f"{classes.origin} gives the colour {format_value(value)} to {count} classes. "
                    "Give each class its own."
                )
    table = {IGNORE: IGNORE, VOC_BORDER: IGNORE} | table
    return MaskDecoder(classes.names, table, description=f"the colours or indices in {classes.origin}")


def _from_content(histogram: _Histogram, classes: ClassTable, problems: Problems) -> MaskDecoder:
    names, common = classes.names, histogram.common
    is_black_and_white = histogram.has_soft_edges or common in ([0, IGNORE], [IGNORE])
    if (is_black_and_white and len(names) <= 2) or (common == [0] and len(names) < 2):
        return _two_classes(names, histogram.has_soft_edges)

    labels = [value for value in common if value != IGNORE]
    if len(names) == 1 and len(labels) == 2:
        names = ["background", *names]
    highest = max(labels, default=0)
    are_spaced = len(common) > 1 and all(abs(b - a) >= LEVEL_GAP for a, b in pairwise(common))
    if min(common) < 0:
        are_indices = False
    elif names:
        are_indices = highest < len(names) or not are_spaced
    else:
        are_indices = highest < IGNORE and not are_spaced
    if are_indices:
        return _from_indices(histogram, names, classes.origin, problems)
    return _from_levels(common, names, classes.origin, problems)


def _two_classes(names: list[str], has_soft_edges: bool) -> MaskDecoder:
    if len(names) < 2:
        names = ["background", *(names or ["foreground"])]
    if has_soft_edges:
        table = _cut_at_128(black=0, white=1)
        return MaskDecoder(names, table, description="two classes with soft edges, cut at 128")
    return MaskDecoder(names, {0: 0, 255: 1}, description="two classes, as 0 and 255")


def _unsettled_255(common: list[int]) -> str:
    return (
        f"The masks hold the values {_listing(common)}, which do not settle what 255 means. If 255 is a "
        f"class, add {_flag_for(common)}. If it means \"no label\", add --data.ignore_values='[255]'."
    )


def _from_indices(histogram: _Histogram, names: list[str], origin: str, problems: Problems) -> MaskDecoder:
    common = histogram.common
    labels = [value for value in common if value != IGNORE]
    highest = max(labels, default=0)
    count = len(names) or highest + 1

    only_last_class_is_absent = len(labels) == count - 1 and highest == count - 2
    could_be_a_class = not names or only_last_class_is_absent
    is_widespread = histogram.counts[IGNORE] > LARGEST_VOID_SHARE * histogram.counts.total()
    is_black_and_white = histogram.has_soft_edges or common == [0, IGNORE]
    if is_black_and_white and len(names) > 2:
        problems.errors.append(
            f"The masks hold only 0 and 255, so the {len(names)} classes of {origin} do not settle what 255 "
            f"means. Name the two that they show, as in --data.classes='[{names[0]}, {names[1]}]'. If 255 "
            "means \"no label\", add --data.ignore_values='[255]'."
        )
    elif (could_be_a_class and is_widespread) or is_black_and_white:
        problems.errors.append(_unsettled_255(common))
    elif could_be_a_class and histogram.counts[IGNORE]:
        problems.warnings.append(
            f'255 in the masks is read as "no label". If it is a class, add {_flag_for(common)}.'
        )

    advice = f"{origin} names {count} classes, 0 to {count - 1}. " if names else ""
    from_one = _flag_for(range(1, count + 1))
    if highest == count and 0 not in common:
        advice += f"If the classes count from 1, add {from_one}. "
    elif highest == count:
        advice += (
            'If 0 is background, add it to the classes. If 0 means "no label", as in ADE20K, add '
            f"--data.ignore_values='[0]' {from_one}. "
        )
    return MaskDecoder.of_indices(names or _names_for(range(count)), advice=advice)


def _from_levels(values: list[int], names: list[str], origin: str, problems: Problems) -> MaskDecoder:
    """Each grey level or colour is a class, in rising order."""
    found = f"The masks hold the values {_listing(values)}"
    without_255 = [value for value in values if value != IGNORE]
    if len(values) > IGNORE:
        problems.errors.append(
            f"The masks hold over {IGNORE} different values, as photos or JPEG files do. Save masks as PNG, "
            "or name the right ones in a list file for --data.labeled."
        )
        values = values[:IGNORE]
    elif names and len(names) == len(without_255):
        values = without_255
    elif names and len(names) != len(values):
        problems.errors.append(
            f"{found}, but {origin} names {len(names)} classes. Give the value of each class, in "
            f"order, as in {_flag_for(values)}."
        )
        names = []
    elif not names and IGNORE in values and min(values) >= 0:
        problems.errors.append(_unsettled_255(values))

    are_colours = min(values) < 0
    is_one_colour_on_black = len(values) <= 2 and values[0] == 0
    if names and are_colours and not is_one_colour_on_black:
        problems.errors.append(
            f"{found}, but {origin} does not say which colour is which class. Give the colours in "
            f"the order of the classes, as in {_flag_for(values)}."
        )
    description = f"{'colours' if are_colours else 'grey levels'} {_listing(values)}"
    return MaskDecoder(names or _names_for(values), index_table(values), description=description)
