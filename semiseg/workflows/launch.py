"""Starting the ranks, directly or under torchrun or SLURM."""

import atexit
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields
from typing import Annotated

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning_fabric.strategies import DDPStrategy
from lightning_fabric.utilities.distributed import _destroy_dist_connection
from lightning_fabric.utilities.exceptions import MisconfigurationException

from semiseg.errors import UserError
from semiseg.io.parsing import Group, Settings
from semiseg.runs.folder import RunFolder
from semiseg.runtime import distributed
from semiseg.workflows.training_settings import TRAINER

GRACE_SECONDS = 3
"""How long the other ranks keep an error to themselves, since the first may be about to report the same."""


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
    def of(cls, trainer: Settings) -> Hardware:
        """Take the hardware from a Trainer's settings."""
        return cls(**{field.name: trainer[field.name] for field in fields(cls) if field.name in trainer})

    def fabric(self, strategy: DDPStrategy | str = "auto") -> Fabric:
        """Find the devices, and start nothing yet."""
        try:
            return Fabric(**vars(self), strategy=strategy)
        except (ValueError, RuntimeError, MisconfigurationException) as error:
            raise UserError(f"Cannot run with {self}: {error}") from None

    def count_ranks(self) -> int:
        """Count the devices of all nodes."""
        fabric = self.fabric()
        return len(getattr(fabric.strategy, "parallel_devices", [fabric.device])) * self.num_nodes

    def __str__(self) -> str:
        return ", ".join(f"trainer.{name}={value}" for name, value in vars(self).items())


HardwareSettings = Annotated[Settings, Group("trainer", Hardware)]


def is_under_srun() -> bool:
    """Tell whether SLURM itself started the ranks, and not torchrun inside a SLURM job."""
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


@contextmanager
def launch(trainer: Settings, claim: RunFolder | None = None) -> Iterator[torch.device]:
    """Start or join the other ranks, with the first holding the folder `claim`. Yield this rank's device.

    This comes before any Trainer, so that work between fits is shared out too.
    """
    hardware = Hardware.of(trainer)
    fabric = hardware.fabric(_strategy(trainer))
    if is_under_srun():
        _check_slurm(hardware.count_ranks() // hardware.num_nodes, hardware.num_nodes)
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
        try:
            yield fabric.device
            distributed.barrier()
        except Exception as error:
            if distributed.world_size() > 1:
                _end_all_ranks(fabric, error)
            raise


def _strategy(trainer: Settings) -> DDPStrategy | str:
    """The process group is made here, so a timeout or a backend of the Trainer's strategy must apply here."""
    if not isinstance(trainer.get("strategy"), dict):
        return "auto"
    given = vars(TRAINER.arguments({"strategy": trainer["strategy"]})["strategy"])
    names = [name for name in ("timeout", "process_group_backend") if f"_{name}" in given]
    return DDPStrategy(**{name: given[f"_{name}"] for name in names})


def _end_all_ranks(fabric: Fabric, error: Exception) -> None:
    """Let the job end with one message. torchrun and srun stop their ranks as soon as one has exited."""
    atexit.unregister(_destroy_dist_connection)  # With NCCL, it would wait for ranks that wait for this one.
    if distributed.rank() > 0:
        time.sleep(GRACE_SECONDS)
        return
    watched = getattr(fabric.strategy.launcher, "procs", [])
    children = list(watched)
    watched.clear()  # Lightning would answer their end by killing this process before it has reported.
    if isinstance(error, RuntimeError):  # It may only be the lost connection to a rank that is exiting.
        time.sleep(GRACE_SECONDS)
    failed = [rank for rank, child in enumerate(children, start=1) if child.poll()]
    for child in children:
        child.kill()
    if failed:
        raise UserError(f"Rank {failed[0]} has failed, so all ranks have stopped.") from None


def _check_slurm(devices: int, nodes: int) -> None:
    """Refuse an allocation that Lightning would hang on, or run as several copies of one job."""
    slurm_tasks, slurm_nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    if slurm_tasks != devices * nodes or slurm_nodes != nodes:
        raise UserError(
            f"SLURM started {slurm_tasks} tasks on {slurm_nodes} nodes, but trainer.devices={devices} and "
            f"trainer.num_nodes={nodes}. Use --ntasks-per-node={devices} --nodes={nodes}, or change those."
        )
