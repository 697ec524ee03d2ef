"""The command line. Each command is imported only when it runs, so that `--help` is quick."""

import importlib
import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence

from semiseg.errors import UserError
from semiseg.runtime.process import tune_process

COMMANDS = {
    "fit": ("fit", "Train, then score the best checkpoint. The same command resumes."),
    "validate": ("evaluate", "Score a checkpoint on the validation set."),
    "test": ("evaluate", "Score a checkpoint on the test set."),
    "predict": ("predict", "Write a mask for each image."),
    "export": ("export", "Write a checkpoint as an ONNX model."),
    "check": ("check", "Say what was found in a dataset, and what is wrong with it."),
    "select": ("select", "Choose images to label, and pack them for a tool."),
    "import": ("import_labels", "Take finished labels back."),
    "rounds": ("rounds", "Train, select, label, repeat."),
    "report": ("report", "Write one HTML page about some runs."),
}
USAGE = "\n".join(
    [
        "usage: semiseg COMMAND [options]\n\nSemi-supervised segmentation with active learning.\n",
        *(f"  {name:10}{summary}" for name, (_, summary) in COMMANDS.items()),
        "\n`semiseg COMMAND --help` lists a command's options. To start: semiseg fit --config quickstart",
    ]
)


def main(args: Sequence[str] | None = None) -> None:
    command, *options = (sys.argv[1:] if args is None else args) or ["--help"]
    if command in ("-h", "--help"):
        print(USAGE)
        return
    _set_up_messages()
    tune_process()
    if os.getcwd() not in sys.path:  # a config may name a method from a file in the working folder
        sys.path.append(os.getcwd())
    try:
        if command not in COMMANDS:
            raise UserError(f"There is no command {command!r}. Choose from {', '.join(COMMANDS)}.")
        module = importlib.import_module(f"semiseg.workflows.{COMMANDS[command][0]}")
        if hasattr(module, "main"):
            module.main(command, options)
        else:
            from semiseg.workflows.arguments import call_with_options

            call_with_options(getattr(module, COMMANDS[command][0]), command, options)
    except Exception as error:
        if (message := _users_mistake(error)) is None:
            raise
        print(f"error: {message}", file=sys.stderr)
        sys.exit(1)


def _users_mistake(error: BaseException | None) -> str | None:
    """The message, if this error or one that it wraps is the user's to mend."""
    while error is not None:
        if isinstance(error, UserError):
            return str(error).rpartition("UserError: ")[2].strip()  # a loader worker prefixes its traceback
        if isinstance(error, OSError) and error.filename:
            return f"{error.filename}: {error.strerror}."
        error = error.__cause__
    return None


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        ranks = (os.environ.get(name) for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID"))
        is_warning = record.levelno >= logging.WARNING
        if is_warning or next(filter(None, ranks), "0") == "0":
            tqdm.write(("warning: " if is_warning else "") + record.getMessage(), file=sys.stderr)


def _set_up_messages() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logger = logging.getLogger("semiseg")
    logger.setLevel(logging.INFO)
    logger.handlers, logger.propagate = [_Console()], False
    # Lightning's advice on things that are done on purpose here.
    for advice in (
        ".*does not have many workers",
        ".*module.s. in eval mode",
        "You're resuming from a checkpoint that ended before the epoch",
        ".*LeafSpec",
        "The `srun` command is available",
        "The number of training batches",
        "Total length of `DataLoader` across ranks is zero",
        "Using `DistributedSampler` with the dataloaders",
        ".*sync_dist=True",
    ):
        warnings.filterwarnings("ignore", advice)
