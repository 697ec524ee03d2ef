"""Works out which class each value in a dataset's mask files stands for."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

from semiseg import IGNORE
from semiseg.datasets.classes import Declared
from semiseg.datasets.masks import Survey, colour_values, show_value
from semiseg.datasets.problems import Problems, some
from semiseg.io.images import PALETTE

STRAY_SHARE = 1e-4
"""Undeclared values on less than this share of the pixels are treated as unlabelled."""
LARGEST_VOID_SHARE = 0.2
"""Where 255 covers more than this and might be a class, the user has to say."""
LEVEL_GAP = 8
"""Values this far apart are grey levels chosen for the eye, not indices."""


@dataclass
class Meaning:
    """What the values in mask files mean."""

    description: str
    names: list[str]
    table: dict[int, int] = field(default_factory=dict)
    """Value to position in `names`, or to 255 if it is ignored."""
    by_colour: bool = False
    advice: str = ""


def listed(values: Sequence[int]) -> dict[int, int]:
    """The table for values given in class order."""
    return {IGNORE: IGNORE} | {value: index for index, value in enumerate(values)}


def _voc_colour(index: int) -> list[int]:
    return [sum((index >> 3 * bit + band & 1) << 7 - bit for bit in range(3)) for band in range(3)]


VOC_COLOURS, _OUR_COLOURS = [
    {colour: index for index, colour in enumerate(colour_values(colours).tolist())}
    for colours in ([_voc_colour(index) for index in range(256)], PALETTE.tolist())
]


def _name_of(value: int) -> str:
    return f"class_{value}" if value >= 0 else f"colour_{-value:06x}"


def values_in_names(names: Sequence[str]) -> list[int]:
    """The values behind the names that classes get when the data has none; empty for real names."""
    matches = [re.fullmatch(r"class_(\d+)|colour_([0-9a-f]{6})", name) for name in names]
    values = [int(match[1]) if match[1] else -int(match[2], 16) for match in matches if match]
    return values if len(values) == len(names) else []


def _setting(values: Sequence[int]) -> str:
    return f"--data.mask_values='[{','.join(map(show_value, values))}]'"


def _palettes_are_colours(surveys: Sequence[Survey], declared: Sequence[int]) -> bool:
    """Whether the indices in palette files are an accident of saving, and the colours are the labels."""
    palettes = [survey for survey in surveys if survey.colours]
    if not palettes or any(len({*p.colours.values()}) < len(p.colours) for p in palettes):
        return False
    pairs = {pair for survey in palettes for pair in survey.colours.items()}
    indices, colours = {index for index, _ in pairs}, {colour for _, colour in pairs}
    if declared and (colours <= {*declared, IGNORE}) != (indices <= {*declared, IGNORE}):
        return colours <= {*declared, IGNORE}
    elsewhere = {value for survey in surveys if not survey.colours for value in survey.counts}
    if colours <= elsewhere and not indices <= elsewhere:
        return True
    return len(colours) < len(pairs) or (len(indices) < len(pairs) and all(p.trimmed for p in palettes))


def _has_soft_edges(counts: Counter[int], solid: Counter[int]) -> bool:
    """Whether this is black and white with blurred edges or JPEG noise."""
    between = [value for value in counts if 0 < value < 255]
    if len(between) < 3 or min(counts) < 0 or not 128 <= max(counts) <= 255 or max(between) < 32:
        return False
    ends = sum(count for value, count in counts.items() if not 16 <= value < 240)
    flat = sum(solid[value] for value in between)
    return 2 * ends > counts.total() and flat <= 0.1 * sum(counts[value] for value in between)


def _common_values(counts: Counter[int], solid: Counter[int]) -> list[int]:
    """The values that are classes rather than strays, black first."""
    least = STRAY_SHARE * counts.total()
    common = {value for value, count in counts.items() if count >= least or value == IGNORE}
    if min(counts) < 0 and len(common) > 8:  # Blended edges between colours.
        common = {value for value in common if solid[value]} or common
    if len(common) == 1:  # A rare foreground is all there is to learn.
        common = {value for value, _ in counts.most_common(2)}
    while (following := max(common - {IGNORE}, default=0) + 1) in counts and following not in common:
        if common == {0, IGNORE} and not solid[following]:  # A speck in a black and white mask.
            break
        common.add(following)
    return sorted(common, key=lambda value: (value < 0, abs(value)))


def _colour_indices(colours: Sequence[int], surveys: Sequence[Survey], classes: int) -> dict[int, int]:
    """The index of each colour, if they all come from the dataset's own palette or a well-known one."""
    own = {colour: index for survey in surveys for index, colour in survey.colours.items()}
    for indices in (own, VOC_COLOURS, _OUR_COLOURS):
        if all(colour in indices for colour in colours if colour < 0):
            found = {colour: indices[colour] for colour in colours if colour in indices}
            if indices is own or all(index < (classes or 32) or index == IGNORE for index in found.values()):
                return {c: i for c, i in indices.items() if c < 0 or c >= (classes or 32)}
    return {}


def _translate(counts: Counter[int], aliases: dict[int, int]) -> Counter[int]:
    translated: Counter[int] = Counter()
    for value, count in counts.items():
        translated[aliases.get(value, value)] += count
    return translated


def _two_classes(names: list[str], soft: bool) -> Meaning:
    names = ["background", *(names or ["foreground"])][-2:]
    if soft:
        return Meaning(
            "two classes with soft edges, cut at 128", names, {v: int(v >= 128) for v in range(256)}
        )
    return Meaning("two classes, as 0 and 255", names, {0: 0, 255: 1})


