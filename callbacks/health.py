"""Warnings, in plain words, when a run goes wrong."""

import logging

import pytorch_lightning as pl

from semiseg.io.files import JsonObject, write_json
from semiseg.lightning_modules import Method
from semiseg.runs.folder import RunFolder

VANISHED_FACTOR = 20
MERGED_BELOW = 0.002
COLLAPSED_SHARE = 0.75
Warnings = dict[str, str]
"""Messages by topic. A topic is reported when it appears, and not again while it lasts."""
log = logging.getLogger(__name__)


class Health(pl.Callback):
    """At each validation, logs the pseudo-labels' classes, and keeps its warnings in `health.json`."""

    def __init__(self, run: RunFolder) -> None:
        self.run = run
        self.best_miou = 0.0
        self.warnings: list[str] = []
        self._current_topics: set[str] = set()

    def state_dict(self) -> JsonObject:
        """Return the best score and the warnings so far."""
        return {"best_miou": self.best_miou, "warnings": self.warnings}

    def load_state_dict(self, state_dict: JsonObject) -> None:
        """Take up the best score and the warnings so far."""
        self.best_miou, self.warnings = state_dict["best_miou"], state_dict["warnings"]

    def on_validation_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Apply each rule."""
        assert isinstance(pl_module, Method)
        if trainer.sanity_checking:
            return
        spec, statistics = pl_module.spec, pl_module.statistics
        found = check_collapse(pl_module.val_miou, self.best_miou)
        found |= check_merging(statistics.latest.get("pseudo/total_variation"))
        self.best_miou = max(self.best_miou, pl_module.val_miou)
        if counts := statistics.take_class_counts():
            predicted, accepted = counts
            # Points are chosen for being unusual, so they do not say how common a class is.
            has_points = getattr(getattr(trainer, "datamodule", None), "partly_labeled", None)
            labeled = None if has_points else spec.class_pixels
            found |= check_classes(spec.classes, labeled=labeled, accepted=accepted)
            shares = {}
            for index, name in enumerate(spec.classes):
                shares[f"pseudo/share/{name}"] = accepted[index] / max(1, sum(accepted))
                shares[f"pseudo/accepted/{name}"] = accepted[index] / max(1, predicted[index])
            pl_module.log_at_step(shares)
        for topic in sorted(found.keys() - self._current_topics):
            self.warnings.append(f"Step {trainer.global_step}: {found[topic]}")
            log.warning(self.warnings[-1])
        self._current_topics = set(found)
        if trainer.is_global_zero:
            write_json(self.run.health, self.warnings)


def check_collapse(miou: float, best: float) -> Warnings:
    """Warn if validation has fallen far below its best."""
    if miou >= COLLAPSED_SHARE * best:
        return {}
    return {
        "collapse": f"validation has collapsed, from mIoU {best:.3f} to {miou:.3f}. best.ckpt keeps the "
        "better model. Try a lower --model.lr."
    }


def check_merging(total_variation: float | None) -> Warnings:
    """Warn if two learners predict the same."""
    if total_variation is None or total_variation >= MERGED_BELOW:
        return {}
    return {
        "merged": f"the two learners have merged (total variation {total_variation:.4f}), and have "
        "nothing left to teach each other. Try more different networks or more noise."
    }


def check_classes(classes: list[str], labeled: list[int] | None, accepted: list[int]) -> Warnings:
    """Warn if no pseudo-label counts, or of each class with far less of them than of the labelled pixels."""
    if not any(accepted):
        return {
            "none": "no pseudo-label was confident enough to count. If this lasts, lower --model.threshold."
        }
    if labeled is None:
        return {}
    found = {}
    for index, name in enumerate(classes):
        labeled_share, accepted_share = labeled[index] / sum(labeled), accepted[index] / sum(accepted)
        if accepted_share * VANISHED_FACTOR < labeled_share:
            found[f"class {name}"] = (
                f"the class {name!r} has vanished from the pseudo-labels: {accepted_share:.3%} of their "
                f"pixels, against {labeled_share:.3%} of the labelled ones. Try a higher "
                "--model.labeled_loss.balance or a lower --model.threshold, and compare with --control."
            )
    return found
