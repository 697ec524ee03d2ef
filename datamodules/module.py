"""The LightningDataModule."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from semiseg.batch import Views
from semiseg.datamodules.batches import Examples, TrainingBatches
from semiseg.datamodules.loaders import RemainingBatches, make_loader
from semiseg.datasets.catalog import Catalog, Sample, build_catalog
from semiseg.datasets.checks import Findings, inspect
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError, require_within
from semiseg.inference.spec import DataSpec
from semiseg.runs.pool import Pool
from semiseg.runtime.hardware import usable_cores

log = logging.getLogger(__name__)


@dataclass(eq=False)
class SegmentationData(DataSource, pl.LightningDataModule):
    """Labelled and unlabelled images, batched for whichever method trains on them.

    Args:
        batch_size: Labelled images per optimiser step, over all devices and accumulated batches.
        unlabeled_batch_size: Unlabelled images per step, likewise. By default `batch_size`.
        crop_size: The side of a training crop.
        scale_range: A crop's image is first rescaled by a factor from this range.
        flip: Mirror half of the crops. Turn it off when left and right are different classes.
        working_size: Resize all images by one factor, so that the larger labelled ones have about the
            area of a square of this side. It at most doubles them. By default they keep their size.
        num_workers: Loader processes per device. By default up to 8 beside a GPU, and none on a CPU.
        generate: Without a root, train on generated scenes.
    """

    batch_size: int = 8
    unlabeled_batch_size: int | None = None
    crop_size: int = 518
    scale_range: tuple[float, float] = (0.5, 2.0)
    flip: bool = True
    working_size: int | None = None
    num_workers: int | None = None
    generate: bool = False

    def __post_init__(self) -> None:
        pl.LightningDataModule.__init__(self)
        require_within(1, None, batch_size=self.batch_size, unlabeled_batch_size=self.unlabeled_batch_size)
        require_within(16, None, crop_size=self.crop_size, working_size=self.working_size)
        require_within(0, None, num_workers=self.num_workers)
        if not 0 < self.scale_range[0] <= self.scale_range[1]:
            raise UserError(
                f"scale_range={self.scale_range} is no range. Give two factors, such as [0.5, 2.0]."
            )
        self.seed = torch.initial_seed()
        self.pool: Pool | None = None

    def scan(
        self, pool: Pool | None = None, revealed: Collection[str] | None = None, spec: DataSpec | None = None
    ) -> None:
        """Find and check the data, and set `catalog` and `spec`.

        Args:
            pool: A run's record, whose returned labels are used too.
            revealed: Simulate labelling: hide all masks but the starting set's and these images'.
            spec: A trained model's, to be kept.
        """
        self.pool = pool
        self.catalog: Catalog = build_catalog(
            self,
            pool,
            simulate=revealed is not None,
            revealed=revealed or (),
            known_classes=spec.classes if spec else None,
        )
        self.findings: Findings = inspect(self.catalog)
        self.findings.raise_errors()
        for warning in self.findings.warnings:
            log.warning(warning)
        self.spec: DataSpec = spec or DataSpec(
            self.catalog.classes,
            self.findings.bands,
            [*self.findings.value_range] if self.findings.value_range else None,
            working_scale(self.findings.sizes, self.working_size),
            self.findings.image_pixels.sum(0).tolist(),
        )

        if self.spec.scale != 1:
            log.info(
                f"The network sees images at {self.spec.scale:.2f} times their size (data.working_size)."
            )

    def check_trainable(self, views: Views, parts: int) -> None:
        """Refuse what cannot be trained, with each batch split into `parts`."""
        if not self.catalog.labeled or not any(self.spec.class_pixels):
            raise UserError(
                f"Found no labelled image in {self.catalog.root}. Name them with --data.labeled, run "
                "`check` to see what was recognised, or run `select` to choose the first images to label."
            )
        for name, size in zip(("batch_size", "unlabeled_batch_size"), self._batch_sizes, strict=True):
            if size % parts:
                raise UserError(
                    f"data.{name}={size} is the global batch, and does not divide over {parts} devices times "
                    f"accumulated batches. Make it a multiple of {parts}, or use fewer devices."
                )
        if views.whole and not views.labeled_views and tuple(self.scale_range) != (1, 1):
            raise UserError(
                f"Cached features cannot be rescaled by {self.scale_range}. Set data.scale_range=[1,1], or "
                "encode rescaled views with model.labeled_views."
            )

    def source_settings(self) -> dict[str, Any]:
        settings = {field.name: getattr(self, field.name) for field in fields(DataSource)}
        return settings | {"root": str(self.catalog.root.resolve())}

    def setup(self, stage: str) -> None:
        if not hasattr(self, "catalog"):
            self.scan()

    def training_batches(
        self, views: Views, rank: int = 0, ranks: int = 1, accumulation: int = 1
    ) -> TrainingBatches:
        augmentation = self.crop_size, self.scale_range, self.flip, self.seed
        return TrainingBatches(
            self.catalog, self.spec, views, self._batch_sizes, *augmentation, rank, ranks, accumulation
        )

    def train_dataloader(self) -> DataLoader:
        trainer: Any = self.trainer
        parts = trainer.accumulate_grad_batches
        views = trainer.lightning_module.needed_views(trainer.max_steps)
        batches = self.training_batches(views, trainer.global_rank, trainer.world_size, parts)
        return self._loader(
            batches, sampler=RemainingBatches(trainer.global_step * parts, trainer.max_steps * parts)
        )

    def val_dataloader(self) -> DataLoader:
        return self._examples(self.catalog.val)

    def test_dataloader(self) -> DataLoader:
        return self._examples(self.catalog.test)

    @property
    def _batch_sizes(self) -> tuple[int, int]:
        return self.batch_size, self.unlabeled_batch_size or self.batch_size

    def _examples(self, samples: Sequence[Sample]) -> DataLoader:
        assert self.trainer is not None
        return self._loader(Examples(samples, self.spec, self.trainer.global_rank, self.trainer.world_size))

    def _loader(self, dataset: Dataset, **options: Any) -> DataLoader:
        assert self.trainer is not None
        on_gpu = self.trainer.strategy.root_device.type == "cuda"
        spare_cores = min(8, max(1, usable_cores() // self.trainer.num_devices - 1)) if on_gpu else 0
        return make_loader(
            dataset, spare_cores if self.num_workers is None else self.num_workers, on_gpu, **options
        )


def working_scale(sizes: Sequence[tuple[int, int]], working_size: int | None) -> float:
    if working_size is None or not sizes:
        return 1.0
    side = math.sqrt(np.percentile([height * width for height, width in sizes], 90))
    # In quarter octaves, so that a few more labels seldom change it and empty the feature cache.
    return min(2.0, 2 ** (round(4 * math.log2(working_size / side)) / 4))
