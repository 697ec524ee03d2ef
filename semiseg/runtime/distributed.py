"""Collectives that also work in a single process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch.distributed as dist
from torch import Tensor


def world_size() -> int:
    """Count the ranks."""
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    """Return this process's rank over all nodes."""
    return dist.get_rank() if dist.is_initialized() else 0


def sum_over_ranks(values: Tensor) -> Tensor:
    """Add up a tensor of every rank, without gradient."""
    total = values.detach().clone()
    if world_size() > 1:
        dist.all_reduce(total)
    return total


def mean_over_ranks(values: Tensor) -> Tensor:
    """Average a tensor of every rank, without gradient."""
    return sum_over_ranks(values) / world_size()


def stack_over_ranks(values: Tensor) -> Tensor:
    """Stack a tensor of every rank, in rank order and without gradient."""
    stacked = values.new_zeros(world_size(), *values.shape)
    stacked[rank()] = values.detach()
    if world_size() > 1:
        dist.all_reduce(stacked)  # Unlike gathering, every backend can do this on a GPU.
    return stacked


def gather[Item](item: Item) -> list[Item]:
    """Return every rank's item to the first rank, in rank order, and nothing to the others."""
    items = [item] * world_size() if rank() == 0 else []
    if world_size() > 1:
        dist.gather_object(item, items or None, dst=0)
    return items


def all_gather[Item](item: Item) -> list[Item]:
    """Return every rank's item, in rank order."""
    items = [item] * world_size()
    if world_size() > 1:
        dist.all_gather_object(items, item)
    return items


def broadcast[Item](item: Item) -> Item:
    """Return the first rank's item on every rank."""
    items = [item]
    if world_size() > 1:
        dist.broadcast_object_list(items, src=0)
    return items[0]


def barrier() -> None:
    """Wait for all ranks."""
    if world_size() > 1:
        dist.barrier()


@contextmanager
def first_rank_first() -> Iterator[None]:
    """Let the other ranks enter the block after the first has left it, to find its downloads and caches."""
    if rank() > 0:
        barrier()
    yield
    if rank() == 0:
        barrier()
