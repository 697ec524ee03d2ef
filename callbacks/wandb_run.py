"""Weights & Biases. Nothing here does anything unless the user has asked for it."""

import logging
import os
import threading
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import numpy as np
from pytorch_lightning.loggers import Logger, WandbLogger

from semiseg.errors import Interrupted
from semiseg.io.files import JsonObject, write_text
from semiseg.runs.folder import RunFolder
from semiseg.runtime import distributed

FINISH_SECONDS = 600
"""How long a finished run waits for its uploads. What is left stays on disk, for `wandb sync`."""
TABLE_SECONDS = 5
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

    def logger(self, run: RunFolder, config: JsonObject, parent: RunFolder | None = None) -> WandbLogger:
        """Make a logger that continues the same W&B run whenever this folder's job is restarted."""
        import wandb

        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        os.environ.setdefault("WANDB_FINISH_TIMEOUT", str(FINISH_SECONDS))
        upload = f"wandb sync {run}/wandb/offline-run-*"
        mode = _mode()
        if mode == "offline":
            log.info(f"W&B logs offline. After wandb login, run: {upload}")
        try:
            return self._start(run, config, parent, mode)
        except wandb.errors.CommError as error:
            cause = str(error).partition("\n")[0]
            log.warning(f"W&B could not start online, and logs offline: {cause}\nLater, run: {upload}")
            wandb.teardown()  # The client still holds the run's id.
            return self._start(run, config, parent, "offline")

    def _start(self, run: RunFolder, config: JsonObject, parent: RunFolder | None, mode: str) -> WandbLogger:
        folder_name = run.path.resolve().name
        name, group = self.name or folder_name, self.group
        if parent:
            name = f"{self.name} {folder_name}" if self.name else folder_name
            group = group or f"{parent.path.resolve().name}-{_lasting_id(parent)}"
        logger = WandbLogger(
            name=name,
            save_dir=run.path,
            mode=mode,
            id=_lasting_id(run),
            project=self.project,
            entity=self.entity,
            group=group,
            config=config,
        )
        _ = logger.experiment  # Reading it starts the run.
        return logger


def _lasting_id(run: RunFolder) -> str:
    if not run.wandb_id.exists():
        write_text(run.wandb_id, uuid.uuid4().hex[:8])
    return run.wandb_id.read_text().strip()


def _mode() -> str:
    import wandb

    mode = os.environ.get("WANDB_MODE", "").lower().replace("dryrun", "offline") or "online"
    if mode in ("offline", "disabled"):
        return mode
    return mode if wandb.login(prompt=False, verify=False) else "offline"


def wandb_loggers(loggers: Iterable[Logger]) -> list[WandbLogger]:
    """Return those of the loggers that go to W&B."""
    return [logger for logger in loggers if isinstance(logger, WandbLogger)]


def log_overlays(
    loggers: Iterable[Logger],
    key: str,
    panels: Sequence[tuple[np.ndarray, dict[str, np.ndarray]]],
    *,
    classes: Sequence[str],
    step: int,
) -> None:
    """Log images, each with named masks that can be switched on and off."""
    labels = dict(enumerate(classes))
    for logger in wandb_loggers(loggers):
        layers = [
            {name: {"mask_data": mask, "class_labels": labels} for name, mask in masks.items()}
            for _, masks in panels
        ]
        logger.log_image(key, [image for image, _ in panels], step=step, masks=layers)


def log_table(
    loggers: Iterable[Logger], key: str, *, columns: list[str], rows: list[list[object]], step: int
) -> None:
    """Log a table."""
    for logger in wandb_loggers(loggers):
        _send_table(partial(logger.log_table, key, columns, rows, step=step))


def log_results(loggers: Iterable[Logger], metrics: JsonObject, curve: Sequence[JsonObject]) -> None:
    """Log the final figures as the run's summary, and the rounds so far as a chart."""
    for logger in wandb_loggers(loggers):
        import wandb

        logger.experiment.summary.update(metrics)
        if curve:
            table = wandb.Table(columns=list(curve[0]), data=[list(row.values()) for row in curve])
            chart = wandb.plot.line(table, x="labels", y="val/miou", title="mIoU against labels")
            _send_table(partial(logger.experiment.log, {"rounds/miou_against_labels": chart}))


def _send_table(send: Callable[[], None]) -> None:
    """Unlike figures and images, a table waits for the server. In an outage, training must not."""

    def attempt() -> None:
        try:
            send()
        except Exception as error:  # The client raises many kinds.
            log.warning(f"A table did not reach W&B: {error}")

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(TABLE_SECONDS)


@contextmanager
def finishing_runs(loggers: Iterable[Logger]) -> Iterator[None]:
    """Finish the W&B runs afterwards, or the next round would log into this one's."""
    runs = [logger.experiment for logger in wandb_loggers(loggers)] if distributed.rank() == 0 else []
    exit_code = 1
    try:
        yield
        exit_code = 0
    except Interrupted:
        for run in runs:
            run.mark_preempting()
        raise
    finally:
        for run in runs:
            run.finish(exit_code=exit_code)
