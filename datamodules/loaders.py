"""Data loaders that start at any step, and whose workers outlast a preemption signal."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

import cv2
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class InOrder(DistributedSampler):
    """The indices of a dataset that holds this rank's share already, so that Lightning does not split it.

    Args:
        length: The indices in an epoch. Each epoch goes on where the last one ended.
        position: Gives the next index. A resumed epoch is shorter than `length`, as Lightning expects.
    """

    def __init__(self, length: int, position: Callable[[], int] = lambda: 0) -> None:
        super().__init__(range(length), num_replicas=1, rank=0, shuffle=False)  # type: ignore[arg-type]
        self.length, self.position = length, position

    def __iter__(self) -> Iterator[int]:
        start = self.position()
        done = start % max(1, self.length)
        return iter(range(start, start + self.length - done))


def make_loader(dataset: Dataset, sampler: InOrder, *, workers: int, pin_memory: bool) -> DataLoader:
    """Make the loader of a dataset whose items are whole batches."""
    return DataLoader(
        dataset,
        batch_size=None,
        sampler=sampler,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
        # Python's default imports torch and the user's script again in each worker, under another parent.
        multiprocessing_context="fork" if workers and sys.platform == "linux" else None,
    )


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)
    if hasattr(signal, "sigtimedwait"):
        # A scheduler signals every process of a job. A worker that died of it would take the trainer
        # down before it has saved.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
        threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """End the worker once its parent has gone or has sent SIGTERM. Anyone else's signals are dropped."""
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGTERM}, 0.2)
        if received is not None and received.si_pid == parent:
            break
    os._exit(0)
