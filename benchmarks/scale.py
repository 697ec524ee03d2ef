"""Time the commands on very large inputs: `python benchmarks/scale.py`. It downloads DINOv2-S."""

import os
import subprocess
import sys
import tempfile
import time
from multiprocessing import Process
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from semiseg.datasets.scenes import draw_scene, write_scenes

TRAIN = Path(__file__).parents[1] / "train.py"


def measure(title: str, *words: Any) -> None:
    start = time.monotonic()
    process = subprocess.Popen([sys.executable, TRAIN, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{title} failed.")
    print(f"{title}: {time.monotonic() - start:.0f} s, {usage.ru_maxrss / 2**20:.1f} GB", flush=True)


def write_large_image(path: Path) -> None:
    Image.fromarray(np.tile(draw_scene(np.random.default_rng(0), (500, 500))[0], (20, 20, 1))).save(path)


def main(folder: Path) -> None:
    os.environ["SEMISEG_CACHE"] = str(folder / "cache")
    root = write_scenes(folder / "data", labeled=200, unlabeled=0, val=0, test=0, size=(360, 480))
    originals = sorted(
        write_scenes(folder / "originals", 0, 50, 0, 0, seed=1, size=(360, 480)).rglob("*.png")
    )
    (root / "images/pool").mkdir()
    for index in range(200_000):
        os.link(originals[index % len(originals)], root / f"images/pool/{index}.png")
    one_step = [
        "--config=cpu/rml",
        "--model.warmup=0",
        "--trainer.max_steps=1",
        "--trainer.limit_val_batches=0",
    ]
    measure(
        "A fit of one step, with 200,000 pool images",
        "fit",
        *one_step,
        "--data.root",
        root,
        "--run_dir",
        folder / "run",
    )

    # In a process of its own, as a child's peak memory starts from its parent's.
    writer = Process(target=write_large_image, args=(folder / "large.jpg",))
    writer.start()
    writer.join()
    files = [
        "--ckpt_path",
        folder / "run/checkpoints/best.ckpt",
        "--input",
        folder / "large.jpg",
        "--output",
        folder / "out",
    ]
    for network in sys.argv[1:] or ("cnn", "transformer"):
        measure(
            f"Predicting 10,000 x 10,000 pixels with the {network}",
            "predict",
            *files,
            "--resolution=keep",
            "--network",
            network,
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
