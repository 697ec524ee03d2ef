"""The one parser: typed signatures are the schema of flags, config files and keyword arguments."""

import dataclasses
import difflib
import inspect
import os
import pkgutil
import re
import types
import typing
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import yaml
from jsonargparse import ArgumentError, ArgumentParser, Namespace

from semiseg.errors import UserError
from semiseg.io.files import JsonObject

Settings = Mapping[str, Any]
"""Settings by name, as a config file would give them."""
_TYPE_NAMES = {"int": "a whole number", "float": "a number", "bool": "true or false", "str": "text"}


class Parser(ArgumentParser):
    """jsonargparse's parser, which here never exits because of a mistake."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs["exit_on_error"] = False
        super().__init__(*args, **kwargs)
        self.known_flags: list[str] = []
        """Flags to suggest for a typo, besides the parser's own."""

    def to_settings(self, parsed: Namespace) -> JsonObject:
        """Convert what was parsed to plain values."""
        return yaml.safe_load(self.dump(parsed, skip_unset=False, skip_validation=True))

    @contextmanager
    def explaining_errors(self) -> Iterator[None]:
        """Turn a failure to parse into a `UserError` of one sentence."""
        try:
            yield
        except ArgumentError as error:
            flags = [flag for action in self._actions for flag in action.option_strings]
            raise UserError(_explain(str(error), [*flags, *self.known_flags])) from None

    def switches(self) -> set[str]:
        """Return the flags that are true or false by default."""
        return {
            flag
            for action in self._actions
            if isinstance(action.default, bool)
            for flag in action.option_strings
        }


@dataclasses.dataclass(frozen=True, eq=False)
class Group[Instance]:
    """Settings under one name, such as `data`, which are a class's constructor arguments.

    Args:
        name: What the flags start with.
        kind: The class.
        any_subclass: Whether the settings name a subclass, by `class_path` and `init_args`.
        defaults: Replace the class's own.
    """

    name: str
    kind: type[Instance]
    any_subclass: bool = False
    defaults: Settings = dataclasses.field(default_factory=dict)

    def add_to(self, parser: Parser) -> None:
        """Give a parser this group's flags."""
        if self.any_subclass:
            parser.add_subclass_arguments(self.kind, self.name, fail_untyped=False)
            parser.known_flags += [f"--{self.name}.{name}" for name in _setting_names(self.kind)]
        else:
            parser.add_class_arguments(
                self.kind, self.name, instantiate=False, sub_configs=True, fail_untyped=False
            )
        parser.set_defaults({f"{self.name}.{name}": value for name, value in self.defaults.items()})

    def complete(self, given: Settings) -> JsonObject:
        """Check some settings, and fill in the defaults of the others."""
        with self._parsed(given) as (parser, parsed):
            return parser.to_settings(parsed)[self.name]

    def arguments(self, given: Settings) -> JsonObject:
        """Return the constructor's arguments, with an object in place of each `class_path`."""
        with self._parsed(given) as (parser, parsed):
            return dict(vars(parser.instantiate(parsed).get(self.name, Namespace())))

    def instantiate(self, given: Settings) -> Instance:
        """Check the settings, and make the object."""
        if not self.any_subclass:
            return self.kind(**self.arguments(given))
        with self._parsed(given) as (parser, parsed):
            return parser.instantiate(parsed)[self.name]

    @contextmanager
    def _parsed(self, given: Settings) -> Iterator[tuple[Parser, Namespace]]:
        parser = Parser()
        self.add_to(parser)
        with parser.explaining_errors():
            parsed = parser.parse_object({self.name: to_plain(given)} if given else {})
            try:
                yield parser, parsed
            except ValueError as error:  # jsonargparse wraps what a nested constructor raises.
                raise _innermost_user_error(error) from None


def _innermost_user_error(error: BaseException) -> BaseException:
    cause: BaseException | None = error
    while cause is not None and not isinstance(cause, UserError):
        cause = cause.__cause__
    return cause or error


def class_path(kind: type) -> str:
    """Return the name that configs know a class by: in its package, if that offers it, or in its module."""
    package = kind.__module__.rpartition(".")[0]
    if package.startswith("semiseg.") and getattr(pkgutil.resolve_name(package), kind.__name__, None) is kind:
        return f"{package}.{kind.__name__}"
    return f"{kind.__module__}.{kind.__name__}"


