"""The `validate` and `test` commands."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from rich.console import Console
from rich.table import Table
from rich.text import Text

from semiseg.datamodules.module import SegmentationData
from semiseg.errors import UserError
from semiseg.io.files import write_json
from semiseg.lightning_modules.evaluation import StoredModel
from semiseg.model import Model
from semiseg.runs.folder import read_settings
from semiseg.runtime import distributed
from semiseg.training.metrics import Scores
from semiseg.workflows.arguments import bare_flags
from semiseg.workflows.experiment import LightningParser, with_configs
from semiseg.workflows.launch import ranks
from semiseg.workflows.stored_data import inherit_settings, pool_of
from semiseg.workflows.trainers import make_trainer

TRAINER_OPTIONS = (
    *("accelerator", "devices", "num_nodes", "precision", "deterministic", "enable_progress_bar"),
    *("limit_val_batches", "limit_test_batches"),
)


def main(command: str, args: Sequence[str]) -> None:
    parser = LightningParser(prog=f"semiseg {command}", description="Score a checkpoint.")
    parser.add_argument(
        "--ckpt_path", required=True, help="The checkpoint. Its run's data settings are the defaults."
    )
    parser.add_argument("--network", default="best", help="best, ensemble, or a name such as cnn.")
    parser.add_argument(
        "--window", type=int | None, help="Sliding windows of this side; 0 for the whole image."
    )
    parser.add_argument("--output", type=str | None, help="Also write the scores to this JSON file.")
    parser.add_argument("--seed_everything", type=int, default=0, help="Scoring draws nothing at random.")
    parser.add_lightning_class_args(SegmentationData, "data")
    parser.add_lightning_class_args(pl.Trainer, "trainer")
    parser.add_argument(
        "-c", "--config", action="config", help="A config of `fit`, for its data and devices."
    )
    words, _ = with_configs(args, _scoring_settings)
    options = parser.instantiate(parser.parse_args(bare_flags(words, ["--data.download"])))
    split = "val" if command == "validate" else "test"
    with ranks(vars(options.trainer)) as device:
        model = Model(options.ckpt_path, "ensemble" if options.network == "best" else options.network, device)
        if options.window is not None:
            model.inference = replace(model.inference, window=options.window or None)
        inherit_settings(options.data, model.stored["data"], args)
        options.data.scan(pool_of(options.ckpt_path, options.data.root), spec=model.spec)
        if not getattr(options.data.catalog, split):
            raise UserError(f"Found no {split} set in {options.data.root}. Name one with --data.{split}.")
        scores = score(model, options.network, options.data, split, vars(options.trainer))
        if distributed.rank() == 0:
            print_scores(scores)
            if options.output:
                write_json(Path(options.output), scores)


def _scoring_settings(config: Path) -> str:
    settings = read_settings(config)
    trainer = {name: value for name, value in settings.get("trainer", {}).items() if name in TRAINER_OPTIONS}
    return json.dumps({"data": settings.get("data", {}), "trainer": trainer})


def score(
    model: Model,
    network: str,
    data: SegmentationData,
    split: str,
    options: Mapping[str, Any],
    cached: bool = False,
) -> Scores:
    kept = {name: options[name] for name in TRAINER_OPTIONS}
    trainer = make_trainer(kept | {"logger": False, "enable_checkpointing": False}, model.device)
    module = StoredModel(model, network, cached)
    (trainer.validate if split == "val" else trainer.test)(module, datamodule=data, verbose=False)
    return module.scores


def print_scores(scores: Mapping[str, Any]) -> None:
    splits = [split for split in ("val", "test") if f"{split}/miou" in scores]
    if not splits:
        return
    table = Table("class", *(f"{split} IoU" for split in splits))
    for kind in ("iou/", "miou"):
        prefix = f"{splits[-1]}/{kind}"
        for name in [key.removeprefix(prefix) for key in scores if key.startswith(prefix)]:
            values = [scores.get(f"{split}/{kind}{name}") for split in splits]
            title = name if kind == "iou/" else f"mIoU {name[1:]}"
            table.add_row(Text(title), *("-" if value is None else f"{value:.4f}" for value in values))
        table.add_section()
    Console().print(table)


def print_gains(control: Mapping[str, Any], run: Mapping[str, Any]) -> None:
    """What the unlabelled images changed, per class, on the test set or else the validation set."""
    split = "test" if "test/miou" in run else "val"
    if f"{split}/miou" not in run:
        return
    names = {key: key.split("/", 2)[2] for key in run if key.startswith(f"{split}/iou/")}
    table = Table(f"{split} IoU", "labels alone", "with unlabelled", "gain")
    for key, name in (names | {f"{split}/miou": "mIoU"}).items():
        if control[key] is not None and run[key] is not None:
            table.add_row(
                Text(name), f"{control[key]:.4f}", f"{run[key]:.4f}", f"{run[key] - control[key]:+.4f}"
            )
    Console().print(table)
