"""Class tables that name their columns: spreadsheets with a header, and JSON."""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from semiseg.datasets.masks import colour_values, parse_value
from semiseg.errors import UserError
from semiseg.io.files import read_json

MOST_TITLE_LINES = 5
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
    """Read the rows by their header, which a title may precede. Return None if there is no header."""
    numbers, texts = list(lines), list(lines.values())
    for start, header in enumerate(texts[:MOST_TITLE_LINES]):
        reader = csv.reader(texts[start:], delimiter=max(",;\t", key=header.count), skipinitialspace=True)
        titles = [re.sub(r"[\s_-]+", " ", cell.strip().lower()) for cell in next(reader)]
        if _is_header(titles, is_first=start == 0, is_csv=path.suffix.lower() == ".csv"):
            rows = {}
            for cells in reader:
                rows[numbers[start + reader.line_num - 1]] = dict(
                    zip(titles, map(str.strip, cells), strict=True)
                )
            return _read_rows(path, titles, rows)
    return None


def _is_header(titles: list[str], is_first: bool, is_csv: bool) -> bool:
    if len(titles) == 1:  # In a plain list, `label` may well be a class.
        return (
            is_first
            and bool(_NAME_HEADER.fullmatch(titles[0]))
            and (is_csv or titles[0] not in ("label", "title"))
        )
    names_a_column = any(map(_NAME_HEADER.fullmatch, titles)) or len(_band_titles(titles)) == len(_BANDS)
    return names_a_column and not any(map(_is_number, titles))


def _band_titles(titles: list[str]) -> list[str]:
    return [title for band in _BANDS for title in titles if title in band]


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"\d+([.,]\d*)?([eE][-+]?\d+)?", cell) is not None


def _whole_number(cell: str) -> int:
    """Spreadsheets may write 255 as 255.0 or 2.55E+02."""
    if not (number := float(cell.replace(",", "."))).is_integer():
        raise ValueError(f"{cell} is no whole number")
    return int(number)


def _read_rows(path: Path, titles: list[str], rows: dict[int, dict[str, str]]) -> list[ClassRow]:
    def is_numeric(title: str) -> bool:
        return 2 * sum(_is_number(row.get(title, "")) for row in rows.values()) > len(rows)

    name_titles = [title for title in titles if _NAME_HEADER.fullmatch(title) and not is_numeric(title)]
    if not name_titles:
        raise UserError(f"{path} has no column of class names. Add one, with the header `name`.")
    name_title = max(name_titles, key=lambda title: "name" in title)
    number_title = next(
        (each for each in titles if _NUMBER_HEADER.fullmatch(each) and is_numeric(each)), None
    )
    colour_title = next((title for title in titles if _COLOUR_HEADER.fullmatch(title)), None)

    def read_row(row: dict[str, str]) -> ClassRow:
        if not row[name_title]:
            raise ValueError("it has no name")
        colour = None
        if len(bands := _band_titles(titles)) == len(_BANDS):
            colour = _colour([_whole_number(row[title]) for title in bands])
        elif colour_title is not None:
            colour = _colour(row[colour_title])
        return ClassRow(
            row[name_title], None if number_title is None else _whole_number(row[number_title]), colour
        )

    classes = []
    for number, row in rows.items():
        try:
            classes.append(read_row(row))
        except KeyError, ValueError, UserError:
            raise UserError(
                f"{path}, line {number}: {', '.join(row.values())!r} does not fit the header "
                f"{', '.join(titles)!r}. Correct or remove the line."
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
