"""The progress bar, and the figures that are logged while training."""

import logging
import sys
import time
from typing import Any

import psutil
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import TQDMProgressBar

from semiseg.batch import Batch, WholeBatch

log = logging.getLogger(__name__)


class ProgressBar(TQDMProgressBar):
    """One bar for the whole run, which seldom refreshes when it goes to a file."""

    def __init__(self) -> None:
        super().__init__(refresh_rate=1 if sys.stdout.isatty() else 50)

    def on_train_epoch_start(self, trainer: pl.Trainer, *_: Any) -> None:
        super().on_train_epoch_start(trainer)
        self.train_progress_bar.set_description("Training")

    def get_metrics(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> dict[str, Any]:
        return {
            name: value for name, value in super().get_metrics(trainer, pl_module).items() if name != "v_num"
        }


class Progress(pl.Callback):
    """Logs losses, learning rates, throughput, data wait and memory, and each validation's scores."""

    _validated = False

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        self._images, self._waiting, self._working, self._mark = 0, 0.0, 0.0, time.perf_counter()

    def _lap(self) -> float:
        previous, self._mark = self._mark, time.perf_counter()
        return self._mark - previous

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        # The gap after a validation also holds the pictures and the checkpoint.
        self._waiting += self._lap() * (not self._validated)
        self._validated = False
        if isinstance(batch, WholeBatch):
            self._images += len(batch.labeled) + len(batch.pool)
        else:
            self._images += len(batch.labeled.image) + (
                len(batch.unlabeled.weak) if isinstance(batch, Batch) else 0
            )

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step = trainer.global_step
        due = step % max(1, trainer.log_every_n_steps) == 0 or step == trainer.max_steps
        if not due or (batch_idx + 1) % trainer.accumulate_grad_batches:
            self._working += self._lap()
            return
        metrics = pl_module.statistics.take_means()
        seconds = self._waiting + self._working + self._lap()
        on_gpu = pl_module.device.type == "cuda"
        metrics |= {f"lr/{group['name']}": group["lr"] for group in trainer.optimizers[0].param_groups}
        metrics |= {
            "speed/images_per_second": self._images * trainer.world_size / seconds,
            "speed/data_wait": self._waiting / seconds,
            "speed/memory_gb": (
                torch.cuda.max_memory_allocated() if on_gpu else psutil.Process().memory_info().rss
            )
            / 2**30,
        }
        pl_module.record(metrics)
        pl_module.log("loss", metrics["loss/total"], prog_bar=True, logger=False, batch_size=1)
        self.on_train_start(trainer, pl_module)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if not trainer.sanity_checking:
            pl_module.record(pl_module.scores)
            mious = [
                f"{name} {value:.4f}"
                for name, value in pl_module.scores.items()
                if name.startswith("val/miou")
            ]
            log.info(f"Step {trainer.global_step}: {', '.join(mious)}")
            self._validated = True
