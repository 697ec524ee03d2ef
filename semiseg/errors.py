"""Errors that the command line prints without a traceback."""


class UserError(Exception):
    """Something the user can mend. The message names the file, the value and the remedy."""
