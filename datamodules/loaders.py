"""Data loaders that start at any step, and whose workers outlast a preemption signal."""

import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import cv2
from torch.utils.data import DataLoader, Dataset


class RemainingBatches:
    """Indices from `start` on. Its length is the whole run's, as Lightning counts those done."""

    def __init__(self, start: int, total: int) -> None:
        self.start, self.total = start, total

    def __iter__(self) -> Iterator[int]:
        return iter(range(self.start, self.total))

    def __len__(self) -> int:
        return self.total


def make_loader(dataset: Dataset, workers: int, pin_memory: bool, **options: Any) -> DataLoader:
    return DataLoader(
        dataset,
        batch_size=None,
        num_workers=workers,
        pin_memory=pin_memory,
        worker_init_fn=_start_worker,
        **options,
    )


def _start_worker(worker: int) -> None:
    cv2.setNumThreads(0)
    if hasattr(signal, "sigtimedwait"):
        # A scheduler signals every process of a job. A worker that died of it would take the trainer
        # down before it has saved.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGUSR1, signal.SIGINT})
        threading.Thread(target=_obey_only_parent, args=(os.getppid(),), daemon=True).start()


def _obey_only_parent(parent: int) -> None:
    while os.getppid() == parent:
        received = signal.sigtimedwait({signal.SIGTERM}, 0.2)
        if received is not None and received.si_pid == parent:
            break
    os._exit(0)
