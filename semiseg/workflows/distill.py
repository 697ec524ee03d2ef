"""The `distill` workflow."""

import copy
import logging
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated

import torch
from tqdm import tqdm

from semiseg.datamodules import SegmentationData
from semiseg.datasets.masks import MaskDecoder
from semiseg.datasets.samples import Sample
from semiseg.datasets.split_record import SplitRecord
from semiseg.errors import UserError
from semiseg.inference.streaming import load, read_ahead
from semiseg.inference.tiling import Segmenter
from semiseg.io.files import JsonObject, read_json, write_json
from semiseg.io.predicted import write_prediction
from semiseg.io.tensors import digest, weights_digest
from semiseg.lightning_modules.evaluation import StoredModel
from semiseg.model import Model
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed, hardware
from semiseg.workflows.evaluate import score
from semiseg.workflows.launch import launch
from semiseg.workflows.signature import NO_SETTINGS, Configs, DefaultRecipe, PathLike, workflow
from semiseg.workflows.stored_data import inherit_settings, pool_of
from semiseg.workflows.training_run import FitResult, TrainingRun
from semiseg.workflows.training_settings import (
    TRAINER,
    DataSettings,
    ModelSettings,
    TrainerSettings,
    WandbSettings,
    with_defaults,
)

TIMED_CALLS = 3
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class DistillResult:
    """The student's run, and how it compares with its teacher."""

    student: FitResult
    comparison: JsonObject
    """For `teacher` and `student`: `miou`, `seconds` an image, and `megabytes`. Empty until finished."""


@workflow
def distill(
    config: Annotated[Configs, DefaultRecipe("distill")] = (),
    *,
    ckpt_path: PathLike,
    run_dir: PathLike | None = None,
    data: DataSettings = NO_SETTINGS,
    model: ModelSettings = NO_SETTINGS,
    trainer: TrainerSettings = NO_SETTINGS,
    wandb: WandbSettings = NO_SETTINGS,
    seed_everything: int = 0,
    checkpoint_minutes: float = 10.0,
) -> DistillResult:
    """Train a small, fast CNN on a model's labels of the pool. Run the same command to resume.

    Args:
        config: As for `fit`. By default `distill`.
        ckpt_path: The teacher.
        run_dir: The student's folder, which is an ordinary run's.
        data: As for `fit`. The teacher's run gives the defaults.
        model: The student's settings, such as network or network.encoder.
        trainer: As for `fit`.
        wandb: As for `fit`.
        seed_everything: The seed.
        checkpoint_minutes: The longest time between two saves.
    """
    assert run_dir is not None  # It has been named after the config.
    folder = RunFolder(run_dir)
    with launch(TRAINER.complete(trainer), claim=folder) as device:
        teacher = Model(ckpt_path, device=device, resolution="keep")
        groups = {"model": model, "data": inherit_settings(data, teacher.record.data), "trainer": trainer}
        own = {"seed_everything": seed_everything, "checkpoint_minutes": checkpoint_minutes}
        run = TrainingRun(with_defaults(groups | {"wandb": wandb} | own), folder)
        with distributed.first_rank_first():
            if not folder.pool.exists() and (pool := pool_of(ckpt_path, run.data.root)):
                pool.copy_to(folder)
        split = SplitRecord(**teacher.record.split).holdout() if teacher.record.split else None
        run.scan(Pool.load(folder), earlier=split)
        if run.data.catalog.classes != teacher.classes:
            raise UserError(
                f"{ckpt_path} knows the classes {teacher.classes}, but the labels have "
                f"{run.data.catalog.classes}. Give the data that it was trained on."
            )
        _label_pool(teacher, run.data, folder)
        student = run.train(device)
        if student.finished and not distributed.broadcast(folder.distillation.exists()):
            models = {
                "teacher": teacher,
                "student": Model(folder.best, device=device, allow=run.method.network_classes()),
            }
            comparison = {name: _measure(each, run, device) for name, each in models.items()}
            if distributed.rank() == 0:
                write_json(folder.distillation, comparison)
    return DistillResult(student, read_json(folder.distillation) if folder.distillation.exists() else {})


def _label_pool(teacher: Model, data: SegmentationData, folder: RunFolder) -> None:
    """Let the teacher label each image without a full mask, once, and add those to the data."""
    catalog, identity = data.catalog, digest(*map(weights_digest, teacher.networks.values()))[:12]
    labels = folder.teacher_labels / identity
    if folder.has_begun() and not labels.exists():
        raise UserError(
            f"{folder} holds the student of another teacher, or no student. Give a new --run_dir."
        )
    labels.mkdir(parents=True, exist_ok=True)
    paths: Sequence[str] = [*catalog.unlabeled, *sorted(data.partly_labeled)]
    masks = {catalog.root / path: labels / f"{digest(path)}.png" for path in paths}
    share = list(masks)[distributed.rank() :: distributed.world_size()]
    waiting = [image for image in share if not masks[image].exists()]
    segmenter = Segmenter(list(teacher.networks.values()), teacher.inference, cached=True)
    images = read_ahead(waiting, lambda image: load(image, teacher.spec), skipped=[])
    for loaded in tqdm(
        images, desc="Labelling the pool", total=len(waiting), disable=not waiting, mininterval=1
    ):
        with torch.inference_mode(), hardware.autocast(teacher.device):
            predicted = segmenter(loaded.image[None].to(teacher.device), loaded.size).labels
        write_prediction(masks[loaded.path], predicted[0].cpu().numpy())
    distributed.barrier()
    decoder = MaskDecoder.of_indices(teacher.classes)
    samples = [Sample(path, catalog.root / path, masks[catalog.root / path], decoder) for path in paths]
    data.use_teachers_labels([sample for sample in samples if masks[sample.file].exists()])


def _measure(model: Model, run: TrainingRun, device: torch.device) -> JsonObject:
    data = copy.copy(run.data)
    data.spec, catalog = model.spec, data.catalog
    split = "test" if catalog.test else "val" if catalog.val else None
    trainer = run.settings["trainer"] | {"precision": None}  # Each model is scored as it would be used.
    scores = (
        score(StoredModel(model, cached=True), data, split, trainer=trainer, device=device) if split else {}
    )
    loaded, seconds = load(catalog.labeled[0].file, model.spec), []
    for _ in range(1 + TIMED_CALLS):
        started = time.perf_counter()
        model.segment(loaded.image[None], loaded.size)
        seconds.append(time.perf_counter() - started)
    weights = [each for network in model.networks.values() for each in network.state_dict().values()]
    return {
        "split": split,
        "miou": scores.get(f"{split}/miou"),
        "seconds": statistics.median(seconds[1:]),
        "megabytes": sum(each.nbytes for each in weights) / 1e6,
    }
