"""Weights & Biases. Nothing here does anything unless the user has asked for it."""

import logging
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pytorch_lightning.loggers import Logger, WandbLogger
from requests.utils import get_netrc_auth

from semiseg.io.files import write_text
from semiseg.runtime import distributed

log = logging.getLogger(__name__)


@dataclass
class Wandb:
    """Logging to Weights & Biases.

    Args:
        project: The W&B project. Without one, W&B is not used.
        entity: The team or user.
        name: The run's name. By default the run folder's.
        group: The run's group. By default, the rounds of one folder form a group.
    """

    project: str | None = None
    entity: str | None = None
    name: str | None = None
    group: str | None = None

    def logger(self, run_dir: Path, config: dict[str, Any], parent: Path | None = None) -> WandbLogger:
        """A logger that goes on in the same W&B run whenever this folder's job is restarted."""
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        offline = os.environ.get("WANDB_MODE", "").lower() in ("offline", "dryrun") or not _has_key()
        if offline:
            log.info(
                f"W&B logs offline. After wandb login, run: wandb sync --append {run_dir}/wandb/offline-run-*"
            )
        group = self.group or (parent and f"{parent.resolve().name}-{_lasting_id(parent)}")
        name = " ".join(
            filter(None, [self.name, run_dir.resolve().name if parent or not self.name else None])
        )
        settings: dict[str, Any] = {"entity": self.entity, "group": group, "config": config}
        return WandbLogger(
            name, run_dir, offline=offline, id=_lasting_id(run_dir), project=self.project, **settings
        )


def _lasting_id(folder: Path) -> str:
    path = folder / "wandb_id.txt"
    if not path.exists():
        write_text(path, uuid.uuid4().hex[:8])
    return path.read_text().strip()


def _has_key() -> bool:
    host = os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")
    return bool(
        os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE") or get_netrc_auth(host)
    )


def wandb_loggers(loggers: Iterable[Logger]) -> list[WandbLogger]:
    return [logger for logger in loggers if isinstance(logger, WandbLogger)]


def log_overlays(
    loggers: Iterable[Logger],
    key: str,
    panels: Sequence[tuple[np.ndarray, dict[str, np.ndarray]]],
    classes: Sequence[str],
    step: int,
) -> None:
    labels = dict(enumerate(classes))
    for logger in wandb_loggers(loggers):
        masks = [
            {name: {"mask_data": m, "class_labels": labels} for name, m in layers.items()}
            for _, layers in panels
        ]
        logger.log_image(key, [image for image, _ in panels], step, masks=masks)


def log_table(
    loggers: Iterable[Logger], key: str, columns: list[str], rows: list[list[Any]], step: int
) -> None:
    for logger in wandb_loggers(loggers):
        logger.log_table(key, columns, rows, step=step)


def log_results(loggers: Iterable[Logger], metrics: dict[str, Any], curve: Sequence[dict[str, Any]]) -> None:
    """The final figures as the run's summary, and the rounds so far as a chart."""
    for logger in wandb_loggers(loggers):
        import wandb

        logger.experiment.summary.update(metrics)
        if curve:
            table = wandb.Table([*curve[0]], [[*row.values()] for row in curve])
            chart = wandb.plot.line(table, "labels", "val/miou", title="mIoU against labels")
            logger.experiment.log({"rounds/miou_against_labels": chart})


@contextmanager
def closing_runs(loggers: Iterable[Logger]) -> Iterator[None]:
    """Finish the W&B runs afterwards, or the next round would log into this one's."""
    with ExitStack() as stack:
        for logger in wandb_loggers(loggers) if distributed.rank() == 0 else ():
            stack.enter_context(logger.experiment)
        yield
