"""The answers and classes of a run. Every change is on the disk before it returns."""

from collections.abc import Sequence

from semiseg import IGNORE
from semiseg.datasets.names import IGNORE_LABEL, class_key, find_class, is_ignore
from semiseg.datasets.points import Point, read_points, write_points
from semiseg.errors import UserError
from semiseg.runs.pool import Pool

LONGEST_NAME = 80


class Answers:
    """`points.csv`, and the classes in `pool.json`.

    Args:
        pool: The run's record.
        fixed_classes: Those of the dataset's own labels, which cannot be renamed here.
    """

    def __init__(self, pool: Pool, fixed_classes: Sequence[str]) -> None:
        self.pool = pool
        self.fixed_classes = [*fixed_classes, *(pool.classes if pool.imported_masks() else [])]
        self.points = read_points(pool.run.points) if pool.run.points.exists() else []
        self.version = 0
        """Rises with every change."""
        for name in (*fixed_classes, *(point.name for point in self.points)):
            if not is_ignore(name) and find_class(name, self.classes) is None:
                pool.classes.append(name)
        pool.save()

    @property
    def classes(self) -> list[str]:
        """The classes, in the order of their keys on the page."""
        return self.pool.classes

    def index_of(self, point: Point) -> int:
        """Return an answer's class, or 255 for "cannot tell"."""
        index = find_class(point.name, self.classes)
        return IGNORE if index is None else index

    def record(self, point: Point) -> None:
        """Keep an answer. It replaces an earlier one for the same pixel."""
        if point.name != IGNORE_LABEL and point.name not in self.classes:
            raise UserError(f"There is no class {point.name!r}. It may have been renamed in another tab.")
        self._save([*(each for each in self.points if each[:3] != point[:3]), point])

    def undo(self) -> Point | None:
        """Take back the latest answer, and return it."""
        if not self.points:
            return None
        *earlier, latest = self.points
        self._save(earlier)
        return latest

    def add_class(self, name: str) -> None:
        """Add a class, which has no answer yet."""
        name = _checked(name)
        if find_class(name, self.classes) is not None:
            raise UserError(f"There is a class {name!r} already.")
        if len(self.classes) >= IGNORE:
            raise UserError(f"There can be {IGNORE} classes. Merge some.")
        self.classes.append(name)
        self._save(self.points)

    def rename_class(self, old: str, new: str) -> None:
        """Rename a class. If another has the new name, the two are merged."""
        new = _checked(new)
        if old not in self.classes:
            raise UserError(f"There is no class {old!r}.")
        if find_class(old, self.fixed_classes) is not None:
            raise UserError(
                f"{old!r} is a class of your masks, so it must keep its name. See --data.class_map."
            )
        others = [name for name in self.classes if name != old]
        if (merged := find_class(new, others)) is not None:
            new, classes = others[merged], others
        else:
            classes = [new if name == old else name for name in self.classes]
        points = [
            each._replace(name=new) if class_key(each.name) == class_key(old) else each
            for each in self.points
        ]
        self.pool.classes = classes
        self._save(points)

    def _save(self, points: list[Point]) -> None:
        write_points(self.pool.run.points, points)
        self.points = points
        self.pool.save()
        self.version += 1


def _checked(name: str) -> str:
    name = " ".join(name.split())
    if not name or len(name) > LONGEST_NAME or is_ignore(name) or not name.isprintable():
        raise UserError(f"Give a name of 1 to {LONGEST_NAME} printable characters, other than 'ignore'.")
    return name
