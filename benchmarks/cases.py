"""What `speed.py` times. Each function gets a process, generated scenes and random weights."""

import os
import random
import shutil
import tempfile
from contextlib import suppress
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import baseline
import cv2
import pytorch_lightning as pl
import torch
import yaml
from measuring import DEVICE, GPU, Memory, Phases, now
from turns import wait_until_alone

import semiseg
from semiseg.acquisition.scoring import PoolScorer
from semiseg.batch import Views
from semiseg.datamodules.loaders import InOrder, make_loader
from semiseg.datamodules.module import SegmentationData
from semiseg.inference.outputs import plan_outputs
from semiseg.inference.predictions import write_predictions
from semiseg.inference.streaming import batched, load
from semiseg.lightning_modules.evaluation import StoredModel
from semiseg.model import Model
from semiseg.networks.upsampling import upsampled_cross_entropy
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runtime import hardware
from semiseg.runtime.process import isolated, usable_cores
from semiseg.workflows.evaluate import score
from semiseg.workflows.signature import find_config, parse
from semiseg.workflows.stored_data import inherit_settings
from semiseg.workflows.training_run import TrainingRun
from semiseg.workflows.training_settings import with_defaults

Result = dict[str, float]
COMPILING_STEPS = 3 if GPU else 0
WORKERS = min(8, usable_cores() - 1) if GPU else 0


class _Timed(Exception):
    """Ends a fit before it saves its checkpoints."""


class _Stopwatch(pl.Callback):
    def __init__(self, steps: int) -> None:
        self.phases, self.memory, self.steps = Phases(), Memory(), steps

    def on_train_batch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        if trainer.global_step == COMPILING_STEPS:
            torch.cuda.empty_cache()
            wait_until_alone()
            self.phases = Phases()
            self.memory.forget_peak()
        self.phases.ended("data wait")

    def on_before_backward(self, *_: Any) -> None:
        self.phases.ended("forward")

    def on_after_backward(self, *_: Any) -> None:
        self.phases.ended("backward")

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        self.phases.ended("update")
        if trainer.global_step == self.steps:
            raise _Timed


def _class_names(classes: int) -> list[str]:
    return [f"class{index}" for index in range(classes)]


def _training_run(
    root: Path, config: str, steps: int, classes: int, vit: str | None, options: list[str]
) -> TrainingRun:
    networks = yaml.safe_load(find_config(config).read_text())["model"]["init_args"].keys() & {
        "network",
        "cnn",
        "transformer",
    }
    options = [*(f"--model.{name}.weights=false" for name in networks), *options]
    options += [f"--model.{name}.encoder={vit}" for name in networks - {"cnn"} if vit]
    options += ["--model.warmup=0"] if "cnn" in networks else []
    quiet = ["--trainer.limit_val_batches=0", "--trainer.enable_progress_bar=false", "--trainer.devices=1"]
    folder = RunFolder(tempfile.mkdtemp(prefix="fit", dir=root.parent))
    data = [f"--data.root={root}", f"--data.classes={_class_names(classes)}", "--data.working_size=null"]
    given = parse(semiseg.fit, ["--config", config, *options, *quiet, *data, f"--trainer.max_steps={steps}"])
    settings = with_defaults(given) | {"seed_everything": 0, "checkpoint_minutes": 10}
    run = TrainingRun(settings, folder)
    run.scan(Pool(folder))
    return run


def fit(
    root: Path, config: str, steps: tuple[int, int], classes: int, vit: str | None, options: list[str]
) -> Result:
    """Whole steps of the real `fit`. `steps` is how many to discard and how many to time."""
    total = COMPILING_STEPS + sum(steps)
    run, stopwatch = _training_run(root, config, total, classes, vit, options), _Stopwatch(total)
    run.trainer_arguments["callbacks"] = [stopwatch]
    with isolated(), suppress(_Timed):
        run.train(DEVICE)
    pool_images = (run.data.unlabeled_batch_size or run.data.batch_size) * bool(run.method.views.strong)
    speed = stopwatch.phases.summary(run.data.batch_size + pool_images, steps[0])
    if run.method.compile_mode == "reduce-overhead":
        return speed  # What CUDA graphs hold does not count as allocated.
    return speed | {"GB": stopwatch.memory.peak()}


