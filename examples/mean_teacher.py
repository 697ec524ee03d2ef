"""A method from outside the package: python train.py fit --config examples/mean_teacher.yaml"""

from typing import Any

import torch
from torch import Tensor

from semiseg.batch import Batch, Views
from semiseg.lightning_modules import Supervised
from semiseg.pseudo_labels import resize_nearest


class MeanTeacher(Supervised):
    """The student's softmax on a strong view should equal the teacher's on the weak view.

    Args:
        weight: The weight of that term.
    """

    views = Views(strong=1, cutmix=0.0)

    def __init__(self, weight: float = 1.0, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.weight = weight

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labeled, pool = batch
        with torch.no_grad():
            target = self.teacher(pool.weak).logits.softmax(1)
        prediction = self.student(pool.strong[0]).logits.softmax(1)
        valid = resize_nearest(pool.valid, target.shape[-2:])
        error = ((prediction - target).square().sum(1) * valid).mean()
        return {
            "labeled": self.criterion(self.student(labeled.image).logits, labeled.mask),
            "unlabeled": self.weight * error,
        }
