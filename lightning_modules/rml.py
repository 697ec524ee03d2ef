"""Robust mutual learning."""

from dataclasses import replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import Batch, Views
from semiseg.errors import require_within
from semiseg.inference.spec import DataSpec
from semiseg.lightning_modules.base import Method, module_dict
from semiseg.losses import Contrast, ContrastiveHead
from semiseg.networks import Encoding, Network
from semiseg.noise import cutmix
from semiseg.pseudo_labels import resize_nearest
from semiseg.training.ema import follow, frozen_copy
from semiseg.training.prototypes import Prototypes


class RobustMutualLearning(Method):
    """Robust mutual learning (Zhang et al., 2021, arXiv 2106.00609), rebuilt without the authors' code.

    After a warm-up on the labels, each of two students learns from both EMA teachers' labels of the
    weak view. Before it teaches, a learner rectifies its soft labels [B, C, h, w] by the distance of
    its teacher's features to its class prototypes.

    Departures: the soft labels come from a copy of the teacher frozen at the start of each stage,
    and are not stored. Prototypes have unit length, move at 0.99 a batch, and use true labels where
    there are some. Thresholds, rates and the schedule are ours.

    Args:
        cnn: The first learner. Any network will do.
        transformer: The second learner. Any network will do.
        threshold: The confidence from which a pseudo-label counts.
        warmup: Share of the steps spent on labels alone.
        stages: How often the soft labels' source is frozen anew. With 0 it is the live teacher.
        rectify: Correct pseudo-labels by prototypes.
        temperature: Divides the distances to the prototypes.
        indirect: False is plain mutual learning: no averaging, and each student teaches the other.
        photometric: RandAugment on the students' unlabelled images.
        cutmix: CutMix on the students' unlabelled images.
        dropout: False turns off the networks' `dropout`.
        stochastic_depth: False turns off the networks' `drop_path`.
        contrast: Adds CCSSL's contrastive term, and a second strong view, to each student.
    """

    def __init__(
        self,
        cnn: Network,
        transformer: Network,
        threshold: float = 0.0,
        warmup: float = 0.2,
        stages: int = 2,
        rectify: bool = True,
        temperature: float = 0.1,
        indirect: bool = True,
        photometric: bool = True,
        cutmix: bool = True,
        dropout: bool = True,
        stochastic_depth: bool = True,
        contrast: Contrast | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__({"cnn": cnn, "transformer": transformer}, **kwargs)
        require_within(0, 1, threshold=threshold, warmup=warmup)
        require_within(0, None, stages=stages)
        require_within(1e-6, None, temperature=temperature)
        self.threshold, self.warmup, self.stages, self.rectify = threshold, warmup, stages, rectify
        self.temperature, self.indirect, self.contrast = temperature, indirect, contrast
        self.views = Views(2 if contrast else 1, "randaugment" if photometric else "none", 0.5 * cutmix)
        self.ema_decay *= indirect
        for student in self.students.values():
            student.dropout *= dropout
            student.drop_path *= stochastic_depth
        self.stage_teachers: dict[str, Network] = module_dict({})
        self.prototypes: dict[str, Prototypes] = module_dict({})

    def build(self, spec: DataSpec) -> Self:
        super().build(spec)
        for name, student in self.students.items():
            if self.rectify:
                self.prototypes[name] = Prototypes(len(spec.classes), student.width, self.temperature)
            if self.rectify and self.stages:
                self.stage_teachers[name] = frozen_copy(student)
            if self.contrast:
                self.heads[name] = ContrastiveHead(student.width, self.contrast)
        return self

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for teacher in self.stage_teachers.values():
            teacher.eval()
        return self

    def needed_views(self, max_steps: int) -> Views:
        return replace(super().needed_views(max_steps), start=round(self.warmup * max_steps))

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        total = self.trainer.max_steps
        start = self.needed_views(total).start
        if any(
            self.global_step == start + (total - start) * stage // self.stages for stage in range(self.stages)
        ):
            for name, frozen in self.stage_teachers.items():
                follow(frozen, self.teachers[name], decay=0)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labeled, pool = batch
        box, count = pool.box[0], len(labeled.image)
        images = torch.cat([labeled.image, *(cutmix(view, box) for view in pool.strong)])
        encodings = {name: student.encode(images) for name, student in self.students.items()}

        plain, targets = {}, {}
        for name in self.students:
            plain[name], rectified = self.teach(name, batch, encodings[name])
            targets[name] = self.pseudo_labels(rectified, pool.weak, pool.valid, self.threshold).mixed(box)
        self.statistics.add("pseudo/total_variation", total_variation(*plain.values(), valid=pool.valid))

        losses = {}
        for name, student in self.students.items():
            features, logits = student.decode(encodings[name])
            lessons = [target for source, target in targets.items() if self.indirect or source != name]
            on_strong = logits[count : count + len(box)]
            losses[f"labeled/{name}"] = self.criterion(logits[:count], labeled.mask)
            losses[f"unlabeled/{name}"] = self.consistency(on_strong, *lessons, threshold=self.threshold)
            if self.contrast:
                losses[f"contrast/{name}"] = self.heads[name](features[count:], targets[name])
        return losses

    @torch.no_grad()
    def teach(self, name: str, batch: Batch, students_encoding: Encoding) -> tuple[Tensor, Tensor]:
        """A teacher's logits on the weak view, and the rectified ones. Its prototypes learn on the way."""
        (labeled, pool), teacher = batch, self.teachers[name]
        weak = teacher.encode(pool.weak)
        features, logits = teacher.decode(weak)
        if not self.rectify:
            return logits, logits

        # Student and teachers share a frozen encoder, so what it has encoded is used again.
        known = (
            students_encoding.first(len(labeled.image)) if teacher.frozen else teacher.encode(labeled.image)
        )
        truth, valid = (resize_nearest(maps, logits.shape[-2:]) for maps in (labeled.mask, pool.valid))
        guess = logits.max(1).indices.masked_fill(~valid, IGNORE)
        self.prototypes[name].update(
            torch.cat([teacher.pixel_features(known), features]), torch.cat([truth, guess])
        )

        soft = logits
        if self.stages:
            frozen = self.stage_teachers[name]
            soft = frozen.decode(weak if teacher.frozen else frozen.encode(pool.weak)).logits
        rectified = self.prototypes[name].rectify(features, soft)
        changed = (rectified.max(1).indices != soft.max(1).indices) & valid
        self.statistics.add("pseudo/rectified", changed.sum() / valid.sum().clamp(min=1))
        return logits, rectified


def total_variation(*logits: Tensor, valid: Tensor) -> Tensor:
    """Half the L1 distance between two learners' softmaxes, averaged over valid cells of the coarser grid."""
    size = min(member.shape[-2:] for member in logits)
    first, second = (F.interpolate(member.float(), size, mode="bilinear").softmax(1) for member in logits)
    cells = resize_nearest(valid, size)
    return ((first - second).abs().sum(1) * cells).sum() / (2 * cells.sum().clamp(min=1))
