"""The base class of all training methods."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, Literal, Self, cast

import torch
from timm.layers import convert_sync_batchnorm
from torch import Tensor, nn

from semiseg.batch import Batch, Labeled, LabeledBatch, Views
from semiseg.errors import UserError, require_within
from semiseg.inference.checkpoint import FORMAT_VERSION, class_path
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import Inference, Segmenter
from semiseg.lightning_modules.evaluation import Evaluator
from semiseg.losses import LabeledCriterion, LabeledLoss
from semiseg.networks import Network
from semiseg.pseudo_labels import PseudoLabels, consistency_loss
from semiseg.runtime.seeding import derive_seed
from semiseg.training.ema import follow, frozen_copy, ramped_decay
from semiseg.training.statistics import LossWatch, StepStatistics


def module_dict(modules: Mapping[str, Any]) -> dict[str, Any]:
    """An `nn.ModuleDict` that type checkers read as the dictionary it stands for."""
    return cast(dict[str, Any], nn.ModuleDict(modules))


class Method(Evaluator):
    """A subclass sets `views` and writes `losses`. Each student has a teacher, which is what gets validated.

    Args:
        lr: The learning rate, which decays as (1 - step / max_steps) ** 0.9.
        weight_decay: The optimiser's weight decay.
        optimizer: AdamW, or SGD with momentum 0.9.
        lr_warmup: Share of the steps over which the learning rate first rises.
        ema_decay: The teachers' decay. With 0 there is no averaging: a teacher is its student.
        unlabeled_weight: Multiplies the losses on unlabelled images. 0 gives the supervised control.
        labeled_loss: The loss on labelled pixels.
        inference: How whole images are segmented.
        compile: Run `torch.compile` on the networks: true, or one of its modes.
    """

    views = Views()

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
    ) -> None:
        super().__init__()
        require_within(0, 1, lr_warmup=lr_warmup, ema_decay=ema_decay)
        require_within(0, None, lr=lr, weight_decay=weight_decay, unlabeled_weight=unlabeled_weight)
        self.students: dict[str, Network] = module_dict(networks)
        self.teachers: dict[str, Network] = module_dict({})
        self.heads = nn.ModuleDict()  # trained with the students, but no part of the model
        self.lr, self.weight_decay, self.optimizer_name, self.lr_warmup = (
            lr,
            weight_decay,
            optimizer,
            lr_warmup,
        )
        self.ema_decay, self.unlabeled_weight, self.loss_settings = ema_decay, unlabeled_weight, labeled_loss
        self.inference, self.compile_mode = inference, compile
        self.best = [*networks][-1]
        self.seed = torch.initial_seed()
        self.sync_batchnorm = True
        self._watch = LossWatch()

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """The terms to add up. Those on labelled images have names that start with `labeled`."""
        raise NotImplementedError

    def labeled_losses(self, labeled: Labeled) -> dict[str, Tensor]:
        """Stands in for `losses` on a step without unlabelled images."""
        return {
            "labeled" if len(self.students) == 1 else f"labeled/{name}": self.criterion(
                student(labeled.image).logits, labeled.mask
            )
            for name, student in self.students.items()
        }

    def pseudo_labels(self, logits: Tensor, images: Tensor, valid: Tensor, threshold: float) -> PseudoLabels:
        """Labels at the resolution of `valid`, counted for the dashboards."""
        targets = PseudoLabels.from_logits(logits, valid)
        self.statistics.add_pseudo_labels(images, targets, threshold)
        return targets

    def consistency(self, logits: Tensor, *targets: PseudoLabels, threshold: float) -> Tensor:
        """The loss on pseudo-labels. Class weights would make the teacher's rare classes grow."""
        return consistency_loss(logits, *targets, threshold=threshold)

    def needed_views(self, max_steps: int) -> Views:
        return self.views if self.unlabeled_weight else replace(self.views, strong=0)

    def build(self, spec: DataSpec) -> Self:
        """Make the layers. A subclass adds its own `heads` here."""
        self.spec = spec
        for name, student in self.students.items():
            self.teachers[name] = frozen_copy(student.build(len(spec.classes), spec.bands))
        self.criterion = LabeledCriterion(self.loss_settings, spec.class_pixels or [1] * len(spec.classes))
        self.statistics = StepStatistics(len(spec.classes))
        return self

    def setup(self, stage: str) -> None:
        if stage == "fit" and self.trainer.max_steps < 1:
            raise UserError("Training length is a number of steps. Set --trainer.max_steps.")
        if not self.teachers:
            self.build(self.trainer.datamodule.spec)  # type: ignore[attr-defined]
        if (
            self.sync_batchnorm
            and self.trainer.world_size > 1
            and self.trainer.strategy.root_device.type == "cuda"
        ):
            for student in self.students.values():
                convert_sync_batchnorm(
                    student
                ).train()  # torch's own drops the activations inside timm's norms
        if self.compile_mode:
            for network in [module for module in self.modules() if isinstance(module, Network)]:
                network.compile_training(None if self.compile_mode is True else self.compile_mode)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for teacher in self.teachers.values():
            teacher.eval()
        return self

    def configure_optimizers(self) -> Any:
        in_encoder = {
            id(weight) for student in self.students.values() for weight in student.backbone.parameters()
        }
        others = [
            weight for weight in self.parameters() if weight.requires_grad and id(weight) not in in_encoder
        ]
        groups: list[dict[str, Any]] = [{"params": others, "name": "heads"}]
        for name, student in self.students.items():
            if not student.frozen:
                lr = self.lr if student.encoder_lr is None else student.encoder_lr
                groups.append(
                    {"params": [*student.backbone.parameters()], "lr": lr, "name": f"{name}_encoder"}
                )
        # Lightning cannot clip the gradients of a fused optimiser.
        options: Any = {
            "lr": self.lr,
            "weight_decay": self.weight_decay,
            "fused": not self.trainer.gradient_clip_val,
        }
        sgd = self.optimizer_name == "sgd"
        optimizer = (
            torch.optim.SGD(groups, momentum=0.9, **options) if sgd else torch.optim.AdamW(groups, **options)
        )
        total = self.trainer.max_steps
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer,
            lambda step: min(1, (step + 1) / (self.lr_warmup * total + 1)) * max(0, 1 - step / total) ** 0.9,
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def training_step(self, batch: Any, batch_idx: int) -> Tensor:
        part = batch_idx % self.trainer.accumulate_grad_batches
        # Seeding every kind of device takes milliseconds on a machine that has none.
        reseed = torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed
        reseed(derive_seed(self.seed, self.global_step, part, self.global_rank))
        if self.compile_mode:
            torch.compiler.cudagraph_mark_step_begin()
        losses = self.labeled_losses(batch.labeled) if isinstance(batch, LabeledBatch) else self.losses(batch)
        self._watch.watch(losses)
        # DDP waits for a gradient from every parameter, also from a head that this step left idle.
        total = sum(0 * weight.sum() for weight in self.heads.parameters())
        for name, loss in losses.items():
            total = total + (loss if name.startswith("labeled") else self.unlabeled_weight * loss)
            self.statistics.add(f"loss/{name}", loss)
        self.statistics.add("loss/total", cast(Tensor, total))
        return cast(Tensor, total)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        self._watch.check(self.global_step)

    def optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        decay = ramped_decay(self.global_step, self.ema_decay)
        super().optimizer_step(*args, **kwargs)
        for name, student in self.students.items():
            follow(self.teachers[name], student, decay)

    def segmenters(self) -> Mapping[str, Segmenter]:
        return {
            name: Segmenter([teacher], self.inference, cached=True) for name, teacher in self.teachers.items()
        }

    def choose_best(self, mious: Mapping[str, float]) -> str:
        return max(mious, key=mious.__getitem__)

    def network_classes(self) -> list[str]:
        return [class_path(student) for student in self.students.values()]

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint["semiseg"] = {
            "version": FORMAT_VERSION,
            "spec": asdict(self.spec),
            "inference": asdict(self.inference),
            "networks": {
                name: {
                    "class_path": class_path(net),
                    "init_args": net.settings(),
                    "prefix": f"teachers.{name}.",
                }
                for name, net in self.teachers.items()
            },
            "best": self.best,
            "scores": self.scores,
            "data": self.trainer.datamodule.source_settings(),  # type: ignore[attr-defined]
        }

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self.best, self.scores = checkpoint["semiseg"]["best"], checkpoint["semiseg"]["scores"]
