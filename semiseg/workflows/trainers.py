"""Making Trainers for the ranks that are running."""

import logging
import re
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric.plugins.environments import SLURMEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException
from pytorch_lightning.strategies import DDPStrategy

from semiseg.callbacks import ProgressBar
from semiseg.errors import UserError
from semiseg.runtime.hardware import fastest_dtype
from semiseg.workflows.launch import under_srun

PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", torch.float32: "32-true"}
logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)


def make_trainer(options: Mapping[str, Any], device: torch.device) -> pl.Trainer:
    """A Trainer with the precision that is fast on `device`, unless the user chose one."""
    callbacks, plugins = (as_list(options.get(name)) for name in ("callbacks", "plugins"))
    if options.get("enable_progress_bar") is not False and not any(
        isinstance(callback, pl.callbacks.ProgressBar) for callback in callbacks
    ):
        callbacks.append(ProgressBar())
    if under_srun():
        plugins.append(SLURMEnvironment(auto_requeue=False))
    precision = options.get("precision") or PRECISIONS[fastest_dtype(device.type)]
    if precision in ("16-true", "bf16-true"):
        raise UserError(
            f"trainer.precision={precision} would stop the teachers moving. Use {precision[:-4]}mixed."
        )
    strategy = options.get("strategy", "auto")
    if not isinstance(strategy, DDPStrategy) and not re.fullmatch(
        r"auto|ddp(_find_unused_parameters_\w+)?", str(strategy)
    ):
        raise UserError(f"trainer.strategy={strategy} is not supported. Leave it out, or use ddp.")
    ours = {
        "callbacks": callbacks,
        "plugins": plugins,
        "precision": precision,
        "use_distributed_sampler": False,
    }
    try:
        # The methods synchronise BatchNorm themselves.
        return pl.Trainer(**{**options, **ours, "sync_batchnorm": False})
    except (ValueError, MisconfigurationException) as error:
        raise UserError(f"The trainer settings do not work: {error}") from None


def as_list(value: Any) -> list[Any]:
    return (
        list(value)
        if isinstance(value, list)
        else []
        if value is None or isinstance(value, bool)
        else [value]
    )
