"""Robust mutual learning."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, NamedTuple, Self

import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import Batch, Labeled, Unlabeled, Views, concatenate
from semiseg.errors import UserError, require_positive, require_within
from semiseg.inference.spec import DataSpec
from semiseg.lightning_modules.base import Method, module_dict
from semiseg.losses import Contrast, ContrastiveHead, consistency_loss, soft_consistency_loss
from semiseg.losses.labeled import soft_dice_loss
from semiseg.networks import Encoding, Network
from semiseg.noise import cutmix
from semiseg.pseudo_labels import PseudoLabels, resize_nearest
from semiseg.training.ema import evaluating, frozen_copy, update_ema
from semiseg.training.joint_labels import (
    FEWEST_DICE_CELLS,
    ClassDamping,
    JointLabels,
    joint_logits,
    resize_logits,
)
from semiseg.training.prototypes import Prototypes

PROTOTYPE_WARMUP_STEPS = 50
"""Prototypes learn from the labels in this many last steps of the warm-up. Earlier features are stale."""


class TeacherLogits(NamedTuple):
    """What one learner makes of the weak view. Each is [B, C, h, w]."""

    live: Tensor
    unrectified: Tensor  # the stage teacher's, if there is one
    rectified: Tensor


class RobustMutualLearning(Method):
    """Robust mutual learning (Zhang et al., 2021, arXiv 2106.00609), rebuilt without the authors' code.

    After a warm-up on the labels, each of two students learns from both EMA teachers' labels of the
    weak view. Before it teaches, a learner rectifies its soft labels [B, C, h, w] by the distance of
    its teacher's features to its class prototypes.

    The defaults are the published form. We add `joint`, `cnn_weight`, `cnn_ramp` and `predictor`.

    Departures from the paper:

    - The soft labels come from a copy of the teacher that is frozen at the start of each stage, and
      are not stored.
    - Prototypes have unit length, move at 0.99 a batch, and use true labels where there are some.
    - Rectification may change a label and lower its confidence, but never raises that.
    - Thresholds, rates and the schedule are ours.

    Args:
        cnn: The first learner. Any network will do. With none, the other learner teaches itself.
        transformer: The second learner. Any network will do; put the stronger one here.
        threshold: The confidence from which a pseudo-label counts.
        warmup: Share of the steps spent on labels alone.
        stages: How often the labels that get rectified are frozen anew. With 0 they are the live teacher's.
        rectify: Correct pseudo-labels by prototypes.
        temperature: Divides the distances to the prototypes.
        indirect: False is plain mutual learning, where each student teaches the other. The EMA
            teachers are still what is validated.
        photometric: RandAugment on the students' unlabelled images.
        cutmix: CutMix on the students' unlabelled images.
        dropout: False turns off the networks' `dropout`.
        stochastic_depth: False turns off the networks' `drop_path`.
        contrast: Adds CCSSL's contrastive term, and a second strong view, to each student.
        joint: The students learn one soft label from both teachers, in which classes that grow are damped.
        cnn_weight: The first teacher's part in the teaching. The second has the rest.
        cnn_ramp: That part rises from 0 over this share of the steps after the warm-up, while the first
            learner catches up.
        predictor: With a learner's name, only it is validated and kept in `best.ckpt`.
    """

    def __init__(
        self,
        cnn: Network | None = None,
        transformer: Network | None = None,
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
        joint: JointLabels | None = None,
        cnn_weight: float = 0.5,
        cnn_ramp: float = 0.0,
        predictor: Literal["best", "cnn", "transformer"] = "best",
        **kwargs: Any,
    ) -> None:
        if transformer is None:
            raise UserError("Mutual learning needs its second learner. Give model.transformer a network.")
        networks = {"transformer": transformer} if cnn is None else {"cnn": cnn, "transformer": transformer}
        for network in networks.values():
            if not dropout:
                network.dropout = 0.0
            if not stochastic_depth:
                network.drop_path = 0.0
        super().__init__(networks, warmup=warmup, **kwargs)
        require_within(0, 1, threshold=threshold, cnn_weight=cnn_weight, cnn_ramp=cnn_ramp)
        require_within(0, None, stages=stages)
        require_positive(temperature=temperature)
        if cnn is None and (not indirect or predictor == "cnn"):
            raise UserError("indirect=false and predictor=cnn need two learners. Give model.cnn a network.")
        if joint and not indirect:
            raise UserError("Joint labels are the teachers'. With indirect=false, set model.joint=null.")
        if joint and joint.damping and not warmup:
            raise UserError("Damping needs a warmed-up model. Raise warmup, or set joint.damping=0.")
        self.threshold = threshold
        self.stages = stages
        self.rectify = rectify
        self.temperature = temperature
        self.indirect = indirect
        self.contrast = contrast
        self.joint = joint
        self.cnn_weight = cnn_weight
        self.cnn_ramp = cnn_ramp
        if predictor != "best":
            self.best, self.validated = predictor, [predictor]
        self.views = Views(
            strong=2 if contrast else 1,
            photometric="randaugment" if photometric else "none",
            cutmix=0.5 if cutmix else 0.0,
        )
        self.stage_teachers: dict[str, Network] = module_dict({})
        self.warmup_teachers: dict[str, Network] = module_dict({})
        self.prototypes: dict[str, Prototypes] = module_dict({})
        self._ramp = 1.0
        self._starts_prototypes = False

    def build(self, spec: DataSpec) -> Self:
        """Make the layers, and each learner's prototypes, frozen teachers and projection head."""
        super().build(spec)
        for name, student in self.students.items():
            if self.rectify:
                self.prototypes[name] = Prototypes(len(spec.classes), student.width, self.temperature)
            if self.rectify and self.stages:
                self.stage_teachers[name] = frozen_copy(student)
            if self.contrast:
                self.heads[name] = ContrastiveHead(student.width, self.contrast)
        if self.joint and self.joint.damping:
            self.warmup_teachers["transformer"] = frozen_copy(self.students["transformer"])
            self.damping = ClassDamping(len(spec.classes), strength=self.joint.damping)
        return self

    def on_train_batch_start(self, batch: object, batch_idx: int) -> None:
        """Follow the schedule: freeze teachers when the warm-up ends or a stage starts, and ramp up."""
        start = self.needed_views(self.total_steps).start
        mutual_step, mutual_steps = self.global_step - start, self.total_steps - start
        self._starts_prototypes = -PROTOTYPE_WARMUP_STEPS <= mutual_step < 0
        if self.cnn_ramp:
            self._ramp = min(1.0, mutual_step / max(1.0, self.cnn_ramp * mutual_steps))
        if mutual_step == 0:
            self._freeze_teachers(into=self.warmup_teachers)
        if mutual_step in [mutual_steps * stage // self.stages for stage in range(self.stages)]:
            self._freeze_teachers(into=self.stage_teachers)

    def labeled_losses(self, labeled: Labeled) -> dict[str, Tensor]:
        """Return each student's labelled term. As the warm-up ends, start the prototypes too."""
        if self._starts_prototypes:
            for name, prototypes in self.prototypes.items():
                with torch.no_grad(), self.labeler(name) as labeler:
                    features = labeler(labeled.image).features
                prototypes.update(features, resize_nearest(labeled.mask, features.shape[-2:]))
        return super().labeled_losses(labeled)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return each student's labelled, unlabelled and contrastive term."""
        labeled, pool = batch
        box, labeled_count = pool.box[0], len(labeled.image)
        images = concatenate([labeled.image, *(cutmix(view, box) for view in pool.strong)])
        encodings = {name: student.encode(images) for name, student in self.students.items()}

        teachers = {name: self.teach(name, batch, student_encoding=encodings[name]) for name in encodings}
        if "cnn" in teachers:
            live = [each.live for each in teachers.values()]
            self.statistics.add("pseudo/total_variation", total_variation(*live, valid=pool.valid))
        if self.joint:
            hard, soft = self.joint_labels(teachers, pool)
            targets, soft = dict.fromkeys(teachers, hard.mixed(box)), cutmix(soft, box)
        else:
            targets = {name: self.hard_labels(each, pool).mixed(box) for name, each in teachers.items()}

        losses = {}
        for name, student in self.students.items():
            features, logits = student.decode(encodings[name])
            on_labeled = logits[:labeled_count]
            on_strong = logits[labeled_count : labeled_count + len(box)]
            losses[self.term("labeled", name)] = self.criterion(on_labeled, labeled.mask)
            if self.joint:
                unlabeled = self.joint_loss(on_strong, soft, targets[name].valid)
            else:
                weights = self.teacher_weights(student=name)
                sources = [targets[source] for source in weights]
                # The published loss is a sum over two teachers, and not their mean.
                doubled = [2 * weight for weight in weights.values()]
                unlabeled = consistency_loss(on_strong, *sources, threshold=self.threshold, weights=doubled)
            losses[self.term("unlabeled", name)] = unlabeled
            if self.contrast:
                losses[self.term("contrast", name)] = self.heads[name](
                    features[labeled_count:], targets[name]
                )
        return losses

    def teacher_weights(self, student: str = "transformer") -> dict[str, float]:
        """Return each learner's part in teaching a student at this step. They sum to 1."""
        if "cnn" not in self.students:
            return {"transformer": 1.0}
        if not self.indirect:
            return {name: 1.0 for name in self.students if name != student}
        cnn_weight = self._ramp * self.cnn_weight
        return {"cnn": cnn_weight, "transformer": 1 - cnn_weight}

    def labeler(self, name: str) -> AbstractContextManager[Network]:
        """Lend the network that makes a learner's labels, in evaluation mode."""
        return nullcontext(self.teachers[name]) if self.indirect else evaluating(self.students[name])

    @torch.no_grad()
    def teach(self, name: str, batch: Batch, student_encoding: Encoding) -> TeacherLogits:
        """Return a learner's logits on the weak view. Update its prototypes too."""
        labeled, pool = batch
        count = len(labeled.image)
        with self.labeler(name) as labeler:
            if not self.rectify:
                live = labeler(pool.weak).logits
                return TeacherLogits(live, unrectified=live, rectified=live)
            if labeler.frozen and not self.cached_features:
                # The student's encoder has just seen the labelled images.
                seen = student_encoding.apply(lambda maps: maps[:count])
                both = Encoding.concatenate([seen, labeler.encode(pool.weak)])
            else:
                both = labeler.encode(concatenate([labeled.image, pool.weak]))
            all_features, all_logits = labeler.decode(both)
        features, live = all_features[count:], all_logits[count:]

        truth = resize_nearest(labeled.mask, live.shape[-2:])
        valid = resize_nearest(pool.valid, live.shape[-2:])
        predicted = live.max(1).indices.masked_fill(~valid, IGNORE)
        self.prototypes[name].update(all_features, torch.cat([truth, predicted]))

        unrectified = live
        if self.stages:
            stage_teacher = self.stage_teachers[name]
            if stage_teacher.frozen:
                encoding = both.apply(lambda maps: maps[count:])
            else:
                encoding = stage_teacher.encode(pool.weak)
            unrectified = stage_teacher.decode(encoding).logits
        rectified = self.prototypes[name].rectify(features, unrectified)
        is_changed = rectified.max(1).indices != unrectified.max(1).indices
        self.statistics.add("pseudo/rectified", (is_changed & valid).sum() / valid.sum().clamp(min=1))
        return TeacherLogits(live, unrectified, rectified)

    def hard_labels(self, logits: TeacherLogits, pool: Unlabeled) -> PseudoLabels:
        """Return the rectified labels, at the resolution of `pool.valid`."""
        targets = PseudoLabels.from_logits(logits.rectified, pool.valid)
        if self.rectify:
            # The prototypes mostly repeat the classifier, so their agreement is no new evidence.
            before = PseudoLabels.from_logits(logits.unrectified, pool.valid)
            targets = targets._replace(confidence=targets.confidence.minimum(before.confidence))
        self.statistics.add_pseudo_labels(pool.weak, targets, self.threshold)
        return targets

    @torch.no_grad()
    def joint_labels(
        self, teachers: dict[str, TeacherLogits], pool: Unlabeled
    ) -> tuple[PseudoLabels, Tensor]:
        """Return both teachers' label, hard and soft [B, C, h, w], at the second one's resolution."""
        assert self.joint is not None
        weights = list(self.teacher_weights().values())
        rectified = joint_logits([each.rectified for each in teachers.values()], weights)
        unrectified = rectified
        if self.rectify:
            unrectified = joint_logits([each.unrectified for each in teachers.values()], weights)
        valid = resize_nearest(pool.valid, rectified.shape[-2:])
        if self.joint.damping:
            # The reference is not sharpened, which leaves a class room to grow where it was in doubt.
            reference = self.warmup_teachers["transformer"](pool.weak).logits.float().softmax(1)
            bias = self.damping(reference, (rectified / self.joint.temperature).softmax(1), valid)
            rectified, unrectified = rectified + bias, unrectified + bias
        hard = self.hard_labels(TeacherLogits(rectified, unrectified, rectified), pool._replace(valid=valid))
        soft = (rectified / self.joint.temperature).softmax(1)
        return hard, soft * hard.accepted(self.threshold)[:, None]

    def joint_loss(self, logits: Tensor, soft: Tensor, valid: Tensor) -> Tensor:
        """Return a student's cross-entropy and Dice loss against the joint label [B, C, h, w]."""
        assert self.joint is not None
        logits = resize_logits(logits, soft.shape[-2:])
        loss = soft_consistency_loss(logits, soft, valid)
        if self.joint.dice:
            is_counted = soft.sum(1, keepdim=True) > 0
            loss = loss + self.joint.dice * soft_dice_loss(logits, soft, is_counted, FEWEST_DICE_CELLS)
        return loss

    def _freeze_teachers(self, into: dict[str, Network]) -> None:
        for name, frozen in into.items():
            with self.labeler(name) as labeler:
                update_ema(frozen, labeler, decay=0)


def total_variation(*logits: Tensor, valid: Tensor) -> Tensor:
    """Return half the L1 distance of two softmaxes, averaged over the coarser grid's valid cells."""
    size = min(member.shape[-2:] for member in logits)
    first, second = (resize_logits(member, size).softmax(1) for member in logits)
    is_valid = resize_nearest(valid, size)
    return ((first - second).abs().sum(1) * is_valid).sum() / (2 * is_valid.sum().clamp(min=1))
