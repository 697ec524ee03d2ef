"""The process's own settings. Nothing here imports torch."""

import ctypes
import logging
import os
import platform
import random
import signal
import sys
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_QUIET_LOGGERS = {
    "pytorch_lightning": logging.WARNING,
    "lightning_fabric": logging.WARNING,
    "timm": logging.ERROR,
    "torch.onnx": logging.ERROR,
}
_LIGHTNING_ADVICE = (
    ".*does not have many workers",
    ".*module.s. in eval mode",
    "You're resuming from a checkpoint that ended before the epoch",
    ".*LeafSpec",
    "The `srun` command is available",
    "The number of training batches",
    "Total length of `DataLoader` across ranks is zero",
    "Using `DistributedSampler` with the dataloaders",
    "It is recommended to use `self.log",
)
"""Warnings about things that are done on purpose here."""


def usable_cores() -> int:
    """Count the cores that this process may run on."""
    return os.process_cpu_count() or 1


def cores_of_rank(ranks_on_node: int) -> int:
    """Count this rank's share of the cores."""
    is_srun_task = int(os.environ.get("SLURM_NTASKS", 1)) > 1 and "TORCHELASTIC_RUN_ID" not in os.environ
    if is_srun_task and "SLURM_CPUS_PER_TASK" in os.environ:  # srun has shared them out already.
        return min(usable_cores(), int(os.environ["SLURM_CPUS_PER_TASK"]))
    return usable_cores() // ranks_on_node


def is_first_rank() -> bool:
    """Tell from the launcher's variables whether this process is the one that prints."""
    ranks = [os.environ[name] for name in ("RANK", "LOCAL_RANK", "SLURM_PROCID") if os.environ.get(name)]
    return not ranks or ranks[0] == "0"


def tune_process() -> None:
    """Make this process quicker at training on a CPU, for good. Call it before torch is imported."""
    # Idle threads spin for milliseconds by default, which makes training ten times slower as soon
    # as anything else wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed tensors' memory, instead of faulting it in anew on every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def default_variable(name: str, value: str) -> Iterator[None]:
    """Set an environment variable for the block, unless the user has set it."""
    was_set = name in os.environ
    os.environ.setdefault(name, value)
    try:
        yield
    finally:
        if not was_set:
            del os.environ[name]


@contextmanager
def isolated() -> Iterator[None]:
    """Set the process up for a workflow, and afterwards put back all that it or its libraries changed."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        for advice in _LIGHTNING_ADVICE:
            warnings.filterwarnings("ignore", advice)
        for name, level in _QUIET_LOGGERS.items():
            logger = logging.getLogger(name)
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(level)
        if (working_folder := os.getcwd()) not in sys.path:  # A config may name a class from a file there.
            sys.path.append(working_folder)
            stack.callback(sys.path.remove, working_folder)
        stack.callback(_restore_environment, dict(os.environ))
        _save_random_states(stack)
        _save_torch_flags(stack)
        _save_signal_handlers(stack)
        try:
            yield
        except SystemExit as stop:
            if isinstance(stop.__context__, KeyboardInterrupt):  # Lightning answers Ctrl-C by exiting.
                raise KeyboardInterrupt from None
            raise


def _restore_environment(before: dict[str, str]) -> None:
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_initialized():
        return  # The other ranks go on to the script's next call, and these variables lead to them.
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


def _save_random_states(stack: ExitStack) -> None:
    stack.callback(random.setstate, random.getstate())
    if numpy := sys.modules.get("numpy"):
        stack.callback(numpy.random.set_state, numpy.random.get_state())
    if torch := sys.modules.get("torch"):
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.cuda.is_initialized():
            stack.callback(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all())


def _save_torch_flags(stack: ExitStack) -> None:
    if torch := sys.modules.get("torch"):
        stack.callback(setattr, torch.backends.cudnn, "benchmark", torch.backends.cudnn.benchmark)
        stack.callback(torch.set_deterministic_debug_mode, torch.get_deterministic_debug_mode())


def _save_signal_handlers(stack: ExitStack) -> None:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            if (handler := signal.getsignal(number)) is not None:
                stack.callback(signal.signal, number, handler)
