"""Teachers: copies of a student that follow it by an exponential moving average."""

import copy

import torch

from semiseg.networks import Network


def frozen_copy(network: Network) -> Network:
    """A copy that takes no gradient. A frozen encoder is shared and not copied."""
    shared = {id(network.backbone): network.backbone} if network.frozen else {}
    return copy.deepcopy(network, shared).requires_grad_(False).eval()


def ramped_decay(step: int, decay: float) -> float:
    """UniMatch V2's rule: a plain mean of the steps so far, until that moves less than `decay` would."""
    return min(1 - 1 / (step + 1), decay)


@torch.no_grad()
def follow(teacher: Network, student: Network, decay: float) -> None:
    """Move the teacher's parameters and buffers towards the student's, in one fused operation."""
    pairs = [
        (ours, theirs)
        for ours, theirs in zip(
            (*teacher.parameters(), *teacher.buffers()),
            (*student.parameters(), *student.buffers()),
            strict=True,
        )
        if ours is not theirs and ours.is_floating_point()
    ]
    torch._foreach_lerp_([ours for ours, _ in pairs], [theirs for _, theirs in pairs], 1 - decay)
