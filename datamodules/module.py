"""The LightningDataModule."""

import logging
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Protocol, cast

import numpy as np
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, Dataset

from semiseg.batch import Views
from semiseg.datamodules.batches import TrainingBatches
from semiseg.datamodules.examples import Examples
from semiseg.datamodules.loaders import InOrder, make_loader
from semiseg.datasets.catalog import Catalog, build_catalog
from semiseg.datasets.checks import inspect_files
from semiseg.datasets.holdout import Holdout
from semiseg.datasets.points import PointLabel
from semiseg.datasets.resolution import working_scale
from semiseg.datasets.samples import Sample
from semiseg.datasets.source import DataSource, ScaledSource
from semiseg.datasets.split_record import SplitRecord
from semiseg.errors import UserError, require_within
from semiseg.inference.resolution import describe_sizes
from semiseg.inference.spec import DataSpec
from semiseg.io.files import JsonObject
from semiseg.io.parsing import to_plain
from semiseg.runs.pool import Pool
from semiseg.runtime.process import cores_of_rank

MOST_WORKERS = 8
TRUE_PER_TAUGHT = 0.25
"""A student sees a true label at least this often for each of its teacher's."""
FEWEST_TO_CHOOSE = 5
"""Validation images, or megapixels of larger ones."""
log = logging.getLogger(__name__)


class _AsksForViews(Protocol):
    def needed_views(self, max_steps: int) -> Views: ...


