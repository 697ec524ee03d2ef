"""Starting the ranks, directly or under torchrun or SLURM."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Annotated

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException

from semiseg.errors import UserError
from semiseg.io.parsing import Group, Settings
from semiseg.runs.folder import RunFolder
from semiseg.runtime import distributed


@dataclass(frozen=True)
class Hardware:
    """Where to run.

    Args:
        accelerator: Such as cpu or cuda. By default a GPU, if there is one.
        devices: How many devices share the work on each node, or a list of them.
        num_nodes: How many nodes.
    """

    accelerator: str = "auto"
    devices: list[int] | int | str = 1
    num_nodes: int = 1

    @classmethod
    def of(cls, trainer: Settings) -> "Hardware":
        """Take the hardware from a Trainer's settings."""
        return cls(**{field.name: trainer[field.name] for field in fields(cls) if field.name in trainer})

    def __str__(self) -> str:
        return ", ".join(f"trainer.{name}={value}" for name, value in vars(self).items())


HardwareSettings = Annotated[Settings, Group("trainer", Hardware)]


def is_under_srun() -> bool:
    """Tell whether SLURM itself started the ranks, and not torchrun inside a SLURM job."""
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


@contextmanager
def launch(hardware: Hardware, claim: RunFolder | None = None) -> Iterator[torch.device]:
    """Start or join the other ranks, with the first holding the folder `claim`. Yield this rank's device.

    This comes before any Trainer, so that work between fits is shared out too.
    """
    try:
        fabric = Fabric(**vars(hardware))
    except (ValueError, RuntimeError, MisconfigurationException) as error:
        raise UserError(f"Cannot run with {hardware}: {error}") from None
    if is_under_srun():
        devices = len(getattr(fabric.strategy, "parallel_devices", [fabric.device]))
        _check_slurm(devices, hardware.num_nodes)
    launcher = fabric.strategy.launcher
    if launcher is not None and launcher.is_interactive_compatible:
        raise UserError(
            f"A notebook can use one device only, not {hardware}. Set trainer.devices=1, or run a script."
        )
    with ExitStack() as stack:
        if claim is not None and fabric.global_rank == 0:
            stack.enter_context(claim.claim())
        try:
            fabric.launch()
        except ValueError as error:
            raise UserError(f"The launcher disagrees with {hardware}: {error}") from None
        yield fabric.device
        distributed.barrier()


def _check_slurm(devices: int, nodes: int) -> None:
    """Refuse an allocation that Lightning would hang on, or run as several copies of one job."""
    slurm_tasks, slurm_nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    if slurm_tasks != devices * nodes or slurm_nodes != nodes:
        raise UserError(
            f"SLURM started {slurm_tasks} tasks on {slurm_nodes} nodes, but trainer.devices={devices} and "
            f"trainer.num_nodes={nodes}. Use --ntasks-per-node={devices} --nodes={nodes}, or change those."
        )
