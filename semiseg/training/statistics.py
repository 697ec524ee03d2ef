"""What a training step reports. It stays on the device until someone reads it."""

import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.errors import UserError
from semiseg.pseudo_labels import PseudoLabels
from semiseg.runtime.distributed import averaged, summed


class StepStatistics:
    """Means of named scalars, and pseudo-label counts per class. Every rank must read them together."""

    def __init__(self, classes: int) -> None:
        self.classes = classes
        self.preview: tuple[Tensor, Tensor] | None = None
        self.latest: dict[str, float] = {}
        self._values: dict[str, list[Tensor]] = {}
        self._class_counts: Tensor | None = None

    def add(self, name: str, value: Tensor) -> None:
        self._values.setdefault(name, []).append(value.detach().float())

    def add_pseudo_labels(self, images: Tensor, targets: PseudoLabels, threshold: float) -> None:
        accepted = targets.accepted(threshold)
        self.add("pseudo/accepted", accepted.sum() / targets.valid.sum().clamp(min=1))
        self.preview = images[:4], targets.labels[:4].masked_fill(~accepted[:4], IGNORE)
        if self._class_counts is None:
            self._class_counts = torch.zeros(2, self.classes, dtype=torch.long, device=images.device)
        # Every sixteenth pixel is plenty for a share.
        kinds = torch.stack([targets.valid, accepted])[..., ::4, ::4].flatten(1)
        self._class_counts.index_add_(1, targets.labels[:, ::4, ::4].flatten().long(), kinds.long())

    def take_means(self) -> dict[str, float]:
        values, self._values = self._values, {}
        if not values:
            return {}
        means = averaged(torch.stack([torch.stack(series).mean() for series in values.values()]))
        self.latest = dict(zip(values, means.tolist(), strict=True))
        return dict(self.latest)

    def take_class_counts(self) -> list[list[int]] | None:
        """Predicted and accepted pixels per class since the last call, if there were pseudo-labels."""
        counts, self._class_counts = self._class_counts, None
        return None if counts is None else summed(counts).tolist()


class LossWatch:
    """Finds a non-finite loss before the optimiser steps, on all ranks at once.

    On a GPU the host waits only for the forward pass, and only once the backward pass is queued
    behind it, so the device never runs dry.
    """

    def __init__(self) -> None:
        self._unchecked: list[tuple[list[str], Tensor]] = []
        self._copied: torch.Event | None = None

    def watch(self, losses: dict[str, Tensor]) -> None:
        values = summed(torch.stack([loss.float() for loss in losses.values()]))
        self._unchecked.append((list(losses), values.to("cpu", non_blocking=values.is_cuda)))
        if values.is_cuda:
            self._copied = torch.cuda.current_stream().record_event()

    def check(self, step: int) -> None:
        if self._copied is not None:
            self._copied.synchronize()
        unchecked, self._unchecked = self._unchecked, []
        for names, values in unchecked:
            for name, value in zip(names, values, strict=True):
                if not value.isfinite():
                    raise UserError(
                        f"The loss {name!r} became {float(value)} at step {step + 1}. Teachers and "
                        "checkpoints are from before it. In a new --run_dir, lower --model.lr or set "
                        "--trainer.precision 32."
                    )
