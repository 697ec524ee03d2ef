"""The `fit` command."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger

from semiseg import distributed
from semiseg.callbacks import AtomicCheckpointIO, Checkpoints, Dashboard, Health, Progress
from semiseg.callbacks.checkpoints import out_of_time
from semiseg.callbacks.wandb_run import Wandb, closing_runs, log_results
from semiseg.checkpoint import network_weights, read_checkpoint
from semiseg.commands.evaluate import print_scores, score
from semiseg.commands.experiment import Experiment
from semiseg.commands.launch import ranks
from semiseg.commands.trainers import as_list, make_trainer
from semiseg.datamodules.module import SegmentationData
from semiseg.errors import UserError
from semiseg.files import read_json, write_json
from semiseg.lightning_modules import Method
from semiseg.model import Model
from semiseg.pool import Pool
from semiseg.results import curve_rows
from semiseg.run_folder import read_settings, refuse_changes, write_settings

log = logging.getLogger(__name__)
EPOCH_OPTIONS = ("max_epochs", "min_epochs", "min_steps", "limit_train_batches", "overfit_batches")


def main(command: str, args: Sequence[str]) -> None:
    experiment = Experiment(command, args)
    folder, labels_from = experiment.run_dir, experiment.config.labels_from
    if labels_from and not (Path(labels_from) / "pool.json").is_file():
        raise UserError(f"--labels_from {labels_from} holds no pool.json. Give the --run_dir of `import`.")
    with ranks(experiment.settings["trainer"], folder) as device:
        experiment.generate_data()
        fit = Fit(*experiment.fresh_parts(), experiment.settings, folder, device)
        with distributed.first_rank_first():
            if labels_from and not (folder / "pool.json").exists():
                Pool.load(labels_from).copy_to(folder)
            fit.data.scan(Pool.load(folder))
        fit.run()


def is_finished(folder: Path) -> bool:
    return (folder / "metrics.json").exists() and read_json(folder / "metrics.json")["finished"]


@dataclass
class Fit:
    """One training run in one folder, from wherever it stands. `data` must have been scanned."""

    method: Method
    data: SegmentationData
    trainer_options: dict[str, Any]
    wandb: Wandb
    settings: dict[str, Any]
    folder: Path
    device: torch.device
    parent: Path | None = None
    """The folder of the rounds that this fit is one of."""
    warm_start: Path | None = None

    def run(self) -> None:
        started = time.monotonic()
        checkpoints = Checkpoints(self.folder / "checkpoints", self.settings["checkpoint_minutes"])
        resuming, finished = distributed.gathered((checkpoints.last.exists(), is_finished(self.folder)))[0]
        hashes = self.data.catalog.fingerprints()
        if resuming or finished:
            self._refuse_changes(hashes)
        if finished:
            log.info(f"The run in {self.folder} has finished. Its results are in metrics.json.")
            return
        self._check()
        self._build(resuming)
        if distributed.rank() == 0:
            write_settings(self.folder / "config.yaml", self.settings | {"run_dir": str(self.folder)})
            write_json(self.folder / "splits.json", {"classes": self.data.catalog.classes, **hashes})
        trainer = self._trainer(checkpoints)
        if resuming:
            log.info(f"Resuming from step {read_checkpoint(checkpoints.last)['global_step']}.")
        with closing_runs(trainer.loggers):
            last = checkpoints.last if resuming else None
            trainer.fit(self.method, datamodule=self.data, ckpt_path=last, weights_only=True)
            metrics = self._results(trainer, checkpoints.best, hashes)
            if trainer.is_global_zero:
                self._publish(trainer, metrics)
                log.info(f"Done after {time.monotonic() - started:.0f} s. The model is {checkpoints.best}.")
        distributed.barrier()

    def _publish(self, trainer: pl.Trainer, metrics: dict[str, Any]) -> None:
        self.method.record(
            {name: value for name, value in metrics.items() if name.startswith(("test/", "images/"))}
        )
        for logger in trainer.loggers:
            logger.save()
        write_json(self.folder / "metrics.json", metrics)
        log_results(trainer.loggers, metrics, curve_rows(self.parent) if self.parent else [])
        print_scores(metrics)
        if not metrics["finished"]:
            log.warning(f"trainer.max_time ran out at step {trainer.global_step}. The same command goes on.")

    def _refuse_changes(self, hashes: dict[str, str]) -> None:
        stored = read_settings(self.folder / "config.yaml") | {
            "hash of": read_json(self.folder / "splits.json")
        }
        wanted = self.settings | {"hash of": {"classes": self.data.catalog.classes, **hashes}}
        remedy = (
            f"Undo the change, or give a new --run_dir (--labels_from {self.folder} keeps imported labels)."
        )
        if self.parent:
            remedy = f"Undo the change, or delete {self.folder} to train this round again."
        refuse_changes(stored, wanted, self.folder, remedy)

    def _check(self) -> None:
        options = self.trainer_options
        for name in EPOCH_OPTIONS:
            if options[name]:
                raise UserError(
                    f"trainer.{name}={options[name]} does not apply to a step budget. Use trainer.max_steps."
                )
        if options["max_steps"] < 1:
            raise UserError(
                f"trainer.max_steps={options['max_steps']}, but it sets the schedule. Give a positive number."
            )
        parts = distributed.world_size() * options["accumulate_grad_batches"]
        self.data.check_trainable(self.method.views, parts)
        if not self.data.catalog.unlabeled and self.method.views.strong:
            log.info("There is no unlabelled image, so training uses the labels alone.")

    def _build(self, resuming: bool) -> None:
        self.method.sync_batchnorm = self.trainer_options["sync_batchnorm"]
        for student in self.method.students.values() if resuming else ():
            student.weights = False  # the checkpoint has them, and this node may have no network
        with distributed.first_rank_first():
            self.method.build(self.data.spec)
        if self.warm_start and not resuming:
            previous = read_checkpoint(self.warm_start)
            if previous["semiseg"]["spec"]["classes"] != self.data.spec.classes:
                log.warning(f"The classes have changed since {self.warm_start}, so this round starts afresh.")
                return
            for name, network in [*self.method.students.items(), *self.method.teachers.items()]:
                network.load_state_dict(network_weights(previous, name))

    def _trainer(self, checkpoints: Checkpoints) -> pl.Trainer:
        options = dict(self.trainer_options)
        steps, interval = options["max_steps"], options["val_check_interval"] or 0.1
        if not isinstance(interval, int | float):
            raise UserError(
                f"trainer.val_check_interval={interval} must be a number of steps or a share of them."
            )
        every = min(steps, interval if isinstance(interval, int) else -int(-interval * steps // 1))
        loggers = [CSVLogger(self.folder, "logs"), *as_list(options["logger"])]
        if self.wandb.project and distributed.rank() == 0:
            loggers.append(self.wandb.logger(self.folder, self.settings, self.parent))
        watchers = [Progress(), Health(self.folder), Dashboard(self.folder), checkpoints]
        options |= {
            "default_root_dir": self.folder,
            "val_check_interval": every * options["accumulate_grad_batches"],
            "limit_val_batches": options["limit_val_batches"] if self.data.catalog.val else 0,
            "logger": loggers,
            "enable_checkpointing": True,
            "callbacks": [*as_list(options["callbacks"]), *watchers],
            "plugins": [*as_list(options["plugins"]), AtomicCheckpointIO()],
        }
        return make_trainer(options, self.device)

    def _results(self, trainer: pl.Trainer, best: Path, hashes: dict[str, str]) -> dict[str, Any]:
        if not best.exists():
            raise UserError(
                f"Training stopped at step {trainer.global_step}, with no model. Raise trainer.max_time."
            )
        catalog, checkpoint = self.data.catalog, read_checkpoint(best)
        metrics: dict[str, Any] = dict(checkpoint["semiseg"]["scores"])
        if metrics:
            metrics["val/miou_last"] = self.method.scores["val/miou"]
        finished = not out_of_time(trainer)
        if catalog.test:
            model = Model(best, "ensemble", self.device, allow=self.method.network_classes())
            metrics |= score(model, "best", self.data, "test", self.trainer_options, cached=True)
        sets: dict[str, Sequence[Any]] = {
            "labeled": catalog.labeled,
            "unlabeled": catalog.unlabeled,
            "val": catalog.val,
            "test": catalog.test,
        }
        return metrics | {
            "method": type(self.method).__name__,
            "network": checkpoint["semiseg"]["best"],
            "best_step": checkpoint["global_step"],
            "steps": trainer.global_step,
            "finished": finished,
            "evaluation": f"{self.method.inference}, absent classes skipped",
            "scale": self.data.spec.scale,
            **{f"images/{name}": len(images) for name, images in sets.items()},
            **{f"split/{name}": value for name, value in hashes.items()},
        }