def _from_counts(
    counts: Counter[int], solid: Counter[int], declared: Declared, problems: Problems
) -> Meaning:
    names, common = declared.names, _common_values(counts, solid)
    others = [value for value in common if value != IGNORE]
    soft = _has_soft_edges(counts, solid)
    if (
        len(names) <= 2
        and (soft or {*common} <= {0, IGNORE})
        and (IGNORE in common or soft or len(names) < 2)
    ):
        return _two_classes(names, soft)
    if len(names) == 1 and len(others) == 2:
        names = ["background", *names]
    highest = max(others, default=0)
    spaced = len(common) > 1 and all(abs(b - a) >= LEVEL_GAP for a, b in pairwise(common))
    if names:
        indexed = min(common) >= 0 and (highest < len(names) or not spaced)
    else:
        indexed = min(common) >= 0 and highest < IGNORE and not spaced
    question = (
        f"If 255 is a class, add {_setting(common)}. "
        "If it means \"no label\", add --data.ignore_values='[255]'."
    )
    found = f"The masks hold the values {some([show_value(value) for value in common], 12)}"
    if indexed:
        count = len(names) or highest + 1
        unclaimed = not names or (len(others) == count - 1 and highest == count - 2)
        if (unclaimed and counts[IGNORE] > LARGEST_VOID_SHARE * counts.total()) or (
            soft or common == [0, IGNORE]
        ):
            problems.errors.append(f"{found}, which do not settle what 255 means. {question}")
        elif unclaimed and counts[IGNORE]:
            problems.warnings.append(
                f'255 in the masks is read as "no label". If it is a class, add {_setting(common)}.'
            )
        advice = f"{declared.origin} names {count} classes, 0 to {count - 1}. " if names else ""
        if highest == count and 0 not in common:
            advice += f"If the classes count from 1, add {_setting(range(1, count + 1))}. "
        elif highest == count:
            advice += (
                f'If 0 is background, add it to the classes. If 0 means "no label", as in ADE20K, add '
                f"--data.ignore_values='[0]' {_setting(range(1, count + 1))}. "
            )
        names = names or [_name_of(value) for value in range(count)]
        return Meaning("class indices", names, listed(range(count)), advice=advice)
    if len(common) > IGNORE:
        problems.errors.append(
            f"The masks hold over {IGNORE} different values, as photos or JPEG files do. Save masks as PNG, "
            "or name the right ones in a list file for --data.labeled."
        )
        common = common[:IGNORE]
    elif names and len(names) == len(others):
        common = others
    elif names and len(names) != len(common):
        problems.errors.append(
            f"{found}, but {declared.origin} names {len(names)} classes. Give the value of each class, in "
            f"order, as in {_setting(common)}."
        )
        names = []
    elif not names and IGNORE in common and min(common) >= 0:
        problems.errors.append(f"{found}, which do not settle what 255 means. {question}")
    if names and min(common) < 0 and (len(common) > 2 or common[0] != 0):
        problems.errors.append(
            f"{found}, but {declared.origin} does not say which colour is which class. Give the colours in "
            f"the order of the classes, as in {_setting(common)}."
        )
    kind = "colours" if min(common) < 0 else "grey levels"
    description = f"{kind} {some([show_value(value) for value in common], 12)}"
    return Meaning(description, names or [_name_of(value) for value in common], listed(common))


def infer_meaning(
    surveys: Sequence[Survey],
    declared: Declared,
    given: Sequence[int],
    ignored: Sequence[int],
    problems: Problems,
) -> Meaning:
    """Read the masks' values in the light of the declared classes, `mask_values` and `ignore_values`."""
    by_colour = _palettes_are_colours(surveys, given or declared.values)
    counts: Counter[int] = Counter()
    solid: Counter[int] = Counter()
    for survey in surveys:
        counts.update(survey.tally(by_colour))
        solid.update(survey.tally(by_colour, solid=True))
    for value in ignored:
        del counts[value]
    has_colours = min(declared.values, default=0) < 0
    values = given or (
        [] if has_colours or declared.values == [*range(len(declared.values))] else declared.values
    )
    aliases: dict[int, int] = {}
    if values:
        names = declared.names or (
            ["background", "foreground"] if values == [0, 255] else [*map(_name_of, values)]
        )
        if len(names) != len(values) or len({*values}) < len(values):
            problems.errors.append(
                f"{_setting(values)} must give one value of its own to each of {len(names)} classes."
            )
            names = [_name_of(value) for value in values]
        meaning = Meaning(f"the values {some([*map(show_value, values)], 12)}", names, listed(values))
        if {*values} == {0, 255} and _has_soft_edges(counts, solid):
            meaning.table = {value: meaning.table[255 if value >= 128 else 0] for value in range(256)}
    elif not counts:
        meaning = Meaning("class indices", declared.names, listed(range(len(declared.names))))
    elif has_colours and (min(counts) < 0 or IGNORE in declared.values or len(declared.names) > 2):
        table = listed(range(len(declared.names))) | {value: i for i, value in enumerate(declared.values)}
        meaning = Meaning(f"the colours or indices in {declared.origin}", declared.names, table)
    else:
        if min(counts) < 0:
            aliases = _colour_indices(
                _common_values(counts, solid), [] if by_colour else surveys, len(declared.names)
            )
        meaning = _from_counts(_translate(counts, aliases), _translate(solid, aliases), declared, problems)
    meaning.table |= {
        colour: meaning.table[index] for colour, index in aliases.items() if index in meaning.table
    }
    meaning.table |= dict.fromkeys(ignored, IGNORE)
    meaning.by_colour = by_colour
    return meaning
