"""Says in plain words when a run goes wrong."""

import logging
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from semiseg.io.files import write_json

log = logging.getLogger(__name__)
VANISHED_FACTOR = 20
MERGED_BELOW = 0.002
COLLAPSED_SHARE = 0.75


class Health(pl.Callback):
    """At each validation, logs the pseudo-labels' classes and keeps its warnings in `health.json`."""

    def __init__(self, run_dir: Path) -> None:
        self.path = run_dir / "health.json"
        self.best_miou = 0.0
        self.warnings: list[str] = []
        self._current: set[str] = set()

    def state_dict(self) -> dict[str, Any]:
        return {"best_miou": self.best_miou, "warnings": self.warnings}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_miou, self.warnings = state_dict["best_miou"], state_dict["warnings"]

    def on_validation_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if trainer.sanity_checking:
            return
        spec, statistics, miou = pl_module.spec, pl_module.statistics, pl_module.scores["val/miou"]
        found = collapse(miou, self.best_miou) | merging(statistics.latest.get("pseudo/total_variation"))
        self.best_miou = max(self.best_miou, miou)
        if counts := statistics.take_class_counts():
            found |= vanishing(spec.classes, spec.class_pixels, counts[1])
            shares = {}
            for name, predicted, accepted in zip(spec.classes, *counts, strict=True):
                shares[f"pseudo/share/{name}"] = accepted / max(1, sum(counts[1]))
                shares[f"pseudo/accepted/{name}"] = accepted / max(1, predicted)
            pl_module.record(shares)
        for topic in sorted(found.keys() - self._current):
            self.warnings.append(f"Step {trainer.global_step}: {found[topic]}")
            log.warning(self.warnings[-1])
        self._current = set(found)
        if trainer.is_global_zero:
            write_json(self.path, self.warnings)


def collapse(miou: float, best: float) -> dict[str, str]:
    if miou >= COLLAPSED_SHARE * best:
        return {}
    return {
        "collapse": f"validation has collapsed, from mIoU {best:.3f} to {miou:.3f}. best.ckpt keeps the "
        "better model. Try a lower --model.lr or a higher --model.threshold."
    }


def merging(total_variation: float | None) -> dict[str, str]:
    if total_variation is None or total_variation >= MERGED_BELOW:
        return {}
    return {
        "merged": f"the two learners have merged (total variation {total_variation:.4f}), and have "
        "nothing left to teach each other. Try more different networks or more noise."
    }


def vanishing(classes: list[str], labeled: list[int], accepted: list[int]) -> dict[str, str]:
    if not any(accepted):
        return {
            "none": "no pseudo-label was confident enough to count. If this lasts, lower --model.threshold."
        }
    shares = zip(
        classes, (n / sum(labeled) for n in labeled), (n / sum(accepted) for n in accepted), strict=True
    )
    return {
        f"class {name}": f"the class {name!r} has vanished from the pseudo-labels: {pseudo:.3%} of their "
        f"pixels, against {true:.3%} of the labelled ones. Try a higher --model.labeled_loss.balance or a "
        "lower --model.threshold, and compare with --model.unlabeled_weight 0."
        for name, true, pseudo in shares
        if pseudo * VANISHED_FACTOR < true
    }
