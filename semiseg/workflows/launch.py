"""Starting the ranks, directly or under torchrun or SLURM."""

import logging
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning_fabric import Fabric
from lightning_fabric.plugins.environments import SLURMEnvironment, TorchElasticEnvironment
from lightning_fabric.utilities.exceptions import MisconfigurationException

from semiseg.errors import UserError
from semiseg.runs.folder import claimed
from semiseg.runtime import distributed

logging.getLogger("lightning_fabric").setLevel(logging.WARNING)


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


def under_srun() -> bool:
    return SLURMEnvironment.detect() and not TorchElasticEnvironment.detect()


def check_slurm(devices: int, nodes: int) -> None:
    """Refuse an allocation that Lightning would hang on, or run as several copies of one job."""
    tasks, given_nodes = int(os.environ["SLURM_NTASKS"]), int(os.environ.get("SLURM_NNODES", 1))
    if (tasks, given_nodes) != (devices * nodes, nodes):
        raise UserError(
            f"SLURM started {tasks} tasks on {given_nodes} nodes, but trainer.devices={devices} and "
            f"trainer.num_nodes={nodes}. Use --ntasks-per-node={devices} --nodes={nodes}, or change those."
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
