"""The base class of all training methods."""

import logging
import math
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import IO, Any, Literal, Self, cast

import numpy as np
import torch
from pytorch_lightning.utilities import move_data_to_device
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import Tensor, nn

from semiseg.batch import Batch, Labeled, LabeledBatch, Views, WholeBatch
from semiseg.errors import UserError, require_within
from semiseg.inference.checkpoint import RECORD_KEY, Checkpoint, CheckpointRecord, StoredMethod, StoredNetwork
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import Inference, Segmenter
from semiseg.io.files import JsonObject
from semiseg.io.parsing import class_path
from semiseg.lightning_modules import stored_method, user_batches
from semiseg.lightning_modules.evaluation import Evaluator
from semiseg.losses import LabeledCriterion, LabeledLoss, consistency_loss
from semiseg.networks import Network
from semiseg.networks.encoding import Images
from semiseg.pseudo_labels import PseudoLabels
from semiseg.runtime.seeding import derive_seed
from semiseg.training.cached_features import CachedFeatures, FeatureCrops
from semiseg.training.ema import frozen_copy, ramped_decay, update_ema
from semiseg.training.schedule import WarmupPolynomialLR
from semiseg.training.statistics import FiniteLossCheck, StepStatistics
from semiseg.training.strong_views import StrongViews
from semiseg.training.synced_batch_norm import synchronise_batch_norm

TrainingBatch = Batch | LabeledBatch | WholeBatch
log = logging.getLogger(__name__)


def module_dict[Module: nn.Module](modules: Mapping[str, Module]) -> dict[str, Module]:
    """Make an `nn.ModuleDict` that type checkers read as the dictionary that it stands for."""
    return cast(dict[str, Module], nn.ModuleDict(modules))


