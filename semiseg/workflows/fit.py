"""The `fit` command."""

import copy
import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.cli import LightningArgumentParser
from pytorch_lightning.loggers import CSVLogger

from semiseg.callbacks import Acquisition, AtomicCheckpointIO, Checkpoints, Dashboard, Health, Progress
from semiseg.callbacks.checkpoints import out_of_time
from semiseg.callbacks.wandb_run import Wandb, closing_runs, log_results
from semiseg.datamodules.module import SegmentationData
from semiseg.errors import UserError
from semiseg.inference.checkpoint import network_weights, read_checkpoint
from semiseg.io.files import read_json, write_json
from semiseg.lightning_modules import Method
from semiseg.model import Model
from semiseg.runs.folder import refuse_changes, write_settings
from semiseg.runs.pool import Pool
from semiseg.runs.results import CONTROL, curve_rows
from semiseg.runtime import distributed
from semiseg.workflows.evaluate import print_gains, print_scores, score
from semiseg.workflows.experiment import Experiment
from semiseg.workflows.launch import ranks
from semiseg.workflows.trainers import as_list, make_trainer

log = logging.getLogger(__name__)
EPOCH_OPTIONS = ("max_epochs", "min_epochs", "min_steps", "limit_train_batches", "overfit_batches")


class FitExperiment(Experiment):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument(
            "--control",
            type=bool,
            default=False,
            help="Then train again on the labels alone, in RUN/control, and show what each class gained.",
        )

    def fit(self, folder: Path, device: torch.device) -> "Fit":
        # The control may be asked for later, so it is no setting of the run.
        settings = {name: value for name, value in self.settings.items() if name != "control"}
        return Fit(*self.fresh_parts(), settings, self.stored_settings, folder, device)


def main(command: str, args: Sequence[str]) -> None:
    experiment = FitExperiment(command, args)
    folder, labels_from = experiment.run_dir, experiment.config.labels_from
    if labels_from and not (Path(labels_from) / "pool.json").is_file():
        raise UserError(f"--labels_from {labels_from} holds no pool.json. Give the --run_dir of `import`.")
    with ranks(experiment.settings["trainer"], folder) as device:
        experiment.generate_data()
        fit = experiment.fit(folder, device)
        with distributed.first_rank_first():
            if labels_from and not (folder / "pool.json").exists():
                Pool.load(labels_from).copy_to(folder)
            fit.data.scan(Pool.load(folder))
        if experiment.config.control and not fit.uses_pool:
            raise UserError(
                "--control compares with the labels alone, which is all that this run uses: "
                f"it has {len(fit.data.catalog.unlabeled)} unlabelled images, the method "
                f"{type(fit.method).__name__} and unlabeled_weight={fit.method.unlabeled_weight}. "
                "Leave it out."
            )
        fit.run()
        if experiment.config.control and distributed.gathered(is_finished(folder))[0]:
            _run_control(experiment.fit(folder / CONTROL, device), fit.data)


def _run_control(control: "Fit", data: SegmentationData) -> None:
    """The same network, seed, steps and labelled batches, with no unlabelled image and no query."""
    log.info(f"The control, on the labels alone: {control.folder}")
    control.data, control.parent = data, control.folder.parent
    control.method.unlabeled_weight = 0.0
    control.settings = copy.deepcopy(control.settings)
    control.settings["model"]["init_args"]["unlabeled_weight"] = 0.0
    callbacks = as_list(control.trainer_options["callbacks"])
    control.trainer_options["callbacks"] = [each for each in callbacks if not isinstance(each, Acquisition)]
    control.run()
    if distributed.rank() == 0 and is_finished(control.folder):
        print_gains(*(read_json(folder / "metrics.json") for folder in (control.folder, control.parent)))
        log.info(f"The model that used unlabelled images is {control.parent / 'checkpoints/best.ckpt'}.")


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
    stored_settings: Callable[[Path], dict[str, Any]]
    folder: Path
    device: torch.device
    parent: Path | None = None
    """The folder of the rounds that this fit is one of, or of the run that it is the control of."""
    warm_start: Path | None = None

    @property
    def uses_pool(self) -> bool:
        return bool(self.data.catalog.unlabeled and self.method.views.strong and self.method.unlabeled_weight)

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
        stored = self.stored_settings(self.folder / "config.yaml") | {
            "hash of": read_json(self.folder / "splits.json")
        }
        wanted = self.settings | {"hash of": {"classes": self.data.catalog.classes, **hashes}}
        remedy = (
            f"Undo the change (--config {self.folder / 'config.yaml'} gives the run's own settings), or give "
            f"a new --run_dir (--labels_from {self.folder} keeps imported labels)."
        )
        if self.parent:
            remedy = f"Undo the change, or delete {self.folder} to train it again."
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
