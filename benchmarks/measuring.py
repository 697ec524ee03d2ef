"""Clocks and memory gauges that mean the same on a CPU and on a GPU."""

import resource
import time
from collections import defaultdict
from itertools import pairwise
from typing import Any

import psutil
import torch

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


class Memory:
    """Peak GB from now on: allocated on the GPU, or else the growth of the resident set."""

    def __init__(self) -> None:
        self.before = psutil.Process().memory_info().rss

    def forget_peak(self) -> None:
        if GPU:
            torch.cuda.reset_peak_memory_stats()

    def peak(self) -> float:
        resident = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - self.before
        return (torch.cuda.max_memory_allocated() if GPU else resident) / 2**30


class Phases:
    """Where a step's time goes. On a GPU the marks are events, so that marking makes nothing wait."""

    def __init__(self) -> None:
        self.marks: list[tuple[str, Any]] = []

    def ended(self, phase: str) -> None:
        mark: Any = time.perf_counter()
        if GPU:
            mark = torch.cuda.Event(enable_timing=True)
            mark.record()
        self.marks.append((phase, mark))

    def summary(self, images_per_step: int, warm_up: int) -> dict[str, float]:
        """Images per second and each phase's share. A step's last phase is `update`."""
        now()
        ends = [place for place, (phase, _) in enumerate(self.marks) if phase == "update"]
        seconds: dict[str, float] = defaultdict(float)
        for (_, start), (phase, end) in pairwise(self.marks[ends[warm_up - 1] :]):
            seconds[phase] += start.elapsed_time(end) / 1000 if GPU else end - start
        total = sum(seconds.values())
        rate = images_per_step * (len(ends) - warm_up) / total
        return {"per second": rate} | {phase: spent / total for phase, spent in seconds.items()}