def constructor_parameters(kind: type) -> dict[str, inspect.Parameter]:
    """Return the named parameters of a class's constructor, and of those that it may pass them on to."""
    parameters: dict[str, inspect.Parameter] = {}
    for each in reversed(kind.__mro__):
        if "__init__" in vars(each):
            _, *named = inspect.signature(vars(each)["__init__"]).parameters.values()
            parameters |= {p.name: p for p in named if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    return parameters


def init_args(instance: object) -> JsonObject:
    """Return the constructor arguments of an object that keeps each in an attribute of its name."""
    names = constructor_parameters(type(instance))
    return {name: value for name, value in vars(instance).items() if name in names}


def to_plain(value: object) -> Any:
    """Convert paths, classes, tuples and dataclasses to what a config file can hold."""
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, type):
        return class_path(value)
    if isinstance(value, Mapping):
        return {name: to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if hasattr(value, "tolist"):  # A NumPy number or array.
        return value.tolist()
    if hasattr(value, "as_settings"):
        return to_plain(value.as_settings())
    if dataclasses.is_dataclass(value):
        return to_plain(init_args(value))
    raise UserError(
        f"A {type(value).__name__} object cannot be written to a config, so the run could not be repeated. "
        f"Give it as {{'class_path': '{class_path(type(value))}', 'init_args': {{...}}}}."
    )


def _explain(message: str, flags: Collection[str]) -> str:
    """Reduce jsonargparse's account of everything that it tried to the one thing that is wrong."""
    keys = re.findall(r'Parser key "([^"]+)"', message)
    classes = re.findall(r"Problem with given class_path '([^']+)'", message)
    unknown = re.search(
        r"Option '(?P<option>[^']+)' is not accepted"
        r"|Group '(?P<group>[^']+)' does not accept option '(?P<member>[^']+)'"
        r"|unrecognized arguments: --(?P<flag>[^\s=:]+)",
        message,
    )
    if unknown is None:
        return _explain_value(message, keys)
    name = unknown["option"] or unknown["flag"] or f"{unknown['group']}.{unknown['member']}"
    if not classes:
        flag = "--" + ".".join([*keys, name])
        return f"There is no setting {flag}.{_suggestion(flag, flags)}"
    # Keys after the last class lead into one of its dataclasses.
    name = ".".join([*re.findall(r'Parser key "([^"]+)"', message.rpartition(classes[-1])[2]), name])
    kind = pkgutil.resolve_name(classes[-1])
    return f"{kind.__name__} has no setting {name}.{_suggestion(name, _setting_names(kind))}"


def _explain_value(message: str, keys: list[str]) -> str:
    account, _, source = message.partition("Source: ")
    # The innermost reason comes last.
    reason = account.partition("Known subclasses:")[0].strip().splitlines()[-1]
    reason = re.sub(r"^\s*(- \w+: )?", "", reason)[:600].rstrip(".")
    reason = re.sub(r"Expected type: (.+?)(?=\. Got value|$)", _in_words, reason)
    sentence = f"--{'.'.join(keys)}: {reason}." if keys else f"{reason[:1].upper()}{reason[1:]}."
    if "Got value" in reason and (file := re.match(r"config file (.+):(\d+)", source)):
        sentence += f" It is set in {file[1]}, line {file[2]}."
    return sentence


def _in_words(expected: re.Match[str]) -> str:
    names = re.sub(r"Literal\[(.*?)\]", r"\1", expected[1]).split(" | ")
    return "Expected " + " or ".join(_TYPE_NAMES.get(name, name) for name in names)


def _setting_names(kind: type, prefix: str = "") -> Iterator[str]:
    for name, parameter in constructor_parameters(kind).items():
        yield prefix + name
        is_union = isinstance(parameter.annotation, types.UnionType)
        for member in typing.get_args(parameter.annotation) if is_union else [parameter.annotation]:
            if getattr(member, "__module__", "").startswith("semiseg."):
                yield from _setting_names(member, prefix=f"{prefix}{name}.")


def _suggestion(name: str, known: Iterable[str]) -> str:
    """Suggest the most similar name. Its last part counts most, so `--lr` leads to `--model.lr`."""

    def similarity(first: str, second: str) -> float:
        return difflib.SequenceMatcher(None, first.lstrip("-"), second.lstrip("-")).ratio()

    def score(other: str) -> tuple[float, float]:
        return similarity(name.rpartition(".")[2], other.rpartition(".")[2]), similarity(name, other)

    best = max(known, key=score, default=None)
    return f" Did you mean {best}?" if best and score(best)[0] >= 0.65 else ""
