"""Saving `last.ckpt` and `best.ckpt`: after validation, on a timer, and on a signal."""

import logging
import os
import signal
import time
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import Checkpoint, Timer
from pytorch_lightning.plugins.io import TorchCheckpointIO

from semiseg.errors import UserError
from semiseg.io.files import atomic_path
from semiseg.runtime.distributed import gathered

log = logging.getLogger(__name__)
STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]


def out_of_time(trainer: Any) -> bool:
    """Whether `max_time` cut the fit short on any rank, so that a later job will finish it."""
    timers = [callback for callback in trainer.callbacks if isinstance(callback, Timer)]
    expired = any((timer.time_remaining() or 0) < 0 for timer in timers)
    return any(gathered(expired)) and trainer.global_step < trainer.max_steps


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint only by one that is whole and finite."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        for name, value in checkpoint["state_dict"].items():
            if value.is_floating_point() and not value.isfinite().all():
                raise UserError(
                    f"{name} is no longer finite, so {path} was left as it was. Lower --model.lr."
                )
        # A time limit counts from the start of each job.
        checkpoint.get("callbacks", {}).pop(Timer.__qualname__, None)
        try:
            with atomic_path(Path(path)) as partial, partial.open("wb") as file:
                torch.save(checkpoint, file)
                file.flush()
                os.fsync(file.fileno())
        except (OSError, RuntimeError) as error:
            cause = error if isinstance(error, OSError) else error.__context__ or error
            raise UserError(
                f"Could not write {path}: {cause}. The previous checkpoint is whole. "
                "Free some disk space and run the same command again."
            ) from error


class Checkpoints(Checkpoint):
    """Keeps `last.ckpt` for resuming and `best.ckpt` for use, and stops all ranks when one is signalled.

    Args:
        folder: Where the two files go.
        every_minutes: The longest time between two saves of `last.ckpt`.
    """

    def __init__(self, folder: Path, every_minutes: float = 10.0) -> None:
        self.last, self.best = folder / "last.ckpt", folder / "best.ckpt"
        self.every_seconds = 60 * every_minutes
        self.best_miou = -1.0
        self._signal = 0
        self._host_group: Any = None

    def state_dict(self) -> dict[str, Any]:
        return {"best_miou": self.best_miou}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_miou = state_dict["best_miou"]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._saved_at = time.monotonic()
        if trainer.world_size > 1:
            self._host_group = dist.new_group(backend="gloo")  # to agree without waiting for the GPUs
        # These replace Lightning's handlers, which stop one rank alone or save in the middle of a step.
        # Lightning restores the earlier ones when the fit ends.
        for number in STOP_SIGNALS:
            signal.signal(number, self._note_signal)

    def _note_signal(self, received: int, frame: object) -> None:
        if received == self._signal == signal.SIGINT:  # a second Ctrl-C does not wait
            raise KeyboardInterrupt
        self._signal = received

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        parts = trainer.accumulate_grad_batches
        if (batch_idx + 1) % parts:
            return
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True  # makes Lightning validate, whatever the interval
        until_validation = -(batch_idx + 1) % trainer.val_check_batch if trainer.enable_validation else None
        # A run resumed from here would skip that validation, so the save waits for it.
        if until_validation is not None and (until_validation == 0 or trainer.should_stop):
            return
        # Validation cannot be interrupted, so little unsaved work goes into it.
        longest = min(60, self.every_seconds) if until_validation == parts else self.every_seconds
        self._save_last(trainer, due=time.monotonic() - self._saved_at >= longest)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        if pl_module.scores["val/miou"] > self.best_miou:
            self.best_miou = pl_module.scores["val/miou"]
            trainer.save_checkpoint(self.best, weights_only=True)
        self._save_last(trainer, due=True)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        if not trainer.enable_validation:
            trainer.save_checkpoint(self.best, weights_only=True)
            self._save_last(trainer, due=True)

    def _save_last(self, trainer: pl.Trainer, due: bool) -> None:
        flags = torch.tensor([due, self._signal])
        if trainer.world_size > 1:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group=self._host_group)
        if not flags.any():
            return
        trainer.save_checkpoint(self.last, weights_only=False)
        self._saved_at = time.monotonic()
        for logger in trainer.loggers:
            logger.save()
        if received := int(flags[1]):
            name = signal.Signals(received).name
            log.warning(f"Stopped by {name} and saved step {trainer.global_step}. The same command goes on.")
            raise SystemExit(128 + received)
