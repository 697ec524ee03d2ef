"""Class tables, and the order of the classes once they have been renamed and merged."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from semiseg import IGNORE
from semiseg.datasets.class_columns import ClassRow, read_json_classes, read_under_header
from semiseg.datasets.lists import read_rows
from semiseg.datasets.masks import colour_values, parse_value
from semiseg.datasets.names import IGNORE_LABEL, class_key, is_ignore
from semiseg.errors import UserError, first_few
from semiseg.io.files import read_lines

CLASS_FILES = (
    "classes.txt",
    "class_names.txt",
    "labelmap.txt",
    "class_dict.csv",
    "_classes.csv",
    "labels.txt",
)
NNUNET_SETTINGS = "dataset.json"
_GAP = r"[\s,;:=]+"
_NAME = r"(?P<name>.*?[^\d\s,;:=].*?)"
_RGB = rf"(?P<r>\d{{1,3}}){_GAP}(?P<g>\d{{1,3}}){_GAP}(?P<b>\d{{1,3}})"
_HEX = r"(?P<hex>#[0-9a-fA-F]{6})"
_ROW_PATTERNS = (
    rf"(?P<name>.+?):\s*{_RGB}:.*",  # sky:0,0,255::
    rf"(?:\d+[\t;]\s*)?{_NAME}{_GAP}{_RGB}",  # sky,0,0,255
    rf"(?:\d+[\t;]\s*)?{_NAME}{_GAP}{_HEX}",  # sky,#0000ff
    rf"{_HEX}{_GAP}{_NAME}",  # #0000ff,sky
    rf"{_NAME}[\t;]{_RGB}[\t;]\D.*",  # sky,0,0,255,a remark
    rf"{_RGB}{_GAP}{_NAME}",  # 0 0 255 sky
    rf"(?P<value>\d+){_GAP}(?P<name>[^\t;]+).*",  # 1, sky
    r"(?P<name>.+?)\s*[\t,;:=]\s*(?P<value>\d+)",  # sky: 1
)


@dataclass
class ClassTable:
    """Classes as a file or a setting names them."""

    names: list[str] = field(default_factory=list)
    values: list[int] = field(default_factory=list)
    """The mask value of each class, if the table gives it."""
    has_colours: bool = False
    """Whether those values were given as colours."""
    origin: str = "--data.classes"
    numbers: list[int] = field(default_factory=list)
    """Each class's index in masks that are not coloured, if a table of colours gives that too."""
    ignored_values: list[int] = field(default_factory=list)
    """The values that the table calls `ignore`."""


def read_class_table(path: Path, *, known: Collection[str] = (), keep_ignore: bool = False) -> ClassTable:
    """Read names, one a line, alone or beside a value or a colour.

    Args:
        path: The file.
        known: Classes that the file may list. A list of those is no table, however odd the names are.
        keep_ignore: Keep Labelme's line `__ignore__` among the names.
    """
    if path.suffix.lower() == ".json":
        return _table_of(read_json_classes(path), path, ignores=True)
    lines = [line for line in read_lines(path).values() if keep_ignore or line != IGNORE_LABEL]
    if known and (set(lines) <= set(known) or set(known) <= set(lines)):
        return ClassTable(lines, origin=str(path))

    texts = {number: row for number, row in read_rows(path).items() if keep_ignore or row != IGNORE_LABEL}
    if texts and (under_header := read_under_header(path, _uncut(path, texts))) is not None:
        return _table_of(under_header, path)
    cells = {number: _cells_of(text) for number, text in texts.items()}
    is_labelmap = all(re.fullmatch(_ROW_PATTERNS[0], text) for text in texts.values())
    rows = texts if is_labelmap else {number: "\t".join(row) for number, row in cells.items()}
    rows = {number: row.strip(' "') for number, row in rows.items()}
    if rows and _is_header(rows[min(rows)]):
        del rows[min(rows)]
    if not rows:
        return ClassTable(origin=str(path))

    attempts = [{n: re.fullmatch(pattern, row) for n, row in rows.items()} for pattern in _ROW_PATTERNS]
    matches = max(attempts, key=lambda attempt: sum(match is not None for match in attempt.values()))
    unmatched = [number for number, match in matches.items() if match is None]
    if not unmatched:
        return _table_of([_row_of(match) for match in matches.values() if match], path)
    if _is_mostly_table(rows.values()):
        raise UserError(
            f"{path}, line {unmatched[0]}: {texts[unmatched[0]]!r} is not a class with a value or colour. "
            "Correct or remove the line."
        )
    return ClassTable([", ".join(row).strip(' "') for row in cells.values()], origin=str(path))


def _cells_of(row: str) -> list[str]:
    return [cell for cell in next(csv.reader([row], skipinitialspace=True)) if cell]


def _has_columns(row: str) -> bool:
    return re.search(r"[\t;]", row) is not None


def _is_header(row: str) -> bool:
    return _has_columns(row) and not re.search(r"\d", row)


