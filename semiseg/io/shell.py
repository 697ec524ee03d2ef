"""Commands in a form that can be pasted."""

import os
import shlex
import subprocess
from collections.abc import Iterable


def shell_line(words: Iterable[object]) -> str:
    """Quote words for this system's shell."""
    texts = [str(word) for word in words]
    return subprocess.list2cmdline(texts) if os.name == "nt" else shlex.join(texts)
