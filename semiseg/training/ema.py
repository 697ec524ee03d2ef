"""Teachers: copies of a student that follow it by an exponential moving average (EMA)."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from semiseg.networks import Network


def frozen_copy(network: Network) -> Network:
    """Return a copy that takes no gradient. A frozen encoder is shared and not copied."""
    shared = {id(network.backbone): network.backbone} if network.frozen else {}
    return copy.deepcopy(network, memo=shared).requires_grad_(False).eval()


@contextmanager
def evaluating(student: Network) -> Iterator[Network]:
    """Let a student stand in for a teacher: without its noise, and without updating its statistics."""
    was_training = student.training
    try:
        yield student.eval()
    finally:
        student.train(was_training)


def ramped_decay(step: int, decay: float) -> float:
    """Apply UniMatch V2's rule: a plain mean of the steps so far, until that moves less than `decay` does."""
    return min(1 - 1 / (step + 1), decay)


@torch.no_grad()
def update_ema(teacher: Network, student: Network, decay: float) -> None:
    """Set teacher = decay * teacher + (1 - decay) * student, for parameters and buffers, in one operation."""
    averages, values = [], []
    teacher_tensors = (*teacher.parameters(), *teacher.buffers())
    student_tensors = (*student.parameters(), *student.buffers())
    for average, value in zip(teacher_tensors, student_tensors, strict=True):
        if average is not value and average.is_floating_point():
            averages.append(average)
            values.append(value)
    torch._foreach_lerp_(averages, values, 1 - decay)
