"""One training run in one folder, from wherever it stands."""

import copy
import logging
import math
import time
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import pytorch_lightning as pl
import torch
from pytorch_lightning.loggers import CSVLogger

from semiseg.acquisition.query import QueryResult
from semiseg.callbacks import Acquisition, AtomicCheckpointIO, Checkpoints, Dashboard, Health, Progress
from semiseg.callbacks.checkpoints import ran_out_of_time
from semiseg.callbacks.wandb_run import finishing_runs, log_results
from semiseg.datamodules import SegmentationData
from semiseg.datasets.holdout import Holdout
from semiseg.datasets.scenes import write_scenes
from semiseg.datasets.split_record import SplitRecord, holdout_of
from semiseg.errors import UserError, first_few
from semiseg.inference.checkpoint import Checkpoint
from semiseg.io.files import JsonObject, write_json
from semiseg.lightning_modules.evaluation import StoredModel
from semiseg.model import Model
from semiseg.runs.folder import RunFolder, read_record
from semiseg.runs.pool import Pool
from semiseg.runs.results import curve_rows
from semiseg.runs.settings import read_settings, refuse_changes, write_settings
from semiseg.runtime import distributed
from semiseg.runtime.seeding import seed_generators
from semiseg.training.initialisation import initialise_from
from semiseg.workflows.evaluate import score
from semiseg.workflows.trainer import make_trainer, trainer_arguments
from semiseg.workflows.training_settings import DATA, MODEL, WANDB, comparable

DEFAULT_VALIDATION_SHARE = 0.1
EPOCH_SETTINGS = ("max_epochs", "min_epochs", "min_steps", "limit_train_batches", "overfit_batches")
"""A run's length is `max_steps`, so these are refused."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class FitResult:
    """A trained model and its scores."""

    run_dir: Path
    checkpoint: Path
    """The weights that validated best."""
    metrics: JsonObject
    """The content of `metrics.json`, such as `val/miou` and `test/miou`."""
    query: QueryResult | None = None
    """The images that an `Acquisition` callback chose."""
    control: FitResult | None = None
    """With `control`, the same training on the labels alone."""

    @classmethod
    def read(cls, run: RunFolder, query: QueryResult | None = None) -> FitResult:
        """Read the result that a run's folder holds."""
        return cls(run_dir=run.path, checkpoint=run.best, metrics=run.read_metrics(), query=query)

    @property
    def finished(self) -> bool:
        """False if `trainer.max_time` ran out first. The same call then resumes."""
        return bool(self.metrics["finished"])


