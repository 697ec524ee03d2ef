"""Collects what is wrong with a dataset, so that it can all be reported at once."""

from collections.abc import Collection
from dataclasses import dataclass, field
from itertools import islice

from semiseg.errors import UserError

MOST_SHOWN = 20


@dataclass
class Problems:
    errors: list[str] = field(default_factory=list)
    """These stop a fit."""
    warnings: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        return self.errors + self.warnings

    def raise_errors(self) -> None:
        if len(self.errors) == 1:
            raise UserError(self.errors[0])
        if self.errors:
            lines = [f"The data has {len(self.errors)} problems:", *self.errors[:MOST_SHOWN]]
            if len(self.errors) > MOST_SHOWN:
                lines.append("`semiseg check` lists the rest.")
            raise UserError("\n- ".join(lines))


def some(items: Collection[object], shown: int = 3) -> str:
    """The first few of `items`, for a message."""
    more = f" and {len(items) - shown} more" if len(items) > shown else ""
    return ", ".join(map(str, islice(items, shown))) + more
