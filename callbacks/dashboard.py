"""Pictures of truth, predictions and pseudo-labels, in the run folder and in W&B."""

from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import pytorch_lightning as pl
from PIL import Image
from torch import Tensor

from semiseg.callbacks.wandb_run import log_overlays, log_table
from semiseg.datamodules.augment import resize_mask
from semiseg.io.files import atomic_path, write_json
from semiseg.io.images import overlay, to_rgb

SHOWN = 4
PANEL_WIDTH = 384


class _Panel(NamedTuple):
    image: np.ndarray
    masks: dict[str, np.ndarray]


class Dashboard(pl.Callback):
    """At each validation, writes `confusion.json`, and `validation.png` and `pseudo_labels.png`."""

    def __init__(self, run_dir: Path) -> None:
        self.run_dir = run_dir
        self._panels: list[_Panel] = []

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: Any,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        spacing = max(1, int(trainer.num_val_batches[0]) // SHOWN)
        if trainer.is_global_zero and batch and batch_idx % spacing == 0 and len(self._panels) < SHOWN:
            self._panels.append(
                _panel(batch.image, {"truth": batch.mask} | {f"by {n}": m for n, m in outputs.items()})
            )

    def on_validation_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        panels, self._panels = self._panels, []
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        best = f"by {pl_module.best}"
        pictures = {
            "validation": [_Panel(x, {"truth": m["truth"], "prediction": m[best]}) for x, m in panels]
        }
        if preview := pl_module.statistics.preview:
            pictures["pseudo_labels"] = [
                _panel(x, {"pseudo-labels": mask}) for x, mask in zip(*preview, strict=True)
            ]
        classes, counts = pl_module.spec.classes, pl_module.confusion.tolist()
        for name, shown in pictures.items():
            rows = [
                np.hstack([image, *(overlay(image, mask) for mask in masks.values())])
                for image, masks in shown
            ]
            with atomic_path(self.run_dir / "pictures" / f"{name}.png") as partial:
                Image.fromarray(np.vstack(rows)).save(partial, compress_level=1)
            log_overlays(trainer.loggers, f"pictures/{name}", shown, classes, trainer.global_step)
        write_json(
            self.run_dir / "confusion.json",
            {"step": trainer.global_step, "classes": classes, "counts": counts},
        )
        table = [[name, *row] for name, row in zip(classes, counts, strict=True)]
        columns = ["truth", *(f"as {name}" for name in classes)]
        log_table(trainer.loggers, "val/confusion", columns, table, trainer.global_step)


def _panel(image: Tensor, masks: dict[str, Tensor]) -> _Panel:
    height = min(2 * PANEL_WIDTH, max(1, PANEL_WIDTH * image.shape[1] // image.shape[2]))
    small = cv2.resize(
        to_rgb(image.permute(1, 2, 0).cpu().numpy()), (PANEL_WIDTH, height), interpolation=cv2.INTER_AREA
    )
    return _Panel(
        small, {name: resize_mask(mask.cpu().numpy(), (height, PANEL_WIDTH)) for name, mask in masks.items()}
    )
