"""Saving `last.ckpt` and `best.ckpt`: after validation, on a timer, and on a signal."""

import os
import signal
import threading
import time
from pathlib import Path
from typing import cast

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import Checkpoint, Timer
from pytorch_lightning.plugins.io import TorchCheckpointIO
from pytorch_lightning.utilities.types import STEP_OUTPUT

from semiseg.errors import Interrupted, UserError
from semiseg.inference.checkpoint import with_only_networks
from semiseg.io.files import JsonObject, atomic_path
from semiseg.lightning_modules import Method
from semiseg.runs.folder import RunFolder
from semiseg.runtime.distributed import all_gather, stack_over_ranks
from semiseg.runtime.host_copy import HostCopy

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGUSR1", "SIGINT") if hasattr(signal, name)]
SECONDS_BEFORE_VALIDATION = 60
"""Validation cannot be interrupted, so at most this much unsaved work goes into it."""


def ran_out_of_time(trainer: pl.Trainer) -> bool:
    """Tell whether `max_time` cut the fit short on any rank, so that a later job will finish it."""
    callbacks: list[pl.Callback] = vars(trainer)["callbacks"]
    timers = [callback for callback in callbacks if isinstance(callback, Timer)]
    has_expired = any((timer.time_remaining() or 0) < 0 for timer in timers)
    return any(all_gather(has_expired)) and trainer.global_step < trainer.max_steps


class AtomicCheckpointIO(TorchCheckpointIO):
    """Replaces a checkpoint only by one that is whole and finite."""

    def save_checkpoint(
        self, checkpoint: JsonObject, path: str | Path, storage_options: object = None
    ) -> None:
        """Write beside the file, flush to the disk, and rename. The options name the networks to keep."""
        if storage_options is not None:
            checkpoint = with_only_networks(checkpoint, cast(list[str], storage_options))
        for name, value in checkpoint["state_dict"].items():
            if value.is_floating_point() and not value.isfinite().all():
                raise UserError(
                    f"{name} is no longer finite, so {path} was left as it was. Lower --model.lr."
                )
        # A time limit counts from the start of each job.
        checkpoint.get("callbacks", {}).pop(Timer.__qualname__, None)
        try:
            with atomic_path(Path(path)) as temporary, temporary.open("wb") as file:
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
        run: The run's folder.
        every_minutes: The longest time between two saves of `last.ckpt`.
        chooses: False keeps the latest weights as the best, whatever they score.
    """

    def __init__(self, run: RunFolder, every_minutes: float = 10.0, chooses: bool = True) -> None:
        self.chooses = chooses
        self.run = run
        self.every_seconds = 60 * every_minutes
        self.best_miou = -1.0
        self._received_signal = 0
        self._earlier_votes: HostCopy | None = None

    def state_dict(self) -> JsonObject:
        """Return the best score so far."""
        return {"best_miou": self.best_miou}

    def load_state_dict(self, state_dict: JsonObject) -> None:
        """Take up the best score so far."""
        self.best_miou = state_dict["best_miou"]

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Start the timer, and listen for signals."""
        self._saved_at = time.monotonic()
        # Lightning's own agreement on SIGTERM has nothing left to do, and waits for the device in every step.
        vars(trainer.fit_loop.epoch_loop)["_broadcast_sigterm_tensor"] = lambda: None
        self._listen_for_signals()

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
    ) -> None:
        """After a whole step, save if it is time to or a signal has come."""
        self._listen_for_signals()  # Compiling a GPU kernel installs handlers that swallow SIGUSR1.
        batches_done, accumulation = batch_idx + 1, trainer.accumulate_grad_batches
        if batches_done % accumulation:
            return
        if trainer.global_step >= trainer.max_steps:
            trainer.should_stop = True  # Makes Lightning validate, whatever the interval.
        longest_gap, is_last_chance = self.every_seconds, trainer.should_stop
        if trainer.enable_validation:
            batches_until_validation = -batches_done % trainer.val_check_batch  # type: ignore[operator]
            if batches_until_validation == 0 or trainer.should_stop:
                return  # A run resumed from here would skip that validation, so the save waits for it.
            if batches_until_validation == accumulation:
                longest_gap, is_last_chance = min(longest_gap, SECONDS_BEFORE_VALIDATION), True
        is_due = time.monotonic() - self._saved_at >= longest_gap
        self._save_last(trainer, is_due=is_due, can_wait_a_step=not is_last_chance)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Save, and keep the weights if they are the best so far, or as good."""
        assert isinstance(pl_module, Method)
        if trainer.sanity_checking:
            return
        if pl_module.val_miou >= self.best_miou or not self.chooses:
            self.best_miou = pl_module.val_miou
            self._save_best(trainer)
        self._save_last(trainer, is_due=True)

    def on_train_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Without validation, keep the last weights as the best."""
        if not trainer.enable_validation:
            self._save_best(trainer)
            self._save_last(trainer, is_due=True)

    def _save_best(self, trainer: pl.Trainer) -> None:
        method = cast(Method, trainer.lightning_module)
        kept = method.validated if len(method.validated) < len(method.teachers) else None
        trainer.save_checkpoint(self.run.best, weights_only=True, storage_options=kept)

    def _listen_for_signals(self) -> None:
        # These replace Lightning's handlers, which stop one rank alone or save in the middle of a step.
        # Lightning restores the earlier ones when the fit ends.
        if threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                signal.signal(number, self._note_signal)

    def _note_signal(self, number: int, frame: object) -> None:
        is_second_ctrl_c = number == signal.SIGINT and self._received_signal == signal.SIGINT
        if is_second_ctrl_c:
            raise KeyboardInterrupt
        self._received_signal = number

    def _agree(self, trainer: pl.Trainer, votes: list[int], can_wait_a_step: bool) -> list[int]:
        """Return the largest of each vote over the ranks. Those of the step before cost the GPU no pause."""
        if trainer.world_size == 1:
            return votes
        on_device = torch.tensor(votes).to(trainer.strategy.root_device, non_blocking=True)
        latest = HostCopy({"votes": stack_over_ranks(on_device)})
        counted = self._earlier_votes if can_wait_a_step else latest
        self._earlier_votes = latest
        return [0] * len(votes) if counted is None else counted.read()["votes"].amax(0).tolist()

    def _save_last(self, trainer: pl.Trainer, is_due: bool, can_wait_a_step: bool = False) -> None:
        is_due_anywhere, signal_anywhere = self._agree(
            trainer, [is_due, self._received_signal], can_wait_a_step
        )
        if not is_due_anywhere and not signal_anywhere:
            return
        self._earlier_votes = None
        trainer.save_checkpoint(self.run.last, weights_only=False)
        self._saved_at = time.monotonic()
        for logger in trainer.loggers:
            logger.save()
        if signal_anywhere:
            raise Interrupted(signal_anywhere, trainer.global_step)
