"""Errors that the command line prints without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the file, the value and the remedy."""


def require_within(low: float, high: float | None, **settings: float | None) -> None:
    """Refuse settings outside a closed range. Those that are None pass."""
    for name, value in settings.items():
        if value is not None and not (low <= value and (high is None or value <= high)):
            allowed = f"of at least {low}" if high is None else f"from {low} to {high}"
            raise UserError(f"{name}={value} is out of range. Give a value {allowed}.")
