"""Class tables that name their columns: spreadsheets with a header, and JSON."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from semiseg.datasets.masks import colour_values, parse_value
from semiseg.errors import UserError
from semiseg.io.files import read_json

_NAME_HEADER = re.compile(r"(class|label|category)? ?(name|title)s?|class(es)?|labels?|categor(y|ies)")
_NUMBER_HEADER = re.compile(
    r"((class|label|category|pixel|mask|gr[ae]y) ?)?(id|idx|index|value|number|no|code)?"
)
_COLOUR_HEADER = re.compile(r"(hex|colou?r|rgb) ?(hex|colou?r|code|value|rgb)?")
_BANDS = (("r", "red"), ("g", "green"), ("b", "blue"))


class ClassRow(NamedTuple):
    """One class, with what the table gives of its number and its colour's value."""

    name: str
    number: int | None = None
    colour: int | None = None


def read_under_header(path: Path, lines: dict[int, str]) -> list[ClassRow] | None:
    """Read the rows by their header's columns, or return None if the first line is no header."""
    (_, header), *body = lines.items()
    separator = max(",;\t", key=header.count)

    def cells_of(line: str) -> list[str]:
        return [cell.strip() for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]

    titles = [re.sub(r"[\s_-]+", " ", cell.lower()) for cell in cells_of(header)]
    rows = {number: dict(zip(titles, cells_of(line), strict=False)) for number, line in body}
    numeric = [
        title
        for title in titles
        if rows and 2 * sum(row.get(title, "").isdecimal() for row in rows.values()) > len(rows)
    ]
    name_titles = [title for title in titles if _NAME_HEADER.fullmatch(title) and title not in numeric]
    # In a plain list, `label` may well be the first class.
    is_doubtful = titles in (["label"], ["title"]) and path.suffix.lower() != ".csv"
    if not name_titles or is_doubtful or any(title.isdecimal() for title in titles):
        return None
    name_title = max(name_titles, key=lambda title: "name" in title)
    number_title = next((title for title in numeric if _NUMBER_HEADER.fullmatch(title)), None)
    colour_title = next((title for title in titles if _COLOUR_HEADER.fullmatch(title)), None)
    band_titles = [title for band in _BANDS for title in titles if title in band]

    def read_row(row: dict[str, str]) -> ClassRow:
        colour = None
        if len(band_titles) == len(_BANDS):
            colour = _colour([row[title] for title in band_titles])
        elif colour_title is not None:
            colour = _colour(row[colour_title])
        return ClassRow(row[name_title], None if number_title is None else int(row[number_title]), colour)

    classes = []
    for number, row in rows.items():
        try:
            classes.append(read_row(row))
        except (KeyError, ValueError, UserError):
            raise UserError(
                f"{path}, line {number}: {lines[number]!r} does not fit the header {header!r}. "
                "Correct or remove the line."
            ) from None
    return classes


def read_json_classes(path: Path) -> list[ClassRow]:
    """Read a list of names or of objects, or names with their numbers, as in nnU-Net's `dataset.json`."""
    try:
        content = read_json(path)
        if isinstance(content, dict):
            content = next(
                (content[key] for key in ("labels", "classes", "names") if key in content), content
            )
        if isinstance(content, dict):
            return [_json_pair(key, value) for key, value in content.items()]
        return [ClassRow(each) if isinstance(each, str) else _json_object(each) for each in content]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        raise UserError(
            f"{path} does not give one number or colour to each class ({error}). "
            "List the classes with --data.classes '[a, b]'."
        ) from error


def _json_pair(key: str, value: int | str) -> ClassRow:
    if key.isdecimal():
        return ClassRow(str(value), int(key))
    return ClassRow(key, colour=_colour(value)) if str(value).startswith("#") else ClassRow(key, int(value))


def _json_object(entry: dict[str, str]) -> ClassRow:
    colour = entry.get("color")
    number = int(entry["id"]) if "id" in entry else None
    return ClassRow(str(entry["name"]), number, None if colour is None else _colour(colour))


def _colour(written: object) -> int:
    if isinstance(written, str) and re.fullmatch(r"#?[0-9a-fA-F]{6}", written):
        return parse_value(f"#{written.removeprefix('#')}")
    bands: Sequence[str] = re.findall(r"\d+", str(written))
    if len(bands) != len(_BANDS):
        return parse_value(str(written))
    if max(map(int, bands)) > 255:
        raise ValueError(f"{written} is no colour")
    return int(colour_values([[int(band) for band in bands]])[0])