def published(
    root: Path, steps: tuple[int, int], classes: int, vit: str, batch: int, crop: int, bf16: bool
) -> Result:
    memory, data = Memory(), SegmentationData(root=str(root), batch_size=batch, crop_size=crop)
    data.scan()
    batches = make_loader(
        data.training_batches(Views(strong=2)), InOrder(sum(steps)), workers=WORKERS, pin_memory=GPU
    )
    wait_until_alone()
    return baseline.train(batches, vit, classes, bf16).summary(2 * batch, steps[0]) | {"GB": memory.peak()}


def loss(classes: int, side: int, tiled: bool) -> Result:
    """Upsampling and cross-entropy, forward and backward, from DPT's resolution, on two images."""
    logits = torch.randn(2, classes, side * 8 // 14, side * 8 // 14, device=DEVICE, requires_grad=True)
    labels, memory, times = torch.randint(classes, (2, side, side), device=DEVICE), Memory(), []
    weights = torch.ones_like(labels[:, None], dtype=torch.float32)
    wait_until_alone()
    for _ in range(5):
        start = now()
        value = (
            upsampled_cross_entropy(logits, labels[:, None], weights)
            if tiled
            else baseline.full_resolution_loss(logits, labels)
        )
        torch.autograd.grad(value, logits)
        times.append(now() - start)
    return {"per second": 2 / sorted(times)[2], "GB": memory.peak()}


def loading(root: Path, crop: int, count: int, strong: int, cache_gb: float | None) -> Result:
    """One loader process making views of each image, after a first pass. Without `cache_gb`, in Pillow."""
    torch.set_num_threads(1)
    cv2.setNumThreads(0)
    random.seed(0)
    data = SegmentationData(root=str(root), crop_size=crop, cache_gb=cache_gb or 0)
    data.scan()
    batches, pool = data.training_batches(Views(strong=strong)), data.catalog.unlabeled
    batches.unlabeled_views(range(len(pool)), positions=range(len(pool)))
    wait_until_alone()
    start = now()
    for draw in range(count):
        if cache_gb is not None:
            batches.unlabeled_views([draw], positions=[0])
        else:
            baseline.pillow_views(root / pool[draw % len(pool)], crop, strong)
    return {"per second": count / (now() - start)}


def untrained_inference(root: Path, vit: str | None, job: str, count: int) -> Result:
    one_small_step = ["--data.batch_size=1", "--data.crop_size=64", "--model.compile=false"]
    with isolated():
        checkpoint = _training_run(root, "supervised", 1, 21, vit, one_small_step).train(DEVICE).checkpoint
    return inference(checkpoint, job, count)


def inference(checkpoint: Path, job: str, count: int) -> Result:
    """A model on its validation images, repeated to `count`. Loading the model is not timed."""
    model, folder = Model(checkpoint), Path(tempfile.mkdtemp(dir=os.environ["SEMISEG_CACHE"]))
    network = model.networks[model.record.best]
    data = SegmentationData(**inherit_settings({}, model.record.data))
    data.scan(spec=model.spec)
    distinct = [load(sample.file, model.spec) for sample in data.catalog.val]
    data.catalog.val = list(islice(cycle(data.catalog.val), count))
    batches = [batch.to(DEVICE) for _, batch in batched(islice(cycle(distinct), count), DEVICE)]
    images, masks = folder / "images", folder / "masks"
    names = [f"{index}{sample.file.suffix}" for index, sample in enumerate(data.catalog.val)]
    images.mkdir()
    masks.mkdir()
    for name, sample in zip(names, data.catalog.val, strict=True):
        shutil.copy(sample.file, images / name)
    os.environ["SEMISEG_CACHE"] = str(folder / "cache")

    def bare(count: int) -> None:
        with torch.inference_mode(), hardware.autocast(DEVICE):
            for batch in islice(batches, count):
                network(batch)

    def predict() -> None:
        write_predictions(model, plan_outputs([images], masks, bands=3, pages=None).masks, masks)

    trainer = {"devices": 1, "enable_progress_bar": False}
    jobs = {
        "bare network": lambda: bare(len(batches)),
        "predict": predict,
        "validate": lambda: score(StoredModel(model), data, "val", trainer=trainer, device=DEVICE),
        "pool scoring": lambda: PoolScorer(network, model.spec)(images, names, {}),
    }
    bare(2)
    wait_until_alone()
    start = now()
    jobs[job]()
    return {"per second": count / (now() - start)}
