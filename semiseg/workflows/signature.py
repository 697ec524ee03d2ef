"""A workflow's signature as its interface, which is the same for Python and for the shell.

Keyword arguments become the last config file of a command line, so both are merged and checked by one
parser. A workflow gets only the settings that were given, as plain values.
"""

import argparse
import functools
import inspect
import json
import os
import re
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

import yaml

from semiseg.errors import UserError, did_you_mean
from semiseg.io.files import JsonObject
from semiseg.io.parsing import Group, Parser, Settings, to_plain
from semiseg.runs.folder import RunFolder
from semiseg.runs.settings import read_settings
from semiseg.runtime.process import isolated
from semiseg.workflows.class_changes import keeping_settings

PathLike = str | Path
Configs = PathLike | Sequence[PathLike]
"""Config files, or the names of bundled ones. Later ones win, and the other arguments win over all."""
NO_SETTINGS: Settings = MappingProxyType({})
POSITIONAL = "positional"
"""In `Annotated`, marks the argument that a command line gives without a flag."""


@dataclass(frozen=True)
class TakeFromConfig:
    """In the `Annotated` of `config`, picks the settings that apply from another command's config."""

    pick: Callable[[JsonObject], JsonObject]


@dataclass(frozen=True)
class DefaultRecipe:
    """In the `Annotated` of `config`, names the bundled config that stands in for this machine's default."""

    name: str


