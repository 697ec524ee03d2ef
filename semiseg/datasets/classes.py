"""Class files, and the matching of classes by name."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from semiseg import IGNORE
from semiseg.datasets.lists import read_lines
from semiseg.datasets.masks import colour_values
from semiseg.datasets.names import class_key, is_background
from semiseg.datasets.problems import some
from semiseg.errors import UserError

CLASS_FILES = (
    "classes.txt",
    "class_names.txt",
    "labelmap.txt",
    "class_dict.csv",
    "_classes.csv",
    "labels.txt",
)
_GAP = r"[\s,;:=]+"
_NAME = r"(?P<name>.*?[^\d\s,;:=].*?)"
_RGB = rf"(?P<r>\d{{1,3}}){_GAP}(?P<g>\d{{1,3}}){_GAP}(?P<b>\d{{1,3}})"
_ROWS = (
    rf"(?P<name>[^:]+):{_RGB}:.*",  # CVAT
    rf"(?:\d+[\t;]\s*)?{_NAME}{_GAP}{_RGB}",
    rf"{_RGB}{_GAP}{_NAME}",
    rf"(?P<value>\d+){_GAP}(?P<name>[^\t;]+).*",
    r"(?P<name>.+?)\s*[\t,;:=]\s*(?P<value>\d+)",
)


@dataclass
class Declared:
    """Classes as a file or setting names them."""

    names: list[str] = field(default_factory=list)
    values: list[int] = field(default_factory=list)
    """The grey level or colour of each, where the file gives it."""
    origin: str = "--data.classes"


def name_key(name: str) -> str:
    """Equal for the spellings of one class, such as `Background` and Labelme's `_background_`."""
    return "background" if is_background(name) else class_key(name)


def read_classes(path: Path) -> Declared:
    """Read names, one a line, alone or beside a value or a colour."""
    cells = {
        number: [cell for cell in next(csv.reader([line], skipinitialspace=True)) if cell]
        for number, line in read_lines(path)
        if line != "__ignore__"
    }
    lines = {number: "\t".join(row).strip(' "') for number, row in cells.items()}
    first = next(iter(lines.values()), "")
    if re.search(r"[\t;]", first) and not re.search(r"\d", first):  # A table's header, if a table follows.
        del lines[min(lines)]
    if not lines:
        raise UserError(f"{path} names no class. Write one name a line.")
    attempts = [{number: re.fullmatch(row, line) for number, line in lines.items()} for row in _ROWS]
    best = max(attempts, key=lambda matches: sum(map(bool, matches.values())))
    if odd := [number for number, match in best.items() if not match]:
        tabular = sum(bool(re.search(r"[\t;]", line) and re.search(r"\d", line)) for line in lines.values())
        if tabular > 1 and 2 * tabular >= len(lines):
            raise UserError(
                f"{path}, line {odd[0]}: {','.join(cells[odd[0]])!r} is not a class with a value or colour. "
                "Mend or remove the line."
            )
        return Declared([", ".join(row).strip(' "') for row in cells.values()], origin=str(path))
    rows = [match.groupdict() for match in best.values() if match]
    if "value" in rows[0]:
        rows.sort(key=lambda row: int(row["value"]))
        values = [int(row["value"]) for row in rows]
    else:
        values = colour_values([[int(row[band]) for band in "rgb"] for row in rows]).tolist()
    return Declared([row["name"].strip(' "') for row in rows], values, str(path))


def declared_classes(setting: Sequence[str] | str | None, root: Path, found: Sequence[str]) -> Declared:
    """The classes of `--data.classes`, or else of the likeliest of the class files `found`."""
    if isinstance(setting, str):
        path = root / setting.replace("\\", "/")
        if not path.is_file() and not (path := Path(setting)).is_file():
            raise UserError(
                f"--data.classes: there is no file {root / setting}. Give a file, or a list: '[a, b]'."
            )
        declared = read_classes(path)
    elif setting:
        declared = Declared([str(name) for name in setting])
    elif found:
        best = min(
            found, key=lambda path: (path.count("/"), CLASS_FILES.index(Path(path).name.lower()), path)
        )
        declared = read_classes(root / best)
    else:
        return Declared()
    counts = Counter(map(name_key, declared.names))
    if twice := [name for name in declared.names if counts[name_key(name)] > 1]:
        raise UserError(f"{declared.origin} repeats a class: {some(twice)}. Give each class its own name.")
    return declared


class ClassOrder:
    """The final classes, after renaming, merging and ignoring."""

    def __init__(
        self, names: Iterable[str], class_map: Mapping[str, str | None], known: Sequence[str] | None
    ) -> None:
        names = list(names)
        self.renamed = {
            name_key(str(old)): None if new == "ignore" else new for old, new in class_map.items()
        }
        present = {name_key(name) for name in names}
        strangers = [old for old in class_map if name_key(str(old)) not in present]
        if strangers and names and known is None:
            raise UserError(
                f"--data.class_map names {some(strangers)}, but the classes are {some(names, 30)}."
            )
        wanted = [new for name in names if (new := self.renamed.get(name_key(name), name)) is not None]
        by_key: dict[str, str] = {}
        for name in known or wanted:
            by_key.setdefault(name_key(name), name)
        self.classes = list(known or by_key.values())
        self.indices = {name_key(name): index for index, name in enumerate(self.classes)}
        if unknown := [name for name in wanted if name_key(name) not in by_key]:
            raise UserError(
                f"The data has the classes {some(unknown, 10)}, "
                f"but the model knows {some(self.classes, 30)}. "
                f"Rename or ignore them: --data.class_map='{{{unknown[0]}: ignore}}'."
            )
        if len(self.classes) > IGNORE:
            raise UserError(
                f"There are {len(self.classes)} classes. Merge them to {IGNORE} with --data.class_map."
            )

    def index(self, name: str | None) -> int:
        name = None if name is None else self.renamed.get(name_key(name), name)
        return IGNORE if name is None else self.indices[name_key(name)]
