"""Pictures of truth, predictions and pseudo-labels, in the run folder and in W&B."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytorch_lightning as pl
from pytorch_lightning.utilities.types import STEP_OUTPUT
from torch import Tensor

from semiseg.batch import Example
from semiseg.callbacks.wandb_run import log_overlays, log_table
from semiseg.io.files import write_json
from semiseg.io.legend import with_legend
from semiseg.io.pictures import overlay, resize_mask, to_rgb, write_picture
from semiseg.lightning_modules import Method
from semiseg.runs.folder import RunFolder

SHOWN_IMAGES = 4
PANEL_WIDTH = 384


class _Panel(NamedTuple):
    image: np.ndarray
    masks: dict[str, np.ndarray]


class Dashboard(pl.Callback):
    """At each validation, writes `confusion.json`, `validation.png` and `pseudo_labels.png`."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self._panels: dict[str, list[_Panel]] = {}
        """By teacher, since the best one is known only when validation ends."""

    def on_validation_batch_end(
        self,
        trainer: pl.Trainer,
        pl_module: pl.LightningModule,
        outputs: STEP_OUTPUT,
        batch: object,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        """Keep a few evenly spaced images with their truth and predictions."""
        if not trainer.is_global_zero or not isinstance(batch, Example):
            return
        assert isinstance(outputs, Mapping) and batch.mask is not None
        spacing = max(1, int(trainer.num_val_batches[0]) // SHOWN_IMAGES)
        if batch_idx in range(0, SHOWN_IMAGES * spacing, spacing):
            for name, labels in outputs.items():
                panel = _panel(batch.image, {"truth": batch.mask, "prediction": labels[0]})
                self._panels.setdefault(name, []).append(panel)

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Write the pictures and the confusion matrix."""
        assert isinstance(pl_module, Method)
        panels, self._panels = self._panels, {}
        if trainer.sanity_checking or not trainer.is_global_zero:
            return
        classes, step = pl_module.spec.classes, trainer.global_step

        def publish(path: Path, shown: list[_Panel]) -> None:
            rows = [[image, *(overlay(image, mask) for mask in masks.values())] for image, masks in shown]
            present = {
                index
                for panel in shown
                for mask in panel.masks.values()
                for index in np.unique(mask).tolist()
            }
            caption = ", ".join(["image", *shown[0].masks])
            write_picture(
                path, with_legend(np.vstack([np.hstack(row) for row in rows]), classes, present, caption)
            )
            log_overlays(trainer.loggers, f"pictures/{path.stem}", shown, classes=classes, step=step)

        publish(self.run.validation_picture, panels[pl_module.best])
        if preview := pl_module.statistics.preview:
            shown = [_panel(image, {"pseudo-labels": mask}) for image, mask in zip(*preview, strict=True)]
            publish(self.run.pseudo_labels_picture, shown)

        counts = pl_module.confusion.tolist()
        write_json(self.run.confusion, {"step": step, "classes": classes, "counts": counts})
        log_table(
            trainer.loggers,
            "val/confusion",
            columns=["truth", *(f"as {name}" for name in classes)],
            rows=[[name, *row] for name, row in zip(classes, counts, strict=True)],
            step=step,
        )


def _panel(image: Tensor, masks: dict[str, Tensor]) -> _Panel:
    _, rows, columns = image.shape
    height = min(2 * PANEL_WIDTH, max(1, PANEL_WIDTH * rows // columns))
    rgb = to_rgb(image.permute(1, 2, 0).cpu().numpy())
    return _Panel(
        image=cv2.resize(rgb, (PANEL_WIDTH, height), interpolation=cv2.INTER_AREA),
        masks={name: resize_mask(mask.cpu().numpy(), (height, PANEL_WIDTH)) for name, mask in masks.items()},
    )
