"""What is wrong with a dataset, collected so that it can all be reported at once."""

from dataclasses import dataclass, field

from semiseg.errors import UserError

MOST_SHOWN = 20


@dataclass
class Problems:
    """Messages about a dataset. Errors stop a fit, and warnings do not."""

    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """All messages, errors first."""
        return self.errors + self.warnings

    def add(self, message: str, *, is_error: bool) -> None:
        """Note an error or a warning."""
        (self.errors if is_error else self.warnings).append(message)

    def raise_errors(self, heading: str | None = None) -> None:
        """Raise one `UserError` that lists the errors under `heading`, if there are any."""
        if not self.errors:
            return
        if len(self.errors) == 1 and heading is None:
            raise UserError(self.errors[0])
        lines = [heading or f"The data has {len(self.errors)} problems:", *self.errors[:MOST_SHOWN]]
        if len(self.errors) > MOST_SHOWN:
            rest = "" if heading else " `semiseg check` lists them all."
            lines.append(f"There are {len(self.errors) - MOST_SHOWN} more.{rest}")
        raise UserError("\n- ".join(lines))
