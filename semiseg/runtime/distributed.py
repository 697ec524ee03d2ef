"""Collectives that also work in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def summed(values: Tensor) -> Tensor:
    """The sum over ranks, without gradient."""
    total = values.detach().clone()
    if world_size() > 1:
        dist.all_reduce(total)
    return total


def averaged(values: Tensor) -> Tensor:
    return summed(values) / world_size()


def gathered(item: T) -> list[T]:
    """Every rank's item, in rank order."""
    items = [item] * world_size()
    if len(items) > 1:
        dist.all_gather_object(items, item)
    return items


def barrier() -> None:
    if world_size() > 1:
        dist.barrier()


@contextmanager
def first_rank_first() -> Iterator[None]:
    """The other ranks enter the block after the first has left it, and find its downloads and caches."""
    if rank() > 0:
        barrier()
    yield
    if rank() == 0:
        barrier()