def workflow[**Parameters, Result](function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Make a function read its `config`, check its arguments, and leave the process as it found it."""

    @functools.wraps(function)
    def checked(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        signature = inspect.signature(function)
        for name in kwargs.keys() - signature.parameters.keys():
            raise UserError(
                f"{function.__name__} has no argument {name}.{did_you_mean(name, signature.parameters)}"
            )
        given = {
            name: to_plain(value) for name, value in signature.bind_partial(*args, **kwargs).arguments.items()
        }
        configs = _as_list(given.pop("config", None))
        positional = _as_list(given.pop(_positional_name(function) or "", None))
        words = [word for config in configs for word in ("--config", config)]
        with isolated():
            settings = parse(function, [*words, "--", *positional] if positional else words, overrides=given)
            return typing.cast(Callable[..., Result], function)(**settings)

    return checked


def parse(
    function: Callable[..., object], words: Sequence[str], overrides: Settings = NO_SETTINGS, prog: str = ""
) -> JsonObject:
    """Return a workflow's arguments, from the words of a command line and then from `overrides`.

    `--help-all` and `--print_config` print and exit.
    """
    parser = _parser_for(function, prog)
    words = _with_bare_flags_true(words, parser)
    words, configs = _with_config_files(words, _marker(function, "config", TakeFromConfig))
    recipe, trains = None, _marker(function, "model", Group)
    own_configs = [read_settings(config) for config in configs if config not in bundled_configs().values()]
    users_words = str([words, overrides, own_configs])
    if trains:
        recipe = next((config for config in configs if _names_a_method(read_settings(config))), None)
        has_method = any(word.partition("=")[0] in ("--model", "--model.class_path") for word in words)
        if recipe is None and not has_method and not _names_a_method(overrides):
            own = _marker(function, "config", DefaultRecipe)
            recipe = bundled_configs()[own.name] if own else default_recipe()
            run = _run_folder(_given_run_dir(words, configs, overrides), recipe)
            words = ["--config", _recipe_begun_with(run, default=recipe), *words]
    if overrides:
        end = words.index("--") if "--" in words else len(words)
        words[end:end] = ["--config", _as_config(overrides)]
    if trains:
        words = keeping_settings(words)

    shows_defaults = any(word.startswith(("--print_config", "--help")) for word in words)
    with parser.explaining_errors():
        settings = parser.to_settings(parser.parse_args(words, defaults=shows_defaults))
    if trains:
        from semiseg.workflows.batch_sizes import NAMES, fit_batch_sizes  # It imports Lightning.

        run = _run_folder(settings.get("run_dir"), recipe)
        settings["run_dir"] = str(run)
        typed = [name for name in NAMES if re.search(rf"\b{name}\b", users_words)]
        fit_batch_sizes(settings, typed, begun=_first_begun(run))
    return settings


def bundled_configs() -> dict[str, Path]:
    """Return the configs that come with semiseg, by name."""
    from semiseg import configs

    folder = Path(configs.__file__).parent
    return {
        path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))
    }


def find_config(name: str) -> Path:
    """Return a config file, or the bundled config of this name."""
    if Path(name).expanduser().is_file():
        return Path(name).expanduser()
    bundled = bundled_configs()
    if path := bundled.get(name.removeprefix("configs/").removesuffix(".yaml")):
        return path
    raise UserError(
        f"--config {name} is neither a file nor a bundled config.{did_you_mean(name, bundled)} "
        f"Bundled are: {', '.join(bundled)}."
    )


def _parser_for(function: Callable[..., object], prog: str) -> Parser:
    summary = (inspect.getdoc(function) or "").partition("\n")[0]
    parser = Parser(prog=prog or function.__name__, description=summary, add_help=False)
    parser.add_argument("--help-all", action="help", help="Show this help.")
    parser.add_argument("-c", "--config", action="config", help="A YAML file of these settings.")
    parameters = inspect.signature(function).parameters
    groups = {name: group for name in parameters if (group := _marker(function, name, Group))}
    positional = _positional_name(function)
    if positional:
        takes_several = typing.get_args(parameters[positional].annotation)[0] != PathLike
        parser.add_argument(positional, nargs="+" if takes_several else None)
    skipped: set[str | int] = {"config", positional or "", *groups}
    parser.add_function_arguments(inspect.unwrap(function), skip=skipped, as_group=False, sub_configs=False)
    for group in groups.values():
        group.add_to(parser)
    return parser


def _marker[Marker](function: Callable[..., object], name: str, kind: type[Marker]) -> Marker | None:
    """Return what a parameter's `Annotated` holds of this kind."""
    parameter = inspect.signature(function).parameters.get(name)
    markers = getattr(parameter.annotation, "__metadata__", ()) if parameter else ()
    return next((marker for marker in markers if isinstance(marker, kind)), None)


def _positional_name(function: Callable[..., object]) -> str | None:
    names = inspect.signature(function).parameters
    return next((name for name in names if _marker(function, name, str) == POSITIONAL), None)


def _as_list(value: str | list[str] | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _with_bare_flags_true(words: Sequence[str], parser: Parser) -> list[str]:
    """Let `--flag` stand for `--flag true`."""
    switches = parser.switches()
    following = [*words[1:], ""]
    return [
        f"{word}=true" if word in switches and value.lower() not in ("true", "false") else word
        for word, value in zip(words, following, strict=False)
    ]


def _with_config_files(words: Sequence[str], take: TakeFromConfig | None) -> tuple[list[str], list[Path]]:
    """Replace each config's name by what the parser should read, and return the files too."""
    words = [
        part for word in words for part in (word.split("=", 1) if word.startswith("--config=") else [word])
    ]
    files = []
    for position in range(1, len(words)):
        if words[position - 1] in ("--config", "-c"):
            files.append(find_config(words[position]))
            words[position] = json.dumps(take.pick(read_settings(files[-1]))) if take else str(files[-1])
    return words, files


def _names_a_method(settings: Settings) -> bool:
    model = settings.get("model")
    return isinstance(model, str) or (isinstance(model, dict) and "class_path" in model)


def default_recipe() -> Path:
    """Return the config that this machine uses when none is given."""
    import torch

    return bundled_configs()["default" if torch.cuda.is_available() else "cpu/default"]


def _given_run_dir(words: Sequence[str], configs: Sequence[Path], overrides: Settings) -> str | None:
    flags = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    flags.add_argument("--run_dir", nargs="?")
    in_rising_priority = [
        *(read_settings(config).get("run_dir") for config in configs),
        flags.parse_known_args(words)[0].run_dir,
        overrides.get("run_dir"),
    ]
    return next(filter(None, reversed(in_rising_priority)), None)


def _run_folder(given: str | None, recipe: Path | None) -> RunFolder:
    """Return the folder that was given or is named after the recipe, or a sweep trial's own inside it."""
    folder = Path(given or f"runs/{recipe.stem if recipe else 'run'}")
    trial = os.environ.get("WANDB_RUN_ID") if os.environ.get("WANDB_SWEEP_ID") else None
    return RunFolder(folder / trial if trial and trial != folder.name else folder)


def _first_begun(run: RunFolder) -> RunFolder | None:
    return next((each for each in (run, *run.rounds().values()) if each.has_begun()), None)


def _recipe_begun_with(run: RunFolder, default: Path) -> str:
    """Return the default recipe, or a begun run's own, since the default depends on machine and release."""
    begun = _first_begun(run)
    if not begun:
        return str(default)
    stored, recipe = read_settings(begun.config), read_settings(default)
    for group in ("data", "trainer"):
        recipe[group] = {name: stored[group][name] for name in recipe[group] if name in stored[group]}
    return _as_config(recipe | {"model": stored["model"]})


def _as_config(settings: Settings) -> str:
    return yaml.safe_dump(dict(settings), sort_keys=False, default_flow_style=True)
