"""Predicting, validating and testing, which methods in training share with stored models."""

from collections.abc import Mapping
from dataclasses import replace

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from semiseg import IGNORE
from semiseg.batch import Example
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import Segmenter
from semiseg.lightning_modules.user_batches import images_and_masks, images_of
from semiseg.model import Model
from semiseg.training.metrics import ConfusionMatrix, Scores, class_ious, mean_iou, miou_interval


class Evaluator(pl.LightningModule):
    """Scores each of `segmenters()` at the masks' own resolution, and predicts with the one named `best`.

    After a validation or test, `scores` holds the figures and `confusion` the best one's matrix.
    """

    spec: DataSpec
    confusion: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.scores: Scores = {}
        self.best = ""

    @property
    def val_miou(self) -> float:
        """The latest validation's mIoU."""
        return self.scores["val/miou"] or 0.0

    def segmenters(self) -> Mapping[str, Segmenter]:
        """Return what is scored, by name."""
        raise NotImplementedError

    def forward(self, images: Tensor) -> Tensor:
        """Return logits [B, C, H, W] for images [B, bands, H, W]: uint8, or floats from 0 to 1."""
        logits = self._predictor().logits(self.spec.prepare_batch(images))
        return F.interpolate(logits.float(), images.shape[-2:], mode="bilinear")

    def predict_step(self, batch: object, batch_idx: int, dataloader_idx: int = 0) -> Tensor | None:
        """Return class indices, uint8 [B, H, W]."""
        if _is_padding(batch):
            return None
        if isinstance(batch, Example):
            return self._predictor()(batch.image[None], batch.size).labels
        images = images_of(batch)
        return self._predictor()(self.spec.prepare_batch(images), images.shape[-2:]).labels

    def log_at_step(self, metrics: Mapping[str, float | None], step: int | None = None) -> None:
        """Log against the optimiser step, which survives a restart where Lightning's own count may not."""
        for logger in self.loggers:
            logger.log_metrics(_known(metrics), step=self.global_step if step is None else step)

    def on_validation_epoch_start(self) -> None:
        """Start a confusion matrix for each segmenter."""
        classes = len(self.spec.classes)
        self._matrices = {name: ConfusionMatrix(classes, self.device) for name in self.segmenters()}

    def validation_step(self, batch: object, batch_idx: int) -> dict[str, Tensor]:
        """Count a batch's pixels, and return each segmenter's labels [B, H, W]."""
        if _is_padding(batch):
            return {}
        if isinstance(batch, Example):
            assert batch.mask is not None
            images, masks = batch.image[None], batch.mask[None]
        else:
            images, masks = images_and_masks(batch, self.spec)
        predictions = {}
        with torch.compiler.set_stance("force_eager"):  # Every image size would compile again.
            for name, segmenter in self.segmenters().items():
                predictions[name] = segmenter(images, masks.shape[-2:]).labels
                truth = masks
                for index in batch.unknown_classes if isinstance(batch, Example) else ():
                    truth = truth.masked_fill(predictions[name] == index, IGNORE)
                self._matrices[name].add(predictions[name], truth)
        return predictions

    def on_validation_epoch_end(self) -> None:
        """Log the scores as `val/...`."""
        self._summarise("val")

    def on_test_epoch_start(self) -> None:
        """Start as validation does."""
        self.on_validation_epoch_start()

    def test_step(self, batch: object, batch_idx: int) -> dict[str, Tensor]:
        """Count as validation does."""
        return self.validation_step(batch, batch_idx)

    def on_test_epoch_end(self) -> None:
        """Log the scores as `test/...`."""
        self._summarise("test")

    @property
    def _datamodule(self) -> object:
        return getattr(self.trainer, "datamodule", None)

    def _predictor(self) -> Segmenter:
        return replace(self.segmenters()[self.best], cached=False)

    def _summarise(self, split: str) -> None:
        matrices = {name: matrix.total() for name, matrix in self._matrices.items()}
        mious = {name: mean_iou(matrix) for name, matrix in matrices.items()}
        is_fitting = self.trainer.state.fn == "fit"
        if is_fitting:  # Only a fit's validation chooses, so that no test set ever does.
            self.best = max(mious, key=lambda name: mious[name])
        self.confusion = matrices[self.best]
        self.scores = {f"{split}/miou": mious[self.best]}
        if split == "val" and getattr(self._datamodule, "validates_on_points", False):
            self.scores["val/miou_low"], self.scores["val/miou_high"] = miou_interval(self.confusion)
        if len(mious) > 1:
            self.scores |= {f"{split}/miou/{name}": miou for name, miou in mious.items()}
        for name, iou in zip(self.spec.classes, class_ious(self.confusion), strict=True):
            self.scores[f"{split}/iou/{name}"] = iou

        to_loggers = bool(self.loggers) and not is_fitting
        for key, value in _known(self.scores).items():
            self.log(key, value, prog_bar=key == f"{split}/miou", logger=to_loggers, sync_dist=True)
        if is_fitting and not self.trainer.sanity_checking:
            self.log_at_step(self.scores)


class StoredModel(Evaluator):
    """A checkpoint's networks.

    Args:
        model: The model, with every network that `network` needs.
        network: The one whose figures are the headline. With `best`, the others are scored too.
        cached: Use the encoders' feature cache.
    """

    def __init__(self, model: Model, network: str = "best", cached: bool = False) -> None:
        super().__init__()
        self.spec = model.spec
        self.networks = nn.ModuleDict(model.networks)
        self.best = model.record.best if network == "best" else network
        if network == "ensemble":
            members = {network: list(model.networks.values())}
        else:
            members = {name: [each] for name, each in model.networks.items()}
        self._segmenters = {name: Segmenter(each, model.inference, cached) for name, each in members.items()}

    def segmenters(self) -> Mapping[str, Segmenter]:
        """Return the ensemble, or each network alone."""
        return self._segmenters


def _is_padding(batch: object) -> bool:
    """Tell the empty items that even out the ranks' shares."""
    return isinstance(batch, list | tuple) and not batch


def _known(metrics: Mapping[str, float | None]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if value is not None}
