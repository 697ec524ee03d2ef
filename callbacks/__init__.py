"""Acquisition, checkpoints and preemption, dashboards, and run health."""

from semiseg.callbacks.acquisition import Acquisition
from semiseg.callbacks.checkpoints import AtomicCheckpointIO, Checkpoints
from semiseg.callbacks.dashboard import Dashboard
from semiseg.callbacks.health import Health
from semiseg.callbacks.progress import Progress, ProgressBar

__all__ = [
    "Acquisition",
    "AtomicCheckpointIO",
    "Checkpoints",
    "Dashboard",
    "Health",
    "Progress",
    "ProgressBar",
]
