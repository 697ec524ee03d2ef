"""The groups of settings that `fit`, `rounds`, `validate` and `test` share."""

from typing import Annotated

import pytorch_lightning as pl

from semiseg.callbacks.wandb_run import Wandb
from semiseg.datamodules import SegmentationData
from semiseg.errors import UserError
from semiseg.io.files import JsonObject
from semiseg.io.parsing import Group, Settings
from semiseg.lightning_modules import Method

TRAINER = Group(
    "trainer",
    pl.Trainer,
    defaults={
        "log_every_n_steps": 10,
        "num_sanity_val_steps": 0,
        "enable_model_summary": False,
        "sync_batchnorm": True,
    },
)
MODEL = Group("model", Method, any_subclass=True)
DATA = Group("data", SegmentationData)
WANDB = Group("wandb", Wandb)

TrainerSettings = Annotated[Settings, TRAINER]
ModelSettings = Annotated[Settings, MODEL]
DataSettings = Annotated[Settings, DATA]
WandbSettings = Annotated[Settings, WANDB]


def with_defaults(settings: JsonObject) -> JsonObject:
    """Fill in the defaults of each group."""
    groups = (TRAINER, MODEL, DATA, WANDB)
    return settings | {group.name: group.complete(settings.get(group.name, {})) for group in groups}


def comparable(stored: JsonObject) -> JsonObject:
    """Give a run's stored settings the defaults of those that were added since it began."""
    try:
        return with_defaults(stored)
    except UserError:  # It names a class that is gone, which the comparison will show.
        return stored
