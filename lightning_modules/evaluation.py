"""Validation and testing, shared by methods in training and by stored models."""

from collections.abc import Mapping

import pytorch_lightning as pl
import torch
from torch import Tensor, nn

from semiseg.batch import Example
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import Segmenter
from semiseg.model import Model
from semiseg.training.metrics import Confusion, Scores, class_ious, mean_iou


class Evaluator(pl.LightningModule):
    """Scores each of `segmenters()` at the masks' own resolution.

    Afterwards `scores` holds the figures, and `confusion` the matrix of the one named `best`.
    """

    spec: DataSpec
    confusion: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.scores: Scores = {}
        self.best = ""

    def segmenters(self) -> Mapping[str, Segmenter]:
        raise NotImplementedError

    def choose_best(self, mious: Mapping[str, float]) -> str:
        return self.best

    def record(self, metrics: Mapping[str, float | None]) -> None:
        """Log against the optimiser step, which survives a restart where Lightning's own count may not."""
        known = {name: value for name, value in metrics.items() if value is not None}
        for logger in self.loggers:
            logger.log_metrics(known, step=self.global_step)

    def on_validation_epoch_start(self) -> None:
        self._counts = {name: Confusion(len(self.spec.classes), self.device) for name in self.segmenters()}

    def validation_step(self, example: Example | tuple[()], batch_idx: int) -> dict[str, Tensor]:
        predictions = {}
        if example:  # an empty one pads the shorter ranks
            with torch.compiler.set_stance("force_eager"):  # every image size would compile again
                for name, segmenter in self.segmenters().items():
                    predictions[name] = segmenter(example.image[None], example.mask.shape)[0][0]
                    self._counts[name].add(predictions[name], example.mask)
        return predictions

    def on_validation_epoch_end(self) -> None:
        self._summarise("val")

    def on_test_epoch_start(self) -> None:
        self.on_validation_epoch_start()

    def test_step(self, example: Example | tuple[()], batch_idx: int) -> dict[str, Tensor]:
        return self.validation_step(example, batch_idx)

    def on_test_epoch_end(self) -> None:
        self._summarise("test")

    def _summarise(self, split: str) -> None:
        matrices = {name: counts.total() for name, counts in self._counts.items()}
        mious = {name: mean_iou(matrix) for name, matrix in matrices.items()}
        self.best = self.choose_best(mious)
        self.confusion = matrices[self.best]
        self.scores = {f"{split}/miou": mious[self.best]}
        if len(mious) > 1:
            self.scores |= {f"{split}/miou/{name}": miou for name, miou in mious.items()}
        ious = zip(self.spec.classes, class_ious(self.confusion), strict=True)
        self.scores |= {f"{split}/iou/{name}": iou for name, iou in ious}
        self.log(f"{split}/miou", mious[self.best], prog_bar=True, logger=False, rank_zero_only=True)


class StoredModel(Evaluator):
    """A checkpoint's networks. `network` names the headline one; with `best`, the others are scored too."""

    def __init__(self, model: Model, network: str = "best", cached: bool = False) -> None:
        super().__init__()
        self.spec, self.inference, self.cached = model.spec, model.inference, cached
        self.networks = nn.ModuleDict(model.networks)
        self.best = model.stored["best"] if network == "best" else network
        self.members = {name: [member] for name, member in model.networks.items()}
        if network != "best":
            self.members = {
                network: list(model.networks.values()) if network == "ensemble" else self.members[network]
            }

    def segmenters(self) -> Mapping[str, Segmenter]:
        return {
            name: Segmenter(members, self.inference, self.cached) for name, members in self.members.items()
        }
