"""Runs semiseg's commands side by side, each once, and keeps what they scored and cost in a record."""

import hashlib
import json
import multiprocessing
import os
import re
import resource
import shutil
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from semiseg import cli
from semiseg.io.files import read_json, write_text
from semiseg.runs.folder import RunFolder
from semiseg.runs.settings import read_settings
from semiseg.runtime.process import tune_process, usable_cores
from semiseg.workflows.signature import find_config

Result = dict[str, Any]
Measure = Callable[[RunFolder], Result]


class NotMeasured(Exception):
    """The record lacks a run, and none may be started."""


def _execute(words: list[str], folder: Path, alone: bool, measure: Measure) -> None:
    with (folder / "output.txt").open("a") as output:
        for stream in (1, 2):
            os.dup2(output.fileno(), stream)
    if alone:
        os.environ["SEMISEG_CACHE"] = str(folder / "cache")
        os.environ.pop("OMP_NUM_THREADS", None)
    torch.set_num_threads(usable_cores() if alone else 1)
    started = time.monotonic()
    cli.main(words)
    result = measure(RunFolder(folder))
    if torch.cuda.is_initialized():
        result["gpu"] = torch.cuda.get_device_name()
    if alone:
        result["seconds"] = time.monotonic() - started
        result["gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    write_text(folder / "result.json", json.dumps(result))


def scores(run: RunFolder) -> Result:
    """Read a fit's scores, its validation curve, and the images that it asked for."""
    result = {key: value for key, value in run.read_metrics().items() if key.startswith(("val/m", "test/"))}
    if curve := run.history().get("val/miou"):
        result["curve"] = list(curve.items())
    if run.query.exists():
        result["picks"] = list(run.read_query())
    return result


def _fingerprint(words: Sequence[str]) -> str:
    """Hash what a command does, with the content of its configs and lists in place of their paths."""
    parts: list[object] = []
    for word in words:
        flag, _, value = word.partition("=")
        if flag == "--config":
            parts.append(read_settings(find_config(value)))
        elif value.endswith(".txt"):
            parts.append([flag, Path(value).read_text().replace(f"{Path(value).parent}/", "")])
        elif flag in ("--ckpt_path", "--labels_from"):
            parts.append(re.findall(r"_([0-9a-f]{12})\b", value))  # The settings of the run that it lies in.
        elif flag != "--data.root" and not flag.endswith("cache_gb"):
            parts.append(word)
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:12]


class Runner:
    """Starts only the runs that `record` lacks, or has for other settings, and whose names have `matching`.

    With no jobs it starts none.
    """

    def __init__(
        self, folder: Path, record: Path, jobs: int, accelerator: str = "cpu", matching: str = ""
    ) -> None:
        self.folder, self.record, self.jobs, self.accelerator = folder, record, jobs, accelerator
        self.matching = matching
        self._results = self._read_record()
        self._threads = ThreadPoolExecutor(max(1, jobs))
        self._queued: list[Future[Any]] = []
        self._locks: dict[object, threading.Lock] = defaultdict(threading.Lock)
        tune_process()
        # Importing takes as long as a short run, so it is done once.
        self._processes = multiprocessing.get_context("forkserver")
        self._processes.set_forkserver_preload(["semiseg.workflows.fit", "semiseg.workflows.select"])

    def later(self, function: Callable[..., Any], *args: Any) -> Future[Any]:
        self._queued.append(self._threads.submit(function, *args))
        return self._queued[-1]

    def finish(self) -> None:
        """Wait also for the runs whose study has gaps, and so has made no table."""
        for run in self._queued:
            with suppress(NotMeasured):
                run.result()

    def stop(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def folder_of(self, name: str, words: Sequence[str]) -> RunFolder:
        """Return where a command runs."""
        return RunFolder(self.folder / f"{name}_{_fingerprint(words)}")

    def run(
        self,
        name: str,
        words: Sequence[str],
        alone: bool = False,
        measure: Measure = scores,
        needs: tuple[str, Sequence[str]] | None = None,
    ) -> Result:
        """Return a command's figures.

        Args:
            name: Its name in the record.
            words: The command.
            alone: Give it every core and an empty cache, and time it.
            measure: Reads the figures from its folder.
            needs: The name and words of a command whose files it reads. That runs first if they are gone.
        """
        fingerprint = _fingerprint(words)
        with self._locks[name]:
            if self._results.get(name, {}).get("settings") != fingerprint:
                if not self.jobs or not re.search(self.matching, name):
                    raise NotMeasured(name)
                if needs:
                    self._make_files(*needs)
                result = self._start(self.folder_of(name, words).path, words, alone, measure)
                self._keep({"name": name, "settings": fingerprint} | result)
        return self._results[name]

    def _make_files(self, name: str, words: Sequence[str]) -> None:
        folder = self.folder_of(name, words).path
        with self._locks[name]:
            if not (folder / "result.json").exists():
                self._start(folder, words, alone=False, measure=scores)

    def _start(self, folder: Path, words: Sequence[str], alone: bool, measure: Measure) -> Result:
        if alone:
            shutil.rmtree(folder, ignore_errors=True)  # Only a whole run can be timed.
        folder.mkdir(parents=True, exist_ok=True)
        command = [*words, f"--run_dir={folder}"]
        if words[0] != "label":
            command += [f"--trainer.accelerator={self.accelerator}", "--trainer.devices=1"]
        if words[0] in ("fit", "distill", "rounds") and self.accelerator != "cpu" and not alone:
            command.append(f"--data.num_workers={max(1, usable_cores() // self.jobs)}")
        process = self._processes.Process(target=_execute, args=(command, folder, alone, measure))
        process.start()
        process.join()
        if process.exitcode:
            raise RuntimeError(f"{folder} failed. See output.txt there.")
        for bulky in [folder / "cache", *folder.glob("round_*/checkpoints")]:
            shutil.rmtree(bulky, ignore_errors=True)
        RunFolder(folder).last.unlink(missing_ok=True)
        return read_json(folder / "result.json")

    def _read_record(self) -> dict[str, Result]:
        lines = self.record.read_text().splitlines() if self.record.exists() else []
        return {each["name"]: each for each in map(json.loads, lines)}

    def _keep(self, result: Result) -> None:
        rounded = json.loads(json.dumps(result), parse_float=lambda text: round(float(text), 4))
        with self._locks[self.record]:
            # Another command may have changed the record meanwhile.
            self._results = self._read_record() | {result["name"]: rounded}
            lines = [json.dumps(self._results[name]) for name in sorted(self._results)]
            write_text(self.record, "\n".join(lines) + "\n")
        print(time.strftime("%X"), result["name"], flush=True)
