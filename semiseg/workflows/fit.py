"""The `fit` workflow."""

import copy
import logging
from dataclasses import replace

import torch

from semiseg.errors import UserError, first_few
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed
from semiseg.workflows.launch import launch
from semiseg.workflows.signature import NO_SETTINGS, Configs, PathLike, workflow
from semiseg.workflows.training_run import FitResult, TrainingRun
from semiseg.workflows.training_settings import (
    DataSettings,
    ModelSettings,
    TrainerSettings,
    WandbSettings,
    with_defaults,
)

log = logging.getLogger(__name__)


@workflow
def fit(
    config: Configs = (),
    *,
    data: DataSettings = NO_SETTINGS,
    run_dir: PathLike | None = None,
    model: ModelSettings = NO_SETTINGS,
    trainer: TrainerSettings = NO_SETTINGS,
    control: bool = False,
    labels_from: PathLike | None = None,
    init_from: PathLike | None = None,
    wandb: WandbSettings = NO_SETTINGS,
    seed_everything: int = 0,
    checkpoint_minutes: float = 10.0,
) -> FitResult:
    """Train a model, then score its best checkpoint. Run the same command to resume.

    Args:
        config: A YAML file or a bundled name, such as rml, cpu/rml or quickstart. Give several to
            combine them. By default, the recipe for this machine.
        data: root is the folder of images and labels. Also labeled, val, test, classes, batch_size,
            crop_size and more.
        run_dir: The run's folder. By default runs/CONFIG.
        model: The method's settings, such as lr, threshold or transformer.encoder.
        trainer: Lightning's settings, such as max_steps, devices or max_time.
        control: Then train again on the labels alone, and show what each class gained.
        labels_from: Also use the labels that were clicked or imported in that run.
        init_from: Start from this checkpoint's weights. Classes are matched by name, and may have grown.
        wandb: project turns on Weights & Biases. Also entity, name and group.
        seed_everything: The seed.
        checkpoint_minutes: The longest time between two saves.
    """
    assert run_dir is not None  # It has been named after the config.
    folder = RunFolder(run_dir)
    settings = with_defaults(
        {
            "model": model,
            "data": data,
            "trainer": trainer,
            "wandb": wandb,
            "seed_everything": seed_everything,
            "labels_from": labels_from,
            "checkpoint_minutes": checkpoint_minutes,
        }
    )
    if init_from:
        settings["init_from"] = init_from
    source = Pool.load_existing(RunFolder(labels_from)) if labels_from else None
    run = TrainingRun(settings, folder)
    with launch(settings["trainer"], claim=folder) as device:
        with distributed.first_rank_first():
            if source:
                _take_labels(source, folder)
        run.scan(Pool.load(folder))
        if control and not run.uses_pool:
            raise UserError(
                "--control compares with the labels alone, which is all that this run uses: "
                f"it has {len(run.data.catalog.unlabeled)} unlabelled images, the method "
                f"{type(run.method).__name__} and unlabeled_weight={run.method.unlabeled_weight}. "
                "Leave it out."
            )
        result = run.train(device)
        if control and result.finished:
            result = replace(result, control=_train_control(run, device))
    return result


def _take_labels(source: Pool, folder: RunFolder) -> None:
    """Copy another run's labels, unless this run has them all already."""
    if folder.pool.exists():
        # A mask's file is named after its content, so a corrected one is new too.
        new = [
            path
            for path, entry in source.entries.items()
            if entry.mask and not (folder.path / entry.mask).exists()
        ]
        points, copied = (
            path.read_bytes() if path.exists() else None for path in (source.run.points, folder.points)
        )
        new += [source.run.points.name] if points and points != copied else []
        if not new:
            return
        if folder.has_begun() or folder.query.exists():
            raise UserError(
                f"{source.run} has new labels since {folder} began: {first_few(new)}. Give a new "
                "--run_dir to train on them, or leave out --labels_from to go on with the earlier ones."
            )
    source.copy_to(folder)


def _train_control(run: TrainingRun, device: torch.device) -> FitResult:
    """Train the same network with the same seed, steps and labelled batches, and no unlabelled image."""
    log.info(f"Training the control, on the labels alone, in {run.folder.control}.")
    settings = copy.deepcopy(run.settings)
    settings["model"]["init_args"]["unlabeled_weight"] = 0.0
    control = TrainingRun(settings, run.folder.control, parent=run.folder)
    control.data = run.data
    control.set_acquisition(None)
    return control.train(device)
