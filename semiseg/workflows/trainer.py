"""Making Trainers for the ranks that are running."""

import re

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.strategies import DDPStrategy

from semiseg.callbacks import ProgressBar
from semiseg.errors import UserError
from semiseg.io.files import JsonObject
from semiseg.io.parsing import Settings
from semiseg.runtime.hardware import fastest_dtype
from semiseg.workflows.launch import is_under_srun
from semiseg.workflows.training_settings import TRAINER

PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", torch.float32: "32-true"}


def trainer_arguments(settings: Settings) -> JsonObject:
    """Return the Trainer's arguments, in which callbacks, loggers and plugins are always lists."""
    arguments = TRAINER.arguments(settings)
    for name in ("callbacks", "logger", "plugins"):
        value = arguments[name]
        if value is None or isinstance(value, bool):
            arguments[name] = []
        elif not isinstance(value, list):
            arguments[name] = [value]
    return arguments


def make_trainer(arguments: JsonObject, device: torch.device) -> pl.Trainer:
    """Make a Trainer with the precision that is fast on `device`, unless the user chose one."""
    callbacks, plugins = list(arguments["callbacks"]), list(arguments["plugins"])
    has_progress_bar = any(isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks)
    if arguments["enable_progress_bar"] is not False and not has_progress_bar:
        callbacks.append(ProgressBar())
    if is_under_srun():
        plugins.append(SLURMEnvironment(auto_requeue=False))
    precision = arguments["precision"] or PRECISIONS[fastest_dtype(device.type)]
    if precision in ("16-true", "bf16-true"):
        raise UserError(
            f"trainer.precision={precision} would stop the teachers moving. "
            f"Use {precision.replace('true', 'mixed')}."
        )
    strategy = arguments["strategy"]
    is_ddp_by_name = re.fullmatch(r"auto|ddp(_find_unused_parameters_\w+)?", str(strategy))
    if not is_ddp_by_name and not isinstance(strategy, DDPStrategy):
        raise UserError(f"trainer.strategy={strategy} is not supported. Leave it out, or use ddp.")
    ours: JsonObject = {
        "callbacks": callbacks,
        "plugins": plugins,
        "precision": precision,
        "use_distributed_sampler": False,
        "sync_batchnorm": False,  # The methods synchronise BatchNorm themselves.
    }
    try:
        return pl.Trainer(**arguments | ours)
    except (ValueError, MisconfigurationException) as error:
        raise UserError(f"The trainer settings do not work: {error}") from None