@dataclass(eq=False)
class SegmentationData(ScaledSource, pl.LightningDataModule):
    """Labelled and unlabelled images, batched for whichever method trains on them.

    Args:
        batch_size: Labelled images per optimiser step, over all devices and accumulated batches.
        unlabeled_batch_size: Unlabelled images per step, likewise. By default `batch_size`.
        crop_size: The side of a training crop.
        scale_range: A crop's image is first rescaled by a factor from this range.
        flip: Mirror half of the crops. Turn it off when left and right are different classes.
        num_workers: Loader processes per device. By default up to 8 beside a GPU, and none on a CPU.
        generate: Without a root, train on generated scenes.
        cache_gb: Keep the decoded training images on disk, if they all fit in this size. 0 turns that off.
    """

    batch_size: int = 8
    unlabeled_batch_size: int | None = None
    crop_size: int = 518
    scale_range: tuple[float, float] = (0.5, 2.0)
    flip: bool = True
    num_workers: int | None = None
    generate: bool = False
    cache_gb: float = 20.0

    def __post_init__(self) -> None:
        super().__post_init__()
        pl.LightningDataModule.__init__(self)
        require_within(1, None, batch_size=self.batch_size, unlabeled_batch_size=self.unlabeled_batch_size)
        require_within(16, None, crop_size=self.crop_size)
        require_within(0, None, num_workers=self.num_workers, cache_gb=self.cache_gb)
        smallest, largest = self.scale_range
        if not 0 < smallest <= largest:
            raise UserError(
                f"scale_range={self.scale_range} is not a range. Give two factors, such as [0.5, 2.0]."
            )
        self.seed = torch.initial_seed()
        self.pool: Pool | None = None
        self.taught: list[Sample] | None = None
        """Images that another model has labelled, for a student."""

    def scan(
        self,
        pool: Pool | None = None,
        *,
        revealed: Collection[str] | None = None,
        spec: DataSpec | None = None,
        for_training: bool = True,
        earlier: Holdout | None = None,
    ) -> None:
        """Find and check the data, and set `catalog` and `spec`.

        Args:
            pool: A run's record, whose imported labels are used too.
            revealed: Simulate labelling: hide all masks but the starting set's and these images'.
            spec: A trained model's, to be kept.
            for_training: False when a model is only scored, which needs no training set.
            earlier: An automatic split whose images keep their sides.
        """
        self.pool = pool
        self.catalog: Catalog = build_catalog(
            self,
            pool,
            revealed=revealed,
            model_classes=spec.classes if spec else None,
            for_training=for_training,
            earlier=earlier,
        )
        self.findings = inspect_files(self.catalog)
        self.findings.raise_errors()
        for warning in self.findings.warnings:
            log.warning(warning)
        self.split_record = SplitRecord.of(self.catalog, self.findings)
        scale, reason = working_scale(
            self.findings.sizes, self.working_size, self.findings.widths, self.min_width
        )
        sides, aspect = describe_sizes(self.findings.sizes)
        self.spec: DataSpec = spec or DataSpec(
            classes=self.catalog.classes,
            bands=self.findings.bands,
            value_range=self.findings.value_range,
            scale=scale,
            class_pixels=self.findings.training_pixels,
            sides=sides,
            aspect=aspect,
        )
        if spec is None and (scale != 1 or "min_width" in reason):
            log.info(f"The network sees images at {scale:.2f} times their size ({reason}).")

    @property
    def partly_labeled(self) -> set[str]:
        """The training images with points or scribbles, whose other pixels are unlabelled data."""
        return self.findings.partly_labeled

    @property
    def pool_size(self) -> int:
        """How many images have pixels to learn from without a label."""
        return len(self.catalog.unlabeled) + len(self.partly_labeled)

    @property
    def validates_on_points(self) -> bool:
        """Whether the validation labels are all single points."""
        return bool(self.catalog.val) and all(isinstance(each.label, PointLabel) for each in self.catalog.val)

    def use_teachers_labels(self, samples: list[Sample]) -> None:
        """Train on a model's labels too. They take the place of points and scribbles."""
        self.taught = samples
        if (
            self.partly_labeled
        ):  # Points are chosen for being unusual, so they cannot say how common a class is.
            masks = (sample.read_mask() for sample in samples[:: 1 + len(samples) // 64])
            pixels = sum(np.bincount(mask.ravel(), minlength=256) for mask in masks)
            self.spec.class_pixels = np.asarray(pixels)[: len(self.spec.classes)].tolist()

    def can_choose_checkpoint(self) -> bool:
        """Tell whether the validation set is large enough that its best score is more than luck."""
        pixels = self.findings.val_pixels
        is_large = len(self.catalog.val) >= FEWEST_TO_CHOOSE or sum(pixels) >= FEWEST_TO_CHOOSE * 2**20
        return is_large and not self.validates_on_points and sum(count > 0 for count in pixels) > 1

    def pool_images_used(self, views: Views, max_steps: int) -> int:
        """Count the unlabelled images that a run of this length sees."""
        if self.taught:
            return min(len(self.taught), len(self.catalog.unlabeled), max_steps * self.batch_size)
        draws = (
            max(0, max_steps - views.start) * (self.unlabeled_batch_size or self.batch_size)
            if views.strong
            else 0
        )
        return min(self.pool_size, draws, views.pool_size or draws)

    def check_trainable(self, views: Views, parts: int) -> None:
        """Refuse what cannot be trained, with each batch split into `parts`."""
        if not any(self.findings.training_pixels):
            raise UserError(
                f"Found no labelled image in {self.catalog.root}. Name them with --data.labeled, run "
                "`check` to see what was recognised, or run `label` to make the first labels."
            )
        if message := self.findings.too_few_classes(self.catalog.classes):
            raise UserError(message)
        for name in ("batch_size", "unlabeled_batch_size"):
            size = getattr(self, name) or self.batch_size
            if size % parts:
                raise UserError(
                    f"data.{name}={size} is the global batch, and does not divide over {parts} devices times "
                    f"accumulated batches. Make it a multiple of {parts}, or use fewer devices."
                )
        per_part = (self.unlabeled_batch_size or self.batch_size) // parts
        if per_part == 1 and views.strong and views.cutmix and self.pool_size:
            log.warning(
                "Each device gets one unlabelled image at a time, so CutMix has nothing to mix it with. "
                f"Set data.unlabeled_batch_size={2 * parts}."
            )
        rescales = tuple(self.scale_range) != (1, 1)
        if views.whole and rescales and not views.labeled_views:
            raise UserError(
                f"Cached features cannot be rescaled by {self.scale_range}. Set data.scale_range=[1,1], or "
                "set the model's labeled_views to encode rescaled views."
            )

    def source_settings(self) -> JsonObject:
        """Return the settings that say how the data was read, for a checkpoint."""
        settings = {field.name: to_plain(getattr(self, field.name)) for field in fields(DataSource)}
        return settings | {"root": str(self.catalog.root.resolve())}

    def setup(self, stage: str) -> None:
        """Scan the data, unless that has been done. A model that is built already keeps its classes."""
        if not hasattr(self, "catalog"):
            model = self.trainer.lightning_module if self.trainer else None
            self.scan(spec=getattr(model, "spec", None))

    def training_batches(
        self, views: Views, *, rank: int = 0, ranks: int = 1, accumulation: int = 1
    ) -> TrainingBatches:
        """Return one rank's batches for a method that needs these views."""
        catalog = self.catalog
        if self.taught:
            true = [sample for sample in catalog.labeled if sample.path not in self.partly_labeled]
            repeats = max(1, round(TRUE_PER_TAUGHT * len(self.taught) / max(1, len(true))))
            catalog = replace(catalog, labeled=[*true * repeats, *self.taught])
        return TrainingBatches(
            catalog=catalog,
            spec=self.spec,
            views=views,
            batch_size=self.batch_size,
            unlabeled_batch_size=self.unlabeled_batch_size or self.batch_size,
            crop_size=self.crop_size,
            scale_range=self.scale_range,
            flip=self.flip,
            seed=self.seed,
            rank=rank,
            ranks=ranks,
            accumulation=accumulation,
            partly_labeled=self.partly_labeled,
            cache_gb=self.cache_gb,
        )

    def train_dataloader(self) -> DataLoader:
        """Load all `max_steps` as one epoch. Without those, an epoch is a pass over the labelled images."""
        trainer = self._attached_trainer
        accumulation = trainer.accumulate_grad_batches
        epoch_steps = total_steps = trainer.max_steps
        if trainer.max_steps < 1:
            epoch_steps = math.ceil(len(self.catalog.labeled) / self.batch_size)
            total_steps = epoch_steps * (trainer.max_epochs or 0)
        views = cast(_AsksForViews, trainer.lightning_module).needed_views(total_steps)
        self.check_trainable(views, parts=trainer.world_size * accumulation)
        batches = self.training_batches(
            views, rank=trainer.global_rank, ranks=trainer.world_size, accumulation=accumulation
        )
        sampler = InOrder(epoch_steps * accumulation, position=lambda: trainer.global_step * accumulation)
        return self._loader(batches, sampler)

    def val_dataloader(self) -> DataLoader:
        """Load the validation images, one at a time."""
        return self._examples(self.catalog.val)

    def test_dataloader(self) -> DataLoader:
        """Load the test images, one at a time."""
        return self._examples(self.catalog.test)

    def predict_dataloader(self) -> DataLoader:
        """Load the unlabelled images, one at a time, in the order of `catalog.unlabeled`."""
        return self._examples(self.catalog.unlabeled)

    @property
    def _attached_trainer(self) -> pl.Trainer:
        if self.trainer is None:
            raise UserError("The loaders depend on a Trainer. Pass this object to it as `datamodule`.")
        return self.trainer

    def _examples(self, images: Sequence[Sample | str]) -> DataLoader:
        trainer = self._attached_trainer
        examples = Examples(self.catalog.root, images, self.spec, trainer.global_rank, trainer.world_size)
        return self._loader(examples, InOrder(len(examples)))

    def _loader(self, dataset: Dataset, sampler: InOrder) -> DataLoader:
        trainer = self._attached_trainer
        on_gpu = trainer.strategy.root_device.type == "cuda"
        workers = self.num_workers
        if workers is None:
            spare_cores = cores_of_rank(trainer.num_devices) - 1
            workers = min(MOST_WORKERS, max(1, spare_cores)) if on_gpu else 0
        return make_loader(dataset, sampler, workers=workers, pin_memory=on_gpu)
