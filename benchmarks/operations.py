"""Count what a GPU does in a training step, without a GPU: `python -m benchmarks.operations [CONFIG ...]`."""

import sys
import tempfile
from pathlib import Path

import torch

from semiseg.datasets.scenes import write_scenes
from tests import fake_cuda

CONFIGS = ("supervised", "fixmatch", "fixmatch_ccssl", "unimatch_v2", "default", "rml")


def main(folder: Path) -> None:
    root = write_scenes(folder, labeled=8, unlabeled=16, val=1, test=0)
    print("| Config | Operations | TFLOP | Peak GiB | Waits |\n|---|---|---|---|---|")
    for config in sys.argv[1:] or CONFIGS:
        method, batch = fake_cuda.method_and_batch(config, root, classes=21)
        with fake_cuda.fake_cuda() as device:
            fake_cuda.step(method, batch, torch.bfloat16, device)
        counts = f"{device.operations.total():,} | {device.flops / 1e12:.1f} | {device.peak / 2**30:.1f}"
        print(f"| `{config}` | {counts} | {device.waits.total()} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
