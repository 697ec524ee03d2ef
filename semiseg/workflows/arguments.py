"""Options from a function's signature."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from jsonargparse import ActionConfigFile, ArgumentParser

from semiseg.errors import UserError


def bare_flags(args: Sequence[str], flags: Sequence[str]) -> list[str]:
    """Let `--flag` stand for `--flag true`."""
    following = [*args[1:], ""]
    return [
        f"{arg}=true" if arg in flags and value.lower() not in ("true", "false") else arg
        for arg, value in zip(args, following, strict=False)
    ]


class Parser(ArgumentParser):
    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        shown = "\n".join(line[:300] for line in message.strip().splitlines()[:8])
        hint = f"\nSee `{self.prog} --help`." if self.prog.startswith("semiseg ") else ""
        raise UserError(shown + hint)


def call_with_options(function: Callable[..., None], command: str, args: Sequence[str]) -> None:
    """Parse `args` and call. A positional-only parameter is a positional argument."""
    parser = Parser(
        prog=f"semiseg {command}", description=(inspect.getdoc(function) or "").partition("\n")[0]
    )
    parser.add_argument("--config", action=ActionConfigFile, help="A YAML file of these options.")
    parameters = inspect.signature(function).parameters.values()
    positional = [each for each in parameters if each.kind is each.POSITIONAL_ONLY]
    for each in positional:
        parser.add_argument(each.name, nargs="+" if each.annotation == list[str] else None)
    parser.add_function_arguments(function, skip={each.name for each in positional}, sub_configs=False)
    flags = [f"--{each.name}" for each in parameters if each.annotation is bool]
    options: Any = parser.instantiate(parser.parse_args(bare_flags(args, [*flags, "--data.download"])))
    named = {each.name: options[each.name] for each in parameters if each not in positional}
    function(*(options[each.name] for each in positional), **named)
