"""Runs semiseg's commands side by side, each once, and keeps what they scored and cost."""

import multiprocessing
import os
import resource
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch

from semiseg import cli
from semiseg.io.files import read_json, write_json
from semiseg.runtime.process import tune_process

Result = dict[str, Any]
_training_seconds: list[float] = []


class Stopwatch(pl.Callback):
    """Counts the CPU-seconds of training, with loading and encoding, and without validation."""

    def on_train_start(self, *_: Any) -> None:
        self.mark = time.process_time()

    def on_train_batch_end(self, *_: Any) -> None:
        _training_seconds.append(time.process_time() - self.mark)
        self.on_train_start()

    def on_validation_end(self, *_: Any) -> None:
        self.on_train_start()


def _execute(words: list[str], folder: Path, alone: bool) -> None:
    with (folder / "output.txt").open("w") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if alone:
        os.environ["SEMISEG_CACHE"] = str(folder / "cache")
    else:
        torch.set_num_threads(1)
    started = time.monotonic()
    cli.main(words)
    cost = {
        "wall": time.monotonic() - started,
        "training": sum(_training_seconds),
        "gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    write_json(folder / "cost.json", cost)


class Runner:
    def __init__(self, folder: Path, jobs: int) -> None:
        self.folder = folder
        self._threads = ThreadPoolExecutor(jobs)
        self._locks: dict[str, threading.Lock] = defaultdict(threading.Lock)
        tune_process()
        # Importing takes as long as a short run, so it is done once.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["semiseg.workflows.fit", "semiseg.workflows.select"])

    def later(self, function: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._threads.submit(function, *args)

    def stop(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def fit(self, name: str, options: Sequence[Any], keep_model: bool = False, alone: bool = False) -> Result:
        """A run's metrics and cost. A run that is `alone` has every core, and an empty cache."""
        quiet = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
        folder = self._once(name, ["fit", *options, *quiet, "--trainer.callbacks+=runner.Stopwatch"], alone)
        shutil.rmtree(folder / "cache", ignore_errors=True)
        for checkpoint in ("last",) if keep_model else ("last", "best"):
            (folder / f"checkpoints/{checkpoint}.ckpt").unlink(missing_ok=True)
        return read_json(folder / "metrics.json") | read_json(folder / "cost.json")

    def select(self, name: str, options: Sequence[Any]) -> list[str]:
        folder = self._once(name, ["select", *options, "--trainer.accelerator=cpu"], alone=False)
        return [image["path"] for image in read_json(folder / "query.json")["images"]]

    def _once(self, name: str, words: Sequence[Any], alone: bool) -> Path:
        folder = self.folder / name
        with self._locks[name]:
            if not (folder / "cost.json").exists():
                shutil.rmtree(folder, ignore_errors=True)  # only a whole run can be timed
                folder.mkdir(parents=True)
                arguments = [*map(str, words), f"--run_dir={folder}"], folder, alone
                process = self._processes.Process(target=_execute, args=arguments)
                process.start()
                process.join()
                if process.exitcode:
                    raise RuntimeError(f"{folder} failed. See output.txt there.")
                print(time.strftime("%X"), name, flush=True)
        return folder
