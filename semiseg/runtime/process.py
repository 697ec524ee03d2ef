"""Settings of the whole process, which the command line makes before torch is imported."""

import ctypes
import os
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    # Idle threads spin for milliseconds by default, which makes training ten times slower as soon
    # as anything else wants a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    if platform.libc_ver()[0] == "glibc":
        # Reuse freed tensors' memory, instead of faulting it in anew on every step.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 2**28)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**30)