class TrainingRun:
    """Makes a run's method and data from its settings. `scan` comes first, and then `train`.

    Args:
        settings: The complete settings, as `config.yaml` will hold them.
        folder: The run's folder.
        parent: The folder of the rounds that this run is one of, or of the run that it is the control of.
    """

    def __init__(self, settings: JsonObject, folder: RunFolder, parent: RunFolder | None = None) -> None:
        self.settings, self.folder, self.parent = settings, folder, parent
        seed_generators(settings["seed_everything"])
        self.method = MODEL.instantiate(settings["model"])
        self.data = DATA.instantiate(settings["data"])
        self.wandb = WANDB.instantiate(settings["wandb"])
        self.trainer_arguments = trainer_arguments(settings["trainer"])

    @property
    def uses_pool(self) -> bool:
        """Whether unlabelled images take part in training."""
        views = self.method.needed_views(self.trainer_arguments["max_steps"])
        return self.data.pool_size > 0 and views.strong > 0

    def set_acquisition(self, acquisition: Acquisition | None) -> None:
        """End in this query, or in none, whatever the settings say."""
        others = [each for each in self.trainer_arguments["callbacks"] if not isinstance(each, Acquisition)]
        self.trainer_arguments["callbacks"] = [*others, acquisition] if acquisition else others

    def scan(
        self, pool: Pool, revealed: Collection[str] | None = None, earlier: Holdout | None = None
    ) -> None:
        """Find and check the data, after generating it if the settings ask for that.

        An automatic split continues this run's own, or else that of the latest round, or else `earlier`.
        """
        rounds = list(self.parent.rounds().values()) if self.parent else []
        holdouts = (holdout_of(each) for each in (self.folder, *reversed(rounds)))
        with distributed.first_rank_first():
            if self.data.root is None and self.data.generate:
                scenes = (self.parent or self.folder).scenes
                if not (scenes / "classes.txt").exists():
                    write_scenes(scenes)
                self.data.root = str(scenes)
            self.data.scan(pool, revealed=revealed, earlier=next(filter(None, holdouts), earlier))

    def train(self, device: torch.device, warm_start: RunFolder | None = None) -> FitResult:
        """Start or resume training, and score the best checkpoint. A finished run changes nothing."""
        started, folder = time.monotonic(), self.folder
        is_resuming, is_finished = distributed.broadcast((folder.last.exists(), folder.is_finished()))
        splits = {"classes": self.data.catalog.classes, **self.data.catalog.hashes()}
        if self.folder.teacher_labels.exists() and self.data.taught is None:
            raise UserError(
                f"{folder} is a student's run. Go on with `semiseg distill`, or give a new --run_dir."
            )
        if is_resuming or is_finished:
            self._refuse_changes(splits)
        if is_finished:
            log.info(f"The run in {folder} has finished. Its results are in metrics.json.")
            return self._result()
        self._check()
        self._build(is_resuming, warm_start)
        if distributed.rank() == 0:
            write_settings(folder.config, self.settings | {"run_dir": str(folder)})
            write_json(folder.images, self.data.split_record.to_dict())
            write_json(folder.splits, splits)
        trainer = self._make_trainer(device)
        if is_resuming:
            log.info(f"Resuming from step {Checkpoint.read(folder.last).step}.")
        with finishing_runs(trainer.loggers):
            last = folder.last if is_resuming else None
            trainer.fit(self.method, datamodule=self.data, ckpt_path=last, weights_only=True)
            metrics = self._metrics(trainer, device, splits)
            if trainer.is_global_zero:
                self._publish(trainer, metrics)
                log.info(f"Done after {time.monotonic() - started:.0f} s.")
        distributed.barrier()
        return self._result()

    def _result(self) -> FitResult:
        query = None
        for callback in self.trainer_arguments["callbacks"]:
            if isinstance(callback, Acquisition) and self.data.pool and self.folder.is_finished():
                query = callback.query.result(self.data.pool, self.folder)
        return FitResult.read(self.folder, query)

    def _refuse_changes(self, splits: JsonObject) -> None:
        folder = self.folder
        remedy = (
            f"Undo the change (--config {folder.config} gives the run's own settings), or give "
            f"a new --run_dir (--labels_from {folder} keeps imported labels)."
        )
        if self.parent:
            remedy = f"Undo the change, or delete {folder} to train it again."
        stored_splits, record = read_record(folder.splits), SplitRecord.read(folder)
        if record is None and stored_splits["unlabeled"] != splits["unlabeled"]:
            # Release 0.1.0 read fewer formats, and took some masks for images.
            log.warning(f"The pool differs from the one that {folder} began with.")
            stored_splits["unlabeled"] = splits["unlabeled"]
        refuse_changes(
            stored=comparable(read_settings(folder.config)) | {"hash of": stored_splits},
            wanted=self.settings | {"hash of": splits},
            folder=folder.path,
            remedy=remedy,
        )
        if record and (replaced := self.data.split_record.replaced_since(record)):
            raise UserError(
                f"Images have changed since {folder} began, such as {first_few(replaced)}.\n{remedy}"
            )

    def _check(self) -> None:
        arguments = self.trainer_arguments
        for name in EPOCH_SETTINGS:
            if arguments[name]:
                raise UserError(
                    f"trainer.{name}={arguments[name]} does not apply to a step budget. "
                    "Use trainer.max_steps."
                )
        if arguments["max_steps"] < 1:
            raise UserError(
                f"trainer.max_steps={arguments['max_steps']}, but it sets the schedule. "
                "Give a positive number."
            )
        views = self.method.needed_views(arguments["max_steps"])
        self.data.check_trainable(
            views, parts=distributed.world_size() * arguments["accumulate_grad_batches"]
        )
        if views.strong and not self.data.pool_size:
            log.info("There is no unlabelled image, so training uses the labels alone.")
        pool_size, used = (
            self.data.pool_size,
            self.data.pool_images_used(views, arguments["max_steps"]),
        )
        if views.strong and used < pool_size:
            log.info(
                f"Training uses {used:,} of the {pool_size:,} unlabelled images. More steps would use more."
            )
        if self.data.catalog.val and not self.data.can_choose_checkpoint():
            log.info("The validation set is too small to choose a checkpoint, so the last weights are kept.")

    def _build(self, is_resuming: bool, warm_start: RunFolder | None) -> None:
        self.method.sync_batchnorm = self.trainer_arguments["sync_batchnorm"]
        if is_resuming:
            self.data.spec = Checkpoint.read(
                self.folder.last
            ).record.spec  # Its weights expect that range and scale.
            for student in self.method.students.values():
                student.weights = False  # The checkpoint has them, and this node may have no network.
        with distributed.first_rank_first():
            self.method.build(self.data.spec)
        if (initial := self.settings.get("init_from")) and not is_resuming:
            initialise_from(
                Path(initial), [self.method.students, self.method.teachers], self.data.spec.classes
            )
        if warm_start is None or is_resuming:
            return
        previous = Checkpoint.read(warm_start.best)
        if previous.record.spec.classes != self.data.spec.classes:
            log.warning(f"The classes have changed since {warm_start}, so this round starts afresh.")
            return
        for name, network in [*self.method.students.items(), *self.method.teachers.items()]:
            source = previous if name in previous.record.networks else Checkpoint.read(warm_start.last)
            network.load_state_dict(source.network_weights(name))

    def _make_trainer(self, device: torch.device) -> pl.Trainer:
        arguments, folder = self.trainer_arguments, self.folder
        loggers = [CSVLogger(save_dir=folder.path, name=folder.logs.name), *arguments["logger"]]
        if self.wandb.project and distributed.rank() == 0:
            loggers.append(self.wandb.logger(folder, self.settings, self.parent))
        checkpoints = Checkpoints(
            folder,
            every_minutes=self.settings["checkpoint_minutes"],
            chooses=self.data.can_choose_checkpoint(),
        )
        ours = {
            "default_root_dir": folder.path,
            "val_check_interval": self._steps_between_validations() * arguments["accumulate_grad_batches"],
            "limit_val_batches": arguments["limit_val_batches"] if self.data.catalog.val else 0,
            "logger": loggers,
            "enable_checkpointing": True,
            "callbacks": [
                *arguments["callbacks"],
                Progress(),
                Health(folder),
                Dashboard(folder),
                checkpoints,
            ],
            "plugins": [*arguments["plugins"], AtomicCheckpointIO()],
        }
        return make_trainer(arguments | ours, device)

    def _steps_between_validations(self) -> int:
        max_steps = self.trainer_arguments["max_steps"]
        interval = self.trainer_arguments["val_check_interval"] or DEFAULT_VALIDATION_SHARE
        if isinstance(interval, float):
            interval = math.ceil(interval * max_steps)
        if not isinstance(interval, int):
            raise UserError(
                f"trainer.val_check_interval={interval} must be a number of steps or a share of them."
            )
        return min(interval, max_steps)

    def _metrics(self, trainer: pl.Trainer, device: torch.device, splits: JsonObject) -> JsonObject:
        if not self.folder.best.exists():
            raise UserError(
                f"Training stopped at step {trainer.global_step}, with no model. Raise trainer.max_time."
            )
        catalog, best = self.data.catalog, Checkpoint.read(self.folder.best)
        metrics: JsonObject = dict(best.record.scores)
        if metrics:
            metrics["val/miou_last"] = self.method.val_miou
            metrics |= self._on_first_rounds_images(device)
        finished = not ran_out_of_time(trainer)
        if catalog.test:
            at_best = at_last = self._score(self.folder.best, self.data, "test", device)
            if best.step != trainer.global_step:
                at_last = self._score(self.folder.last, self.data, "test", device)
            metrics |= at_best
            for key in at_last:
                if key.startswith("test/miou"):
                    metrics[key.replace("test/miou", "test/miou_last")] = at_last[key]
        views = self.method.needed_views(trainer.max_steps)
        sets = ("labeled", "unlabeled", "val", "test")
        return metrics | {
            "method": type(self.method).__name__,
            "network": best.record.best,
            "best_step": best.step,
            "steps": trainer.global_step,
            "finished": finished,
            "evaluation": f"{self.method.inference}, absent classes skipped",
            "scale": self.data.spec.scale,
            **{f"images/{name}": len(getattr(catalog, name)) for name in sets},
            "images/unlabeled_used": self.data.pool_images_used(views, trainer.global_step),
            **{f"split/{name}": splits[name] for name in sets},
        }

    def _on_first_rounds_images(self, device: torch.device) -> JsonObject:
        """Validation grows with the labels, so rounds are compared on the images that the first one had."""
        rounds = self.parent.rounds().values() if self.parent else []
        first = next((record for record in map(SplitRecord.read, rounds) if record and record.val), None)
        common = [sample for sample in self.data.catalog.val if first and sample.path in first.val]
        if len(common) in (0, len(self.data.catalog.val)):
            return {}
        data = copy.copy(self.data)
        data.catalog = replace(data.catalog, val=common)
        return {"val/miou_common": self._score(self.folder.best, data, "val", device)["val/miou"]}

    def _score(
        self, checkpoint: Path, data: SegmentationData, split: str, device: torch.device
    ) -> JsonObject:
        names = self.method.validated
        network = "ensemble" if len(names) > 1 else names[0]
        model = Model(checkpoint, network, device, allow=self.method.network_classes())
        stored = StoredModel(model, cached=True)
        return dict(score(stored, data, split, trainer=self.settings["trainer"], device=device))

    def _publish(self, trainer: pl.Trainer, metrics: JsonObject) -> None:
        self.method.log_at_step(
            {key: metrics[key] for key in metrics if key.startswith(("test/", "images/"))}
        )
        for logger in trainer.loggers:
            logger.save()
        write_json(self.folder.metrics, metrics)
        log_results(trainer.loggers, metrics, curve=curve_rows(self.parent) if self.parent else [])
        if not metrics["finished"]:
            log.warning(f"trainer.max_time ran out at step {trainer.global_step}.")
