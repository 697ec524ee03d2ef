"""What a training step reports. It stays on the device until someone reads it."""

import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.errors import UserError
from semiseg.networks.encoding import EncodedImages, Images
from semiseg.pseudo_labels import PseudoLabels
from semiseg.runtime.distributed import mean_over_ranks, sum_over_ranks
from semiseg.runtime.host_copy import HostCopy

PREVIEWED_IMAGES = 4


class StepStatistics:
    """Means of named scalars, and pseudo-label counts per class. Every rank must read them together."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.preview: tuple[Tensor, Tensor] | None = None
        """Some of the latest unlabelled images, and their accepted pseudo-labels."""
        self.latest: dict[str, float] = {}
        self._values: dict[str, list[Tensor]] = {}
        self._class_counts: Tensor | None = None

    def add(self, name: str, value: Tensor) -> None:
        """Note a scalar, whose mean is logged under this name."""
        self._values.setdefault(name, []).append(value.detach().float())

    def add_pseudo_labels(self, images: Images, targets: PseudoLabels, threshold: float) -> None:
        """Count the predicted and the accepted pixels of each class, and keep a preview."""
        accepted = targets.accepted(threshold)
        self.add("pseudo/accepted", accepted.sum() / targets.valid.sum().clamp(min=1))
        pixels = images.pixels if isinstance(images, EncodedImages) else images
        shown = slice(PREVIEWED_IMAGES)
        self.preview = pixels[shown], targets.labels[shown].masked_fill(~accepted[shown], IGNORE)
        if self._class_counts is None:
            self._class_counts = torch.zeros(2, self.classes, dtype=torch.long, device=pixels.device)
        # Every sixteenth pixel is plenty for a share.
        counted = torch.stack([targets.valid, accepted])[..., ::4, ::4].flatten(1)
        self._class_counts.index_add_(1, targets.labels[:, ::4, ::4].flatten().long(), counted.long())

    def take_means(self) -> dict[str, float]:
        """Return each scalar's mean over the ranks and over the steps since the last call."""
        values, self._values = self._values, {}
        if not values:
            return {}
        means = mean_over_ranks(torch.stack([torch.stack(series).mean() for series in values.values()]))
        self.latest = dict(zip(values, means.tolist(), strict=True))
        return dict(self.latest)

    def take_class_counts(self) -> list[list[int]] | None:
        """Return the predicted and the accepted pixels per class since the last call, if there were any."""
        counts, self._class_counts = self._class_counts, None
        return None if counts is None else sum_over_ranks(counts).tolist()


class FiniteLossCheck:
    """Finds a non-finite loss before the optimiser steps, on all ranks at once.

    On a GPU the host waits only for the forward pass, and only once the backward pass is queued
    behind it, so the device is never idle.
    """

    def __init__(self) -> None:
        self._unchecked: list[tuple[list[str], HostCopy]] = []

    def add(self, losses: dict[str, Tensor]) -> None:
        """Start copying a batch's losses to the host."""
        values = sum_over_ranks(torch.stack([loss.float() for loss in losses.values()]))
        self._unchecked.append((list(losses), HostCopy({"losses": values})))

    def check(self, step: int) -> None:
        """Raise an error that names the first loss since the last call that is not finite."""
        unchecked, self._unchecked = self._unchecked, []
        for names, copy in unchecked:
            for name, value in zip(names, copy.read()["losses"], strict=True):
                if not value.isfinite():
                    raise UserError(
                        f"The loss {name!r} became {float(value)} at step {step + 1}. Teachers and "
                        "checkpoints are from before it. In a new --run_dir, lower --model.lr or set "
                        "--trainer.precision 32."
                    )
