"""The options of `fit` and `rounds`, on LightningCLI."""

import copy
from collections.abc import Callable, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import torch
import yaml
from pytorch_lightning import seed_everything
from pytorch_lightning.cli import LightningArgumentParser, LightningCLI

from semiseg.callbacks.wandb_run import Wandb
from semiseg.datamodules.module import SegmentationData
from semiseg.datasets.scenes import write_scenes
from semiseg.errors import UserError
from semiseg.lightning_modules import Method
from semiseg.runs.folder import read_settings
from semiseg.runtime import distributed
from semiseg.workflows.arguments import Parser, bare_flags

BUNDLED = Path(str(files("semiseg.configs")))
FLAGS = ("--control", "--simulate", "--warm_start", "--data.download")
TRAINER_DEFAULTS = {
    "log_every_n_steps": 10,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,
    "sync_batchnorm": True,
}


def find_config(name: str) -> Path:
    """A file, or the name of a bundled config."""
    for path in (Path(name), BUNDLED / f"{name.removeprefix('configs/').removesuffix('.yaml')}.yaml"):
        if path.is_file():
            return path
    names = sorted(path.relative_to(BUNDLED).with_suffix("").as_posix() for path in BUNDLED.rglob("*.yaml"))
    raise UserError(
        f"--config {name} is neither a file nor a bundled config. Bundled are: {', '.join(names)}."
    )


def with_configs(args: Sequence[str], as_value: Callable[[Path], str]) -> tuple[list[str], list[Path]]:
    """The arguments with `as_value` of each config's file in place of its name, and those files."""
    words = [part for arg in args for part in (arg.split("=", 1) if arg.startswith("--config=") else [arg])]
    configs = {
        at + 1: find_config(words[at + 1]) for at, word in enumerate(words[:-1]) if word in ("--config", "-c")
    }
    return [as_value(configs[at]) if at in configs else word for at, word in enumerate(words)], [
        *configs.values()
    ]


class LightningParser(Parser, LightningArgumentParser):
    """Lightning's parser, with errors as `UserError`."""


class Experiment(LightningCLI):
    """Parses the options once. `fresh_parts` then makes a new method and datamodule for each fit."""

    def __init__(self, command: str, args: Sequence[str]) -> None:
        super().__init__(
            Method,
            SegmentationData,
            args=list(args),
            run=False,
            subclass_mode_model=True,
            seed_everything_default=0,
            trainer_defaults=TRAINER_DEFAULTS,
            parser_class=LightningParser,
            parser_kwargs={"prog": f"semiseg {command}"},
            save_config_callback=None,
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
        )
        self.run_dir = Path(self.config.run_dir).expanduser()
        self.settings = self._as_settings(self.config)

    def _as_settings(self, config: Any) -> dict[str, Any]:
        return yaml.safe_load(self.parser.dump(config, skip_none=False))

    def stored_settings(self, path: Path) -> dict[str, Any]:
        """A run's settings, with the defaults of those that its method has gained since."""
        stored = read_settings(path)
        if stored["model"]["class_path"] != self.settings["model"]["class_path"]:
            return stored
        completed = self.parser.parse_object(copy.deepcopy(self.settings | {"model": stored["model"]}))
        return stored | {"model": self._as_settings(completed)["model"]}

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_argument(
            "--run_dir", type=str | None, help="The run's folder. By default runs/<config name>."
        )
        parser.add_argument(
            "--labels_from", type=str | None, help="Start with a copy of the labels imported into that run."
        )
        parser.add_argument(
            "--checkpoint_minutes", type=float, default=10.0, help="The longest time between saves."
        )
        parser.add_class_arguments(Wandb, "wandb")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        words, configs = with_configs(args, str)
        recipes = [config for config in configs if _names_a_method(config)]
        if not recipes and not any(
            word.partition("=")[0] in ("--model", "--model.class_path") for word in words
        ):
            recipes = [find_config("default" if torch.cuda.is_available() else "cpu/default")]
            words = ["--config", str(recipes[0]), *words]
        self.config = parser.parse_args(bare_flags(words, FLAGS))
        self.config.run_dir = self.config.run_dir or f"runs/{recipes[0].stem if recipes else 'run'}"
        if isinstance(self.config.seed_everything, bool):
            raise UserError("--seed_everything must be a number, so that a restart draws the same batches.")

    def _set_seed(self) -> None:
        """Each fit is seeded in `fresh_parts`."""

    def instantiate_classes(self) -> None:
        """Nothing is made until `fresh_parts`."""

    def fresh_parts(self) -> tuple[Method, SegmentationData, dict[str, Any], Wandb]:
        """A method, a datamodule, the Trainer's arguments and the W&B settings."""
        seed_everything(self.config.seed_everything, verbose=False)
        parts = self.parser.instantiate(self.config)
        if parts.data.root is None and parts.data.generate:
            parts.data.root = str(self.run_dir / "scenes")
        return parts.model, parts.data, dict(vars(parts.trainer)), parts.wandb

    def generate_data(self) -> None:
        scenes = self.run_dir / "scenes"
        if self.config.data.root is None and self.config.data.generate:
            if distributed.rank() == 0 and not (scenes / "classes.txt").exists():
                write_scenes(scenes)
            distributed.barrier()


def _names_a_method(config: Path) -> bool:
    try:
        model = yaml.safe_load(config.read_bytes())["model"]
    except (yaml.YAMLError, TypeError, KeyError):  # the parser reports what is wrong with the file
        return False
    return isinstance(model, str) or "class_path" in (model or {})
