"""Starting the ranks, and making Trainers for them."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException

from semiseg import distributed
from semiseg.callbacks import ProgressBar
from semiseg.errors import UserError
from semiseg.hardware import fastest_dtype
from semiseg.run_folder import claimed

PRECISIONS = {torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed", torch.float32: "32-true"}
for _name in ("pytorch_lightning", "lightning_fabric"):
    logging.getLogger(_name).setLevel(logging.WARNING)


def under_srun() -> bool:
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


def check_slurm(devices: int, nodes: int) -> None:
    """Refuse an allocation that Lightning would hang on, or run as several copies of one job."""
    tasks, given_nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    if (tasks, given_nodes) != (devices * nodes, nodes):
        raise UserError(
            f"SLURM started {tasks} tasks on {given_nodes} nodes, but trainer.devices={devices} and "
            f"trainer.num_nodes={nodes}. Use --ntasks-per-node={devices} --nodes={nodes}, or change the config."
        )


@contextmanager
def ranks(trainer: Mapping[str, Any], run_dir: Path | None = None) -> Iterator[torch.device]:
    """Start or join the other ranks, with the first holding `run_dir`. Yields this rank's device.

    This comes before any Trainer, so that work between fits is shared out too.
    """
    hardware = {name: trainer[name] for name in ("accelerator", "devices", "num_nodes") if name in trainer}
    with ExitStack() as stack:
        try:
            fabric = Fabric(**hardware)
        except (ValueError, RuntimeError, MisconfigurationException) as error:
            raise UserError(f"Cannot run on {hardware}: {error}") from None
        if under_srun():
            check_slurm(
                len(getattr(fabric.strategy, "parallel_devices", [None])), hardware.get("num_nodes", 1)
            )
        if run_dir is not None and fabric.global_rank == 0:
            stack.enter_context(claimed(run_dir))
        try:
            fabric.launch()
        except ValueError as error:
            raise UserError(f"The launcher disagrees with {hardware}: {error}") from None
        yield fabric.device
        distributed.barrier()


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
