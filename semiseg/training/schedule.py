"""The learning rate's schedule."""

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

POWER = 0.9


class WarmupPolynomialLR(LRScheduler):
    """Scales each rate by (1 - step / total_steps) ** 0.9, after a linear rise over `warmup_steps`."""

    def __init__(self, optimizer: Optimizer, total_steps: int, warmup_steps: float = 0) -> None:
        self.total_steps, self.warmup_steps = total_steps, warmup_steps
        super().__init__(optimizer)

    def get_lr(self) -> list[float | Tensor]:
        """Return each group's rate for the current step."""
        step = self.last_epoch
        rise = min(1, (step + 1) / (self.warmup_steps + 1))
        decay = max(0, 1 - step / self.total_steps) ** POWER
        return [lr * (rise * decay) for lr in self.base_lrs]

    def state_dict(self) -> dict[str, object]:
        """Return the progress, without the lengths, which the trainer of a resumed run sets anew."""
        state = super().state_dict()
        return {name: value for name, value in state.items() if name not in ("total_steps", "warmup_steps")}
