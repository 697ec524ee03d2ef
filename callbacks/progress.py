"""The progress bar, and the speed of training."""

import logging
import sys
import time

import psutil
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.utilities.types import STEP_OUTPUT

from semiseg.batch import Batch, LabeledBatch, WholeBatch
from semiseg.lightning_modules import Method

log = logging.getLogger(__name__)


class ProgressBar(TQDMProgressBar):
    """One bar for the whole run, which seldom refreshes when it goes to a file."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() else 50)

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: object) -> None:
        """Name the bar, since the run is one epoch."""
        super().on_train_epoch_start(trainer)
        self.train_progress_bar.set_description("Training")

    def get_metrics(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule
    ) -> dict[str, int | str | float | dict[str, float]]:
        """Leave out the logger's version number."""
        metrics = super().get_metrics(trainer, pl_module)
        metrics.pop("v_num", None)
        return metrics


class Progress(pl.Callback):
    """Logs learning rates, throughput, data wait and memory, and prints each validation's mIoU."""

    def __init__(self) -> None:
        self._follows_validation = False
        self._restart_clock()

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Start the clock."""
        self._restart_clock()

    def on_train_batch_start(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, batch: object, batch_idx: int
    ) -> None:
        """Count the wait for the batch, and its images."""
        waited = self._seconds_since_mark()
        if not self._follows_validation:  # That gap also holds the pictures and the checkpoint.
            self._waiting += waited
        self._follows_validation = False
        self._images += _image_count(batch)

    def on_train_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
    ) -> None:
        """Log whenever the method logs its losses."""
        assert isinstance(pl_module, Method)
        self._working += self._seconds_since_mark()
        ends_a_step = (batch_idx + 1) % trainer.accumulate_grad_batches == 0
        if not ends_a_step or not pl_module.is_logging_step(trainer.global_step):
            return
        seconds = self._waiting + self._working
        on_gpu = pl_module.device.type == "cuda"
        memory = torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
        rates = {f"lr/{group['name']}": group["lr"] for group in trainer.optimizers[0].param_groups}
        speed = {
            "speed/images_per_second": self._images * trainer.world_size / seconds,
            "speed/data_wait": self._waiting / seconds,
            "speed/memory_gb": memory / 2**30,
        }
        pl_module.log_at_step(rates | speed)
        self._restart_clock()

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Print each teacher's mIoU."""
        assert isinstance(pl_module, Method)
        if not trainer.sanity_checking:
            mious = [
                f"{key} {value:.4f}" for key, value in pl_module.scores.items() if key.startswith("val/miou")
            ]
            log.info(f"Step {trainer.global_step}: {', '.join(mious)}")
            self._follows_validation = True

    def _restart_clock(self) -> None:
        self._images, self._waiting, self._working = 0, 0.0, 0.0
        self._mark = time.perf_counter()

    def _seconds_since_mark(self) -> float:
        previous, self._mark = self._mark, time.perf_counter()
        return self._mark - previous


def _image_count(batch: object) -> int:
    if isinstance(batch, WholeBatch):
        return len(batch.labeled) + len(batch.unlabeled)
    if isinstance(batch, Batch):
        return len(batch.labeled.image) + len(batch.unlabeled.weak)
    assert isinstance(batch, LabeledBatch)
    return len(batch.labeled.image)