def _is_mostly_table(rows: Collection[str]) -> bool:
    table_rows = [row for row in rows if _has_columns(row) and re.search(r"\d", row)]
    return len(table_rows) > 1 and 2 * len(table_rows) >= len(rows)


def _uncut(path: Path, rows: dict[int, str]) -> dict[int, str]:
    """Return the rows with their empty first cells, which keep the columns in place."""
    lines = read_lines(path)
    return {number: lines[number] for number in rows}


def _row_of(match: re.Match[str]) -> ClassRow:
    name, parts = match["name"].strip(' "'), match.groupdict()
    if "value" in parts:
        return ClassRow(name, number=int(parts["value"]))
    if "hex" in parts:
        return ClassRow(name, colour=parse_value(parts["hex"]))
    return ClassRow(name, colour=int(colour_values([[int(parts[band]) for band in "rgb"]])[0]))


def _table_of(rows: list[ClassRow], path: Path, ignores: bool = False) -> ClassTable:
    ignored = [row for row in rows if ignores and is_ignore(row.name) and row.number is not None]
    rows = sorted((row for row in rows if row not in ignored), key=lambda row: row.number or 0)
    numbers = [row.number for row in rows if row.number is not None]
    colours = [row.colour for row in rows if row.colour is not None]
    has_colours = 0 < len(colours) == len(rows)
    return ClassTable(
        names=[row.name for row in rows],
        values=colours if has_colours else numbers,
        has_colours=has_colours,
        origin=str(path),
        numbers=numbers,
        ignored_values=[row.number or 0 for row in ignored],
    )


def find_class_table(
    setting: Sequence[str] | str | None, root: Path, class_files: Sequence[str], known: Collection[str] = ()
) -> ClassTable:
    """Return the classes of `--data.classes`, or else of the likeliest of the `class_files` in `root`."""
    if isinstance(setting, str):
        places = [root / setting.replace("\\", "/"), Path(setting)]
        path = next((place for place in places if place.is_file()), None)
        if path is None:
            raise UserError(
                f"--data.classes: there is no file {root / setting}. Give a file, or a list: '[a, b]'."
            )
        table = read_class_table(path, known=known)
    elif setting:
        table = ClassTable([str(name) for name in setting])
    elif class_files:
        table = read_class_table(root / likeliest_class_file(class_files), known=known)
    else:
        return ClassTable()
    if not table.names:
        raise UserError(f"{table.origin} names no class. Write one name a line.")
    counts = Counter(class_key(name) for name in table.names)
    if repeated := [name for name in table.names if counts[class_key(name)] > 1]:
        raise UserError(
            f"{table.origin} repeats a class: {first_few(repeated)}. Give each class its own name."
        )
    return table


def likeliest_class_file(paths: Sequence[str]) -> str:
    """Return the uppermost file, and among those the one with the most usual name."""
    names = (*CLASS_FILES, NNUNET_SETTINGS)
    return min(paths, key=lambda path: (path.count("/"), names.index(Path(path).name.lower()), path))


class ClassOrder:
    """The final classes, after renaming, merging and ignoring.

    Args:
        names: The classes of all labels, in order. Other spellings of an earlier name are merged with it.
        class_map: `--data.class_map`.
        model_classes: A trained model's classes, which then set the order.
    """

    def __init__(
        self, names: Iterable[str], class_map: Mapping[str, str | None], model_classes: Sequence[str] | None
    ) -> None:
        names = list(names)
        self._new_names = {
            class_key(str(old)): None if new == "ignore" else new for old, new in class_map.items()
        }
        present = {class_key(name) for name in names}
        absent = [old for old in class_map if class_key(str(old)) not in present]
        if absent and names and model_classes is None:
            raise UserError(
                f"--data.class_map names {first_few(absent)}, but the classes are {first_few(names, 30)}."
            )

        renamed = [new for name in names if (new := self._renamed(name)) is not None]
        first_spellings: dict[str, str] = {}
        for name in renamed:
            first_spellings.setdefault(class_key(name), name)
        self.classes = list(model_classes or first_spellings.values())
        self._indices = {class_key(name): index for index, name in enumerate(self.classes)}
        if unknown := [name for name in renamed if class_key(name) not in self._indices]:
            raise UserError(
                f"The data has the classes {first_few(unknown, 10)}, "
                f"but the model knows {first_few(self.classes, 30)}. "
                f"Rename or ignore them: --data.class_map='{{{unknown[0]}: ignore}}'."
            )
        if len(self.classes) > IGNORE:
            raise UserError(
                f"There are {len(self.classes)} classes. Merge them to {IGNORE} with --data.class_map."
            )

    def index(self, name: str) -> int:
        """Return the final index of one of the labels' classes, or 255 if it is ignored."""
        new_name = self._renamed(name)
        return IGNORE if new_name is None else self._indices[class_key(new_name)]

    def _renamed(self, name: str) -> str | None:
        return self._new_names.get(class_key(name), name)