class Method(Evaluator):
    """A subclass sets `views` and writes `losses`. Each student has a teacher, which is what gets validated.

    Args:
        networks: The students, by name.
        lr: The learning rate, which decays as (1 - step / max_steps) ** 0.9.
        weight_decay: The optimiser's weight decay.
        optimizer: AdamW, or SGD with momentum 0.9.
        lr_warmup: The share of the steps over which the learning rate first rises.
        warmup: The share of the steps that use the labels alone.
        ema_decay: The teachers' decay. With 0 there is no averaging: a teacher equals its student.
        unlabeled_weight: Multiplies the losses on pseudo-labels. 0 gives the supervised control.
        labeled_loss: The loss on labelled pixels.
        inference: How whole images are segmented.
        cached_features: Train on crops of the frozen encoders' cached features, and not on images.
        compile: Run `torch.compile` on the networks: true, or one of its modes.
    """

    views = Views()
    labeled_weight = 1.0
    """What `losses` multiplies the labelled term by, so that a step without unlabelled images does too."""

    def __init__(
        self,
        networks: Mapping[str, Network],
        lr: float = 2e-4,
        weight_decay: float = 0.01,
        optimizer: Literal["adamw", "sgd"] = "adamw",
        lr_warmup: float = 0.0,
        ema_decay: float = 0.996,
        unlabeled_weight: float = 1.0,
        labeled_loss: LabeledLoss = LabeledLoss(),
        inference: Inference = Inference(),
        compile: bool | Literal["reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = False,
        warmup: float = 0.0,
        cached_features: CachedFeatures | None = None,
    ) -> None:
        super().__init__()
        require_within(0, 1, lr_warmup=lr_warmup, warmup=warmup, ema_decay=ema_decay)
        require_within(0, None, lr=lr, weight_decay=weight_decay, unlabeled_weight=unlabeled_weight)
        if cached_features:
            cached_features.check(networks, inference, compiled=bool(compile))
        self.students = module_dict(networks)
        self.teachers: dict[str, Network] = module_dict({})
        self.heads = nn.ModuleDict()
        """Modules that are trained with the students, but are no part of the model."""
        self.lr = lr
        self.weight_decay = weight_decay
        self.optimizer_name = optimizer
        self.lr_warmup = lr_warmup
        self.warmup_share = warmup
        self.ema_decay = ema_decay
        self.unlabeled_weight = unlabeled_weight
        self.loss_settings = labeled_loss
        self.inference = inference
        self.cached_features = cached_features
        self.compile_mode = compile
        self.best = list(networks)[-1]
        self.validated = list(networks)
        """The teachers that compete to predict. `best.ckpt` keeps only these."""
        self.seed = torch.initial_seed()
        self.sync_batchnorm = True
        self._construction = stored_method.describe_construction(self, networks)
        self._loss_check = FiniteLossCheck()
        self._is_compiled = False

    # What a subclass writes or calls.

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the terms to add up. Those on labelled images have names that start with `labeled`."""
        raise NotImplementedError

    def labeled_losses(self, labeled: Labeled) -> dict[str, Tensor]:
        """Stand in for `losses` on a step without unlabelled images."""
        losses = {}
        for name, student in self.students.items():
            loss = self.criterion(student(labeled.image).logits, labeled.mask)
            losses[self.term("labeled", name)] = self.labeled_weight * loss
        return losses

    def term(self, kind: str, student: str) -> str:
        """Name a student's loss, such as `labeled/cnn`. A lone student's is just `labeled`."""
        return kind if len(self.students) == 1 else f"{kind}/{student}"

    def pseudo_labels(self, logits: Tensor, images: Images, valid: Tensor, threshold: float) -> PseudoLabels:
        """Make labels at the resolution of `valid`, and count them for the dashboards."""
        targets = PseudoLabels.from_logits(logits, valid)
        self.statistics.add_pseudo_labels(images, targets, threshold)
        return targets

    def consistency(self, logits: Tensor, *targets: PseudoLabels, threshold: float) -> Tensor:
        """Return the cross-entropy against the confident pixels of one or more sets of pseudo-labels."""
        return consistency_loss(logits, *targets, threshold=threshold)

    def needed_views(self, max_steps: int) -> Views:
        """Return what the loader must provide for a run of this length."""
        views = self.views
        if self.warmup_share:
            views = replace(views, start=round(self.warmup_share * max_steps))
        if not self.unlabeled_weight:
            views = replace(views, strong=0)
        if self.cached_features:
            views = self.cached_features.views(views, self.inference, total_steps=max_steps)
        return views

    def build(self, spec: DataSpec) -> Self:
        """Make the layers for these classes and bands. A subclass adds its own `heads` here."""
        if self.loss_settings.balance and not spec.class_pixels:
            raise UserError("labeled_loss.balance needs the classes' sizes. Give DataSpec its class_pixels.")
        self.spec = spec
        for name, student in self.students.items():
            self.teachers[name] = frozen_copy(student.build(len(spec.classes), spec.bands))
        class_pixels = spec.class_pixels or [1] * len(spec.classes)
        self.criterion = LabeledCriterion(self.loss_settings, class_pixels)
        self.statistics = StepStatistics(len(spec.classes))
        if self.cached_features:
            self.feature_crops = FeatureCrops(
                self.cached_features, list(self.students.values()), class_pixels
            )
        return self

    def step_losses(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """Return the terms for any kind of batch that a loader gives."""
        if isinstance(batch, WholeBatch):
            batch = self.feature_crops(batch)
        self.criterion.known_classes = batch.labeled.known_classes
        return self.labeled_losses(batch.labeled) if isinstance(batch, LabeledBatch) else self.losses(batch)

    # Lightning's hooks, in the order that it calls them.

    def setup(self, stage: str) -> None:
        """Build the layers from the datamodule's classes if need be, and ready them for the hardware."""
        if not self.teachers and (spec := getattr(self._datamodule, "spec", None)):
            self.build(spec)
        self._require_built()
        on_several_gpus = self.trainer.world_size > 1 and self.trainer.strategy.root_device.type == "cuda"
        if self.sync_batchnorm and on_several_gpus:
            for student in self.students.values():
                synchronise_batch_norm(student)
        uses_cuda_graphs = self.compile_mode in ("reduce-overhead", "max-autotune")
        if uses_cuda_graphs and self.trainer.accumulate_grad_batches > 1:
            raise UserError(
                f"compile={self.compile_mode} uses CUDA graphs, which overwrite accumulated gradients. "
                "Give --model.compile true, or --trainer.accumulate_grad_batches 1."
            )
        if self.compile_mode and stage == "fit" and not self._is_compiled:
            self._is_compiled = True
            for network in [module for module in self.modules() if isinstance(module, Network)]:
                network.compile_training(mode=None if self.compile_mode is True else self.compile_mode)

    def configure_optimizers(self) -> OptimizerLRScheduler:
        """Make one optimiser for all students, with a group for each encoder that trains."""
        self.total_steps = self._count_steps()
        encoders = [student.backbone for student in self.students.values()]
        in_encoder = {weight for encoder in encoders for weight in encoder.parameters()}
        others = [weight for weight in self.parameters() if weight.requires_grad and weight not in in_encoder]
        groups: list[dict[str, object]] = [{"name": "heads", "params": others}]
        for name, student in self.students.items():
            if not student.frozen:
                lr = self.lr if student.encoder_lr is None else student.encoder_lr
                groups.append(
                    {"name": f"{name}_encoder", "params": list(student.backbone.parameters()), "lr": lr}
                )

        fused = not self.trainer.gradient_clip_val  # Lightning cannot clip a fused optimiser's gradients.
        optimizer: torch.optim.Optimizer
        if self.optimizer_name == "sgd":
            # Fused SGD leaves its momentum uninitialised if the scaler skips the first step.
            fused = fused and getattr(self.trainer.precision_plugin, "scaler", None) is None
            optimizer = torch.optim.SGD(
                groups, self.lr, momentum=0.9, weight_decay=self.weight_decay, fused=fused
            )
        else:
            optimizer = torch.optim.AdamW(groups, self.lr, weight_decay=self.weight_decay, fused=fused)
        schedule = WarmupPolynomialLR(optimizer, self.total_steps, self.lr_warmup * self.total_steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def on_train_start(self) -> None:
        """On cached features, first spread points and scribbles over their images."""
        partly_labeled = getattr(self._datamodule, "partly_labeled", None)
        if self.cached_features and self.cached_features.spread_labels and partly_labeled:
            batches = cast(Any, self._datamodule).training_batches(self.needed_views(self.total_steps))
            with self.trainer.precision_plugin.forward_context():
                self.feature_crops.spread_labels(batches.labeled_tiles(), classes=len(self.spec.classes))

    def train(self, mode: bool = True) -> Self:
        """Set the students' mode. Every group of teachers stays in evaluation mode."""
        super().train(mode)
        for name, child in self.named_children():
            if name.endswith("teachers"):
                child.eval()
        return self

    def training_step(self, batch: object, batch_idx: int) -> Tensor:
        """Seed the step's draws, and add up its losses."""
        accumulated = batch_idx % self.trainer.accumulate_grad_batches
        # Seeding every kind of device takes milliseconds on a machine that has none.
        reseed = torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed
        reseed(derive_seed(self.seed, self.global_step, accumulated, self.global_rank))
        if self.compile_mode:
            torch.compiler.cudagraph_mark_step_begin()
        if not isinstance(batch, TrainingBatch):
            batch = move_data_to_device(self._from_user_batch(batch), self.device)
        losses = self.step_losses(cast(TrainingBatch, batch))
        self._loss_check.add(losses)
        # DDP waits for a gradient from every parameter, also from a head that this step left idle.
        terms = [0 * weight.sum() for weight in self.heads.parameters()]
        for name, loss in losses.items():
            has_own_weight = name.startswith(("labeled", "contrast"))
            terms.append(loss if has_own_weight else self.unlabeled_weight * loss)
            self.statistics.add(f"loss/{name}", loss)
        total = sum(terms[1:], start=terms[0])
        self.statistics.add("loss/total", total)
        return total

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Stop before a non-finite loss reaches any weight."""
        self._loss_check.check(self.global_step)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        """Step the students, move the teachers after them, and log."""
        steps_before = self.global_step
        super().optimizer_step(*args, **kwargs)
        for name, student in self.students.items():
            update_ema(self.teachers[name], student, ramped_decay(steps_before, self.ema_decay))
        if self.is_logging_step(steps_before + 1):
            means = self.statistics.take_means()
            self.log_at_step(means, step=steps_before + 1)
            self.log("loss", means["loss/total"], prog_bar=True, logger=False, batch_size=1)

    def is_logging_step(self, step: int) -> bool:
        """Tell whether figures are logged after this many steps."""
        interval: int = self.trainer.log_every_n_steps  # type: ignore[attr-defined]
        return step % max(1, interval) == 0 or step == self.total_steps

    def segmenters(self) -> Mapping[str, Segmenter]:
        """Return the teachers that are validated."""
        self._require_built()
        return {
            name: Segmenter([self.teachers[name]], self.inference, cached=True) for name in self.validated
        }

    def on_save_checkpoint(self, checkpoint: JsonObject) -> None:
        """Add all that is needed to use the checkpoint without any other file."""
        source_settings = getattr(self._datamodule, "source_settings", dict)
        split_record = getattr(self._datamodule, "split_record", None)
        networks = {
            name: StoredNetwork(**teacher.as_settings(), prefix=f"teachers.{name}.")
            for name, teacher in self.teachers.items()
        }
        checkpoint[RECORD_KEY] = CheckpointRecord(
            spec=self.spec,
            inference=self.inference,
            networks=networks,
            best=self.best,
            scores=self.scores,
            data=source_settings(),
            method=self._construction,
            split=split_record.to_dict() if split_record else None,
        ).to_dict()

    def on_load_checkpoint(self, checkpoint: JsonObject) -> None:
        """Take up the latest validation's results."""
        record = CheckpointRecord.from_dict(checkpoint[RECORD_KEY])
        self.best, self.scores = record.best, record.scores

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str] | IO[bytes],
        map_location: torch.device | str | None = None,
        strict: bool | None = None,
        weights_only: bool | None = None,
        **arguments: object,
    ) -> Self:
        """Rebuild a method with its students and teachers, without any download.

        Args:
            checkpoint_path: The checkpoint.
            map_location: The device. By default the CPU.
            strict: False allows the checkpoint to lack weights, or to have others.
            weights_only: Has no effect, since no code is ever run from a checkpoint.
            arguments: Replace the stored constructor arguments.
        """
        checkpoint = Checkpoint.read(checkpoint_path)
        record, stored = checkpoint.record, checkpoint.record.method
        if stored is None:
            log.warning(
                f"{checkpoint_path} does not hold its method's settings. They are {cls.__name__}'s defaults."
            )
            network_args = {"network" if name == "model" else name: name for name in record.networks}
            stored = StoredMethod(class_path(cls), {"inference": record.inference}, network_args)
            strict = False
        if missing := set(stored.network_args.values()) - record.networks.keys():
            raise UserError(
                f"{checkpoint_path} is a model for use, without the learner {', '.join(missing)}. "
                "Predict with semiseg.Model, or load the whole method from the run's last.ckpt."
            )
        kind = stored_method.find_class(stored, cls)
        for argument, name in stored.network_args.items():
            if argument not in arguments:
                arguments[argument] = checkpoint.make_network(name)
        init_args: JsonObject = stored_method.restore_arguments(stored, kind) | arguments
        method = kind(**init_args)
        for student in method.students.values():
            student.weights = False
        method.build(record.spec).on_load_checkpoint(checkpoint.content)
        method.load_state_dict(checkpoint.content["state_dict"], strict=strict is not False)
        return method.to(map_location or "cpu")

    def network_classes(self) -> list[str]:
        """Return the students' class paths, which this method's checkpoints may name."""
        return [class_path(type(student)) for student in self.students.values()]

    def _from_user_batch(self, batch: object) -> Batch | LabeledBatch:
        """Complete a batch from the user's own loaders with the views that the method needs."""
        if self.cached_features:
            raise UserError(
                "Cached features need whole, unchanged images. Give the Trainer a SegmentationData."
            )
        labeled_part, unlabeled_part = user_batches.split_loaders(batch)
        labeled = Labeled(*user_batches.images_and_masks(labeled_part, self.spec))
        views = self.needed_views(self.total_steps)
        if not views.strong or self.global_step < views.start:
            return LabeledBatch(labeled)
        if unlabeled_part is None:
            if self.global_step == views.start:
                log.warning("There is no loader called `unlabeled`, so training uses the labels alone.")
            return LabeledBatch(labeled)
        seed = derive_seed(self.seed, "views", self.trainer.fit_loop.total_batch_idx, self.global_rank)
        strong_views, rng = StrongViews(views, self.spec.bands), np.random.default_rng(seed)
        return Batch(labeled, user_batches.unlabeled_views(unlabeled_part, self.spec, strong_views, rng))

    def _require_built(self) -> None:
        if not self.teachers:
            raise UserError(
                f"This {type(self).__name__} has no layers yet, because it does not know the classes. Call "
                "method.build(semiseg.DataSpec(classes=[...])), or give the Trainer a SegmentationData."
            )

    def _count_steps(self) -> int:
        trainer = self.trainer
        has_epoch_limit = trainer.max_epochs not in (None, -1)
        steps = trainer.estimated_stepping_batches if has_epoch_limit else trainer.max_steps
        if not 1 <= steps < math.inf:
            raise UserError("The schedule needs the length of training. Set the trainer's max_steps.")
        return int(steps)
