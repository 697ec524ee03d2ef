"""Time training, loading and inference beside plain baselines: `python benchmarks/speed.py [GROUP ...]`.

It uses a GPU if there is one. Each row is timed alone, in its own process, and its ratios are to the
first row of its table. Nothing is downloaded.
"""

import argparse
import contextlib
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from pathlib import Path
from typing import Any

from turns import getting_ready

from semiseg.runtime.process import tune_process, usable_cores

GROUPS = ("unimatch", "methods", "loss", "loading", "inference", "help")
SMALL, BASE = "vit_small_patch14_dinov2.lvd142m", "vit_base_patch14_dinov2.lvd142m"
MOST_AT_ONCE = 12
PHASES = ("data wait", "forward", "backward", "update")
Row = tuple[str, bool, str, tuple[Any, ...]]
"""A title, whether it gets semiseg's process settings, a function in `cases`, and its arguments."""


def run_case(lock: Path, ours: bool, function: str, arguments: tuple[Any, ...]) -> dict[str, float]:
    if ours:
        tune_process()
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stderr(nowhere), getting_ready(lock):
        import cases

        return getattr(cases, function)(*arguments)


def tables(groups: list[str], folder: Path, gpu: bool, rehearsal: bool) -> Iterator[tuple[str, list[Row]]]:
    from semiseg.datasets.scenes import write_scenes

    gpu_recipes = gpu or rehearsal
    batch, crop, steps, size = (4, 518, (20, 40), (720, 960)) if gpu else (2, 224, (2, 8), (360, 480))
    shrink = []
    if rehearsal:
        batch, crop, steps, size = 2, 64, (1, 1), (96, 128)
        shrink = ["--data.batch_size=2", "--data.unlabeled_batch_size=2", "--data.crop_size=64"]
    root = write_scenes(folder / "scenes", 8, 16, 32, 0, size=size)
    shape = [f"--data.batch_size={batch}", f"--data.unlabeled_batch_size={batch}", f"--data.crop_size={crop}"]
    compiled = ["--model.compile=true"] if gpu else []
    vit = "test_vit" if rehearsal else None

    sizes = [(SMALL, 21), (SMALL, 150), (BASE, 21), (BASE, 150)] if gpu else [(vit or SMALL, 21)]
    for encoder, classes in sizes if "unimatch" in groups else ():
        plain, ours = (
            (root, (4, 12) if gpu else steps, classes, encoder, batch, crop),
            (root, "unimatch_v2", steps, classes, encoder),
        )
        rows: list[Row] = [("published, fp32", False, "published", (*plain, False))]
        rows += [("published, bf16", False, "published", (*plain, True))] if gpu_recipes else []
        rows += [("semiseg", True, "fit", (*ours, shape))]
        rows += [("semiseg, compiled", True, "fit", (*ours, shape + compiled))] if gpu else []
        if (encoder, classes) == (SMALL, 21):
            graphs = [*shape, "--model.compile=reduce-overhead"]
            rows += [("with CUDA graphs", True, "fit", (*ours, graphs))] if gpu else []
            frozen = [*shape, "--model.network.frozen_blocks=8"]
            rows += [("8 frozen blocks", True, "fit", (*ours, frozen))]
            rows += [("and labels alone", True, "fit", (*ours, [*frozen, "--model.unlabeled_weight=0"]))]
        yield f"UniMatch V2, {encoder}, {classes} classes, crop {crop}, {batch}+{batch} images", rows
    for method in (
        ("supervised", "fixmatch", "fixmatch_ccssl", "rml", "cpu/cached") if "methods" in groups else ()
    ):
        config, cached = method if gpu_recipes or "/" in method else f"cpu/{method}", "/" in method
        ours = (root, config, (20, 20) if cached else steps, 21, vit)
        rows = [("eager", True, "fit", (*ours, shrink))]
        if gpu and method in ("fixmatch_ccssl", "rml"):
            rows.append(("compiled", True, "fit", (*ours, compiled)))
        yield config, rows
    if "loss" in groups:
        side = 70 if rehearsal else 518
        rows = [
            (title, tiled, "loss", (150, side, tiled))
            for title, tiled in (("full resolution", False), ("tiled", True))
        ]
        yield f"Upsampling and loss, forward and backward, 150 classes at {side}", rows
    if "loading" in groups:
        large = write_scenes(folder / "large", 1, 4, 1, 0, size=size if rehearsal else (1024, 2048))
        for side, strong in ((798, 2), (518, 1)):
            rows = [
                (
                    title,
                    cache_gb is not None,
                    "loading",
                    (large, side, 4 if rehearsal else 60, strong, cache_gb),
                )
                for title, cache_gb in (("Pillow", None), ("decoding each time", 0), ("decoding once", 1))
            ]
            yield f"Loading 1024x2048 PNGs into a weak and {strong} strong views of {side}, one core", rows
    if "inference" in groups:
        jobs = ("bare network", "predict", "validate", "pool scoring")
        count = 4 if rehearsal else 1000 if gpu else 32
        rows = [(job, True, "untrained_inference", (root, vit, job, count)) for job in jobs]
        yield f"Inference, DPT, {size[0]}x{size[1]}", rows


def print_table(title: str, rows: list[tuple[str, Future[dict[str, float]]]]) -> None:
    print(
        f"\n{title}\n{'':18}{'images/s':>10}{'ratio':>7}{'GB':>7}{'ratio':>7}", *(f"{x:>9}" for x in PHASES)
    )
    first: dict[str, float] = {}
    for name, queued in rows:
        result = queued.result()
        first = first or result
        line = f"{name:18}{result['per second']:10.2f}{result['per second'] / first['per second']:7.2f}"
        if "GB" in result:
            line += f"{result['GB']:7.2f}{result['GB'] / max(first['GB'], 1e-9):7.2f}"
        else:
            line += " " * 14
        print(line, *(f"{result[phase]:9.0%}" for phase in PHASES if phase in result), flush=True)


def time_tables(planned: dict[str, list[Row]], at_once: int = 1) -> None:
    """Print each table. `at_once` rows get ready side by side."""
    spawn = multiprocessing.get_context("spawn")
    with (
        tempfile.NamedTemporaryFile() as lock,
        ProcessPoolExecutor(at_once, spawn, max_tasks_per_child=1) as processes,
    ):
        queued = {
            title: [(name, processes.submit(run_case, Path(lock.name), *case)) for name, *case in rows]
            for title, rows in planned.items()
        }
        for title, rows in queued.items():
            print_table(title, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=f"Any of {', '.join(GROUPS)}. By default all.")
    parser.add_argument("--rehearsal", action="store_true", help="Run the GPU's recipes at a tiny size.")
    options = parser.parse_args()
    if unknown := set(options.groups) - set(GROUPS):
        parser.error(f"unknown groups: {', '.join(unknown)}")
    groups = options.groups or [*GROUPS]
    import torch

    gpu = torch.cuda.is_available()
    print(
        f"torch {torch.__version__}, {torch.cuda.get_device_name() if gpu else 'CPU'}, {os.cpu_count()} cores"
    )
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SEMISEG_CACHE"] = tempfile.mkdtemp(dir=folder)
        planned = dict(tables(groups, Path(folder), gpu and not options.rehearsal, options.rehearsal))
        at_once = min(MOST_AT_ONCE, usable_cores()) if gpu or options.rehearsal else 1
        time_tables(planned, at_once)
    for words in (["--help"], ["fit", "--help"]) if "help" in groups else ():
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, Path(__file__).parents[1] / "train.py", *words], check=True, capture_output=True
        )
        print(f"\n{' '.join(words)}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
