"""Robust mutual learning."""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import Batch, Views, concatenate
from semiseg.errors import require_positive, require_within
from semiseg.inference.spec import DataSpec
from semiseg.lightning_modules.base import Method, module_dict
from semiseg.losses import Contrast, ContrastiveHead
from semiseg.networks import Encoding, Network
from semiseg.noise import cutmix
from semiseg.pseudo_labels import resize_nearest
from semiseg.training.ema import frozen_copy, update_ema
from semiseg.training.prototypes import Prototypes


class RobustMutualLearning(Method):
    """Robust mutual learning (Zhang et al., 2021, arXiv 2106.00609), rebuilt without the authors' code.

    After a warm-up on the labels, each of two students learns from both EMA teachers' labels of the
    weak view. Before it teaches, a learner rectifies its soft labels [B, C, h, w] by the distance of
    its teacher's features to its class prototypes.

    Departures from the paper:

    - The soft labels come from a copy of the teacher that is frozen at the start of each stage, and
      are not stored.
    - Prototypes have unit length, move at 0.99 a batch, and use true labels where there are some.
    - Thresholds, rates and the schedule are ours.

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
        for network in (cnn, transformer):
            if not dropout:
                network.dropout = 0.0
            if not stochastic_depth:
                network.drop_path = 0.0
        super().__init__({"cnn": cnn, "transformer": transformer}, warmup=warmup, **kwargs)
        require_within(0, 1, threshold=threshold)
        require_within(0, None, stages=stages)
        require_positive(temperature=temperature)
        self.threshold = threshold
        self.stages = stages
        self.rectify = rectify
        self.temperature = temperature
        self.indirect = indirect
        self.contrast = contrast
        if not indirect:
            self.ema_decay = 0.0
        self.views = Views(
            strong=2 if contrast else 1,
            photometric="randaugment" if photometric else "none",
            cutmix=0.5 if cutmix else 0.0,
        )
        self.stage_teachers: dict[str, Network] = module_dict({})
        self.prototypes: dict[str, Prototypes] = module_dict({})

    def build(self, spec: DataSpec) -> Self:
        """Make the layers, and each learner's prototypes, stage teacher and projection head."""
        super().build(spec)
        for name, student in self.students.items():
            if self.rectify:
                self.prototypes[name] = Prototypes(len(spec.classes), student.width, self.temperature)
            if self.rectify and self.stages:
                self.stage_teachers[name] = frozen_copy(student)
            if self.contrast:
                self.heads[name] = ContrastiveHead(student.width, self.contrast)
        return self

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        """At the start of each stage, copy the teachers."""
        start = self.needed_views(self.total_steps).start
        stage_starts = [start + (self.total_steps - start) * n // self.stages for n in range(self.stages)]
        if self.global_step in stage_starts:
            for name, stage_teacher in self.stage_teachers.items():
                update_ema(stage_teacher, self.teachers[name], decay=0)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return each student's labelled, unlabelled and contrastive term."""
        labeled, pool = batch
        box, labeled_count = pool.box[0], len(labeled.image)
        images = concatenate([labeled.image, *(cutmix(view, box) for view in pool.strong)])
        encodings = {name: student.encode(images) for name, student in self.students.items()}

        teacher_logits, targets = [], {}
        for name in self.students:
            logits, rectified = self.teach(name, batch, student_encoding=encodings[name])
            teacher_logits.append(logits)
            targets[name] = self.pseudo_labels(rectified, pool.weak, pool.valid, self.threshold).mixed(box)
        self.statistics.add("pseudo/total_variation", total_variation(*teacher_logits, valid=pool.valid))

        losses = {}
        for name, student in self.students.items():
            features, logits = student.decode(encodings[name])
            on_labeled = logits[:labeled_count]
            on_first_view = logits[labeled_count : labeled_count + len(box)]
            sources = [source for source in targets if self.indirect or source != name]
            losses[f"labeled/{name}"] = self.criterion(on_labeled, labeled.mask)
            losses[f"unlabeled/{name}"] = self.consistency(
                on_first_view, *(targets[source] for source in sources), threshold=self.threshold
            )
            if self.contrast:
                losses[f"contrast/{name}"] = self.heads[name](features[labeled_count:], targets[name])
        return losses

    @torch.no_grad()
    def teach(self, name: str, batch: Batch, student_encoding: Encoding) -> tuple[Tensor, Tensor]:
        """Return a teacher's logits on the weak view, and the rectified ones. Update its prototypes too."""
        (labeled, pool), teacher = batch, self.teachers[name]
        weak = teacher.encode(pool.weak)
        features, logits = teacher.decode(weak)
        if not self.rectify:
            return logits, logits

        if teacher.frozen and not self.cached_features:  # The student's own encoder has just seen them.
            labeled_encoding = student_encoding.apply(lambda maps: maps[: len(labeled.image)])
        else:
            labeled_encoding = teacher.encode(labeled.image)
        truth = resize_nearest(labeled.mask, logits.shape[-2:])
        valid = resize_nearest(pool.valid, logits.shape[-2:])
        predicted = logits.max(1).indices.masked_fill(~valid, IGNORE)
        self.prototypes[name].update(
            features=torch.cat([teacher.pixel_features(labeled_encoding), features]),
            labels=torch.cat([truth, predicted]),
        )

        stage_logits = logits
        if self.stages:
            stage_teacher = self.stage_teachers[name]
            stage_logits = stage_teacher.decode(
                weak if teacher.frozen else stage_teacher.encode(pool.weak)
            ).logits
        rectified = self.prototypes[name].rectify(features, stage_logits)
        is_changed = rectified.max(1).indices != stage_logits.max(1).indices
        self.statistics.add("pseudo/rectified", (is_changed & valid).sum() / valid.sum().clamp(min=1))
        return logits, rectified


def total_variation(*logits: Tensor, valid: Tensor) -> Tensor:
    """Return half the L1 distance of two softmaxes, averaged over the coarser grid's valid cells."""
    size = min(member.shape[-2:] for member in logits)
    first, second = (F.interpolate(member.float(), size, mode="bilinear").softmax(1) for member in logits)
    is_valid = resize_nearest(valid, size)
    return ((first - second).abs().sum(1) * is_valid).sum() / (2 * is_valid.sum().clamp(min=1))
