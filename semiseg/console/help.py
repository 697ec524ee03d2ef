"""Short help, read from the workflows' source so that it needs no import of torch."""

import ast
import textwrap
from importlib.util import find_spec
from pathlib import Path

import docstring_parser

from semiseg import MODULES

WIDTH = 100
USAGES = {
    "check": "--data.root DIR [--json] [--pictures DIR]",
    "label": "--data.root DIR --run_dir RUN",
    "fit": "--data.root DIR [--config NAME] [--run_dir RUN]",
    "select": "--data.root DIR --run_dir RUN --budget N",
    "import": "EXPORT --run_dir RUN",
    "rounds": "--data.root DIR --run_dir RUN --budget N --rounds N",
    "report": "RUN [RUN ...]",
    "validate": "--ckpt_path FILE",
    "test": "--ckpt_path FILE",
    "predict": "--ckpt_path FILE --input DIR --output DIR",
    "distill": "--ckpt_path FILE --run_dir RUN",
    "export": "--ckpt_path FILE --output model.onnx",
}
"""The commands, with the least that each needs."""
_GROUPS = ("data", "model", "trainer", "wandb")
_POSITIONAL = {"export": "EXPORT", "runs": "RUN"}


def function_name(command: str) -> str:
    """Return the name of a command in the Python API."""
    return "import_labels" if command == "import" else command


def overview(program: str) -> str:
    """List the commands."""
    commands = {command: _summary(_docstring(command)).partition(". ")[0].rstrip(".") for command in USAGES}
    return "\n".join(
        [
            f"usage: {program} COMMAND [options]\n",
            "Semi-supervised segmentation with active learning.\n",
            *_two_columns(commands),
            f"\nCOMMAND --help lists a command's options. To start: {program} fit --config quickstart",
        ]
    )


def command_help(program: str, command: str) -> str:
    """Describe a command and its main options on one screen."""
    docstring = _docstring(command)
    options = {_flag(each.arg_name): " ".join((each.description or "").split()) for each in docstring.params}
    return "\n".join(
        [
            f"usage: {program} {command} {USAGES[command]} [options]\n",
            f"{textwrap.fill(_summary(docstring), WIDTH)}\n",
            *_two_columns(options),
            "\n--help-all lists every option, and --print_config shows every value.",
        ]
    )


def _docstring(command: str) -> docstring_parser.Docstring:
    name = function_name(command)
    module = find_spec(f"semiseg.{MODULES[name]}")
    assert module and module.origin
    definitions = ast.parse(Path(module.origin).read_bytes()).body
    function = next(each for each in definitions if isinstance(each, ast.FunctionDef) and each.name == name)
    return docstring_parser.parse(ast.get_docstring(function) or "", docstring_parser.DocstringStyle.GOOGLE)


def _summary(docstring: docstring_parser.Docstring) -> str:
    return docstring.short_description or ""


def _flag(name: str) -> str:
    return _POSITIONAL.get(name) or (f"--{name}.NAME" if name in _GROUPS else f"--{name}")


def _two_columns(rows: dict[str, str]) -> list[str]:
    indent = max(len(name) for name in rows) + 4
    return [
        textwrap.fill(text, WIDTH, initial_indent=f"  {name}".ljust(indent), subsequent_indent=" " * indent)
        for name, text in rows.items()
    ]
