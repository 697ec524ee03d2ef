"""The `validate` and `test` workflows."""

from pathlib import Path
from typing import Annotated

import torch

from semiseg.datamodules import SegmentationData
from semiseg.errors import UserError
from semiseg.io.files import JsonObject, write_json
from semiseg.io.parsing import Settings
from semiseg.lightning_modules.evaluation import StoredModel
from semiseg.model import Model
from semiseg.runtime import distributed
from semiseg.training.metrics import Scores
from semiseg.workflows.launch import launch
from semiseg.workflows.scored_images import scan_for_scoring
from semiseg.workflows.signature import NO_SETTINGS, Configs, PathLike, TakeFromConfig, workflow
from semiseg.workflows.stored_data import inherit_settings
from semiseg.workflows.trainer import make_trainer, trainer_arguments
from semiseg.workflows.training_settings import TRAINER, DataSettings, TrainerSettings

SCORING_SETTINGS = (
    "accelerator",
    "devices",
    "num_nodes",
    "precision",
    "deterministic",
    "enable_progress_bar",
    "limit_val_batches",
    "limit_test_batches",
)
"""The Trainer's settings that apply when nothing is trained."""


def _for_scoring(trainer: Settings) -> JsonObject:
    return {name: value for name, value in trainer.items() if name in SCORING_SETTINGS}


def _data_and_devices(config: JsonObject) -> JsonObject:
    return {"data": config.get("data", {}), "trainer": _for_scoring(config.get("trainer", {}))}


FitConfigs = Annotated[Configs, TakeFromConfig(_data_and_devices)]


@workflow
def validate(
    ckpt_path: PathLike,
    *,
    config: FitConfigs = (),
    data: DataSettings = NO_SETTINGS,
    network: str = "best",
    window: int | None = None,
    output: PathLike | None = None,
    trainer: TrainerSettings = NO_SETTINGS,
    seed_everything: int = 0,
) -> Scores:
    """Score a checkpoint on the validation set.

    Args:
        ckpt_path: The checkpoint.
        config: A config of `fit`, for its data and devices.
        data: The data, as for `fit`. The checkpoint's run gives the defaults.
        network: best, ensemble, or a name such as cnn.
        window: Sliding windows of this side, or 0 for the whole image. By default, as in the run.
        output: Also write the scores to this JSON file.
        trainer: accelerator, devices, num_nodes and precision.
        seed_everything: Has no effect, since scoring draws nothing at random.
    """
    return _evaluate(
        "val", ckpt_path, data=data, network=network, window=window, output=output, trainer=trainer
    )


@workflow
def test(
    ckpt_path: PathLike,
    *,
    config: FitConfigs = (),
    data: DataSettings = NO_SETTINGS,
    network: str = "best",
    window: int | None = None,
    output: PathLike | None = None,
    trainer: TrainerSettings = NO_SETTINGS,
    seed_everything: int = 0,
) -> Scores:
    """Score a checkpoint on the test set.

    Args:
        ckpt_path: The checkpoint.
        config: A config of `fit`, for its data and devices.
        data: The data, as for `fit`. The checkpoint's run gives the defaults.
        network: best, ensemble, or a name such as cnn.
        window: Sliding windows of this side, or 0 for the whole image. By default, as in the run.
        output: Also write the scores to this JSON file.
        trainer: accelerator, devices, num_nodes and precision.
        seed_everything: Has no effect, since scoring draws nothing at random.
    """
    return _evaluate(
        "test", ckpt_path, data=data, network=network, window=window, output=output, trainer=trainer
    )


def _evaluate(
    split: str,
    ckpt_path: PathLike,
    *,
    data: Settings,
    network: str,
    window: int | None,
    output: PathLike | None,
    trainer: Settings,
) -> Scores:
    with launch(TRAINER.complete(trainer)) as device:
        model = Model(ckpt_path, network="ensemble" if network == "best" else network, device=device)
        model.set_window(window)
        datamodule = SegmentationData(**inherit_settings(data, model.record.data))
        scan_for_scoring(datamodule, model, ckpt_path, split)
        if not getattr(datamodule.catalog, split):
            raise UserError(f"Found no {split} set in {datamodule.root}. Name one with --data.{split}.")
        scores = score(StoredModel(model, network), datamodule, split, trainer=trainer, device=device)
        if output and distributed.rank() == 0:
            write_json(Path(output).expanduser(), scores)
    return scores


def score(
    model: StoredModel, data: SegmentationData, split: str, *, trainer: Settings, device: torch.device
) -> Scores:
    """Score a model on the `val` or `test` set of data that has been scanned."""
    arguments = trainer_arguments(_for_scoring(trainer)) | {"logger": False, "enable_checkpointing": False}
    scorer = make_trainer(arguments, device)
    run = scorer.validate if split == "val" else scorer.test
    run(model, datamodule=data, verbose=False)
    return model.scores
