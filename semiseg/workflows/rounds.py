"""The `rounds` workflow."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch

from semiseg.acquisition import Strategy
from semiseg.acquisition.query import Query, QueryResult
from semiseg.acquisition.registry import make_strategy
from semiseg.acquisition.scoring import PoolScorer
from semiseg.callbacks import Acquisition
from semiseg.errors import UserError, require_within
from semiseg.io.files import JsonObject, atomic_path
from semiseg.labeling.pack import PackFormat
from semiseg.runs.folder import RunFolder
from semiseg.runs.plots import label_curve
from semiseg.runs.pool import Pool
from semiseg.runs.results import curve_rows, write_table
from semiseg.runs.settings import read_settings, refuse_changes, write_settings
from semiseg.runtime import distributed
from semiseg.workflows.launch import launch
from semiseg.workflows.signature import NO_SETTINGS, Configs, PathLike, workflow
from semiseg.workflows.training_run import FitResult, TrainingRun
from semiseg.workflows.training_settings import (
    DataSettings,
    ModelSettings,
    TrainerSettings,
    WandbSettings,
    comparable,
    with_defaults,
)

MOST_ROUNDS = 100
Status = Literal["finished", "waiting for labels", "out of time", "pool used up"]
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class RoundsResult:
    """Where the rounds stand."""

    run_dir: Path
    status: Status
    fits: list[FitResult]
    """The rounds that have trained to the end."""
    query: QueryResult | None
    """The latest query."""


@workflow
def rounds(
    config: Configs = (),
    *,
    budget: int,
    rounds: int,
    data: DataSettings = NO_SETTINGS,
    run_dir: PathLike | None = None,
    strategy: Strategy | str = "auto",
    options: JsonObject | None = None,
    format: PackFormat | None = None,
    simulate: bool = False,
    warm_start: bool = False,
    model: ModelSettings = NO_SETTINGS,
    trainer: TrainerSettings = NO_SETTINGS,
    wandb: WandbSettings = NO_SETTINGS,
    seed_everything: int = 0,
    checkpoint_minutes: float = 10.0,
    labels_from: PathLike | None = None,
) -> RoundsResult:
    """Train, select, label and repeat. It stops at each query, and the same command continues.

    Args:
        config: As for `fit`.
        budget: Images to label in each round.
        rounds: How many rounds. It may be raised later.
        data: As for `fit`.
        run_dir: The folder of all the rounds. By default runs/CONFIG.
        strategy: As for `select`.
        options: The strategy's own settings.
        format: Pack each query for cvat, label_studio or folder.
        simulate: Answer each query from masks that are on disk.
        warm_start: Start each round from the last round's model.
        model: As for `fit`.
        trainer: As for `fit`.
        wandb: As for `fit`.
        seed_everything: The seed.
        checkpoint_minutes: The longest time between two saves.
        labels_from: Must be empty, since rounds keep their own record.
    """
    require_within(1, MOST_ROUNDS, rounds=rounds)
    if labels_from:
        raise UserError(f"`rounds` keeps its own record. Use --run_dir {labels_from} to continue from it.")
    assert run_dir is not None  # It has been named after the config.
    folder = RunFolder(run_dir)
    groups = with_defaults({"model": model, "data": data, "trainer": trainer, "wandb": wandb})
    loop = _Rounds(
        folder=folder,
        fit_settings=groups | {"seed_everything": seed_everything, "checkpoint_minutes": checkpoint_minutes},
        acquisition=Acquisition(budget, make_strategy(strategy, options, has_model=True), format=format),
        is_auto=strategy == "auto",
        simulate=simulate,
        warm_start=warm_start,
    )
    own_settings = {
        "run_dir": run_dir,
        "strategy": strategy,
        "options": options,
        "budget": budget,
        "rounds": rounds,
        "simulate": simulate,
        "warm_start": warm_start,
        "format": format,
    }
    with launch(groups["trainer"], claim=folder) as device:
        _keep_settings(folder, loop.fit_settings | own_settings)
        status = loop.run(rounds, device)
    queried = [each for each in folder.rounds().values() if each.query.exists()]
    return RoundsResult(
        run_dir=folder.path,
        status=status,
        fits=[FitResult.read(each) for each in folder.rounds().values() if each.is_finished()],
        query=loop.acquisition.query.result(Pool.load(folder), queried[-1]) if queried else None,
    )


@dataclass
class _Rounds:
    folder: RunFolder
    fit_settings: JsonObject
    acquisition: Acquisition
    is_auto: bool
    simulate: bool
    warm_start: bool

    def run(self, count: int, device: torch.device) -> Status:
        asked: list[str] = []
        for number in range(count):
            current = self.folder.round(number)
            if not distributed.broadcast(_is_complete(current)):
                status = self._run_round(number, asked, device)
                if status != "finished":
                    return status
            chosen = current.read_query()
            asked += chosen
            if distributed.rank() == 0:
                _write_curve(self.folder)
            if not chosen:
                log.info("The pool is used up.")
                return "pool used up"
        log.info(f"All {count} rounds in {self.folder} have finished. Raise --rounds to continue.")
        return "finished"

    def _run_round(self, number: int, asked: list[str], device: torch.device) -> Status:
        current = self.folder.round(number)
        run = TrainingRun(self.fit_settings, current, parent=self.folder)
        pool = Pool.load(self.folder)
        run.scan(pool, revealed=asked if self.simulate else None)
        catalog = run.data.catalog
        has_begun = distributed.broadcast(current.path.exists())
        labeled = {sample.path for sample in (*catalog.labeled, *catalog.val)}
        if not self.simulate and not has_begun and (pending := _unanswered_query(pool, labeled)):
            log.info(
                f"Waiting for labels for {len(pending)} images, such as {pending[0]}. Import them, or put "
                "their masks with the others. Then run this command again."
            )
            return "waiting for labels"

        log.info(f"{current.path.name}: {len(catalog.labeled)} labelled images.")
        if not catalog.labeled:
            self._select_first_labels(run, pool, device)
            return "finished"
        run.set_acquisition(self.acquisition)
        earlier = [self.folder.round(each) for each in range(number)]
        latest = next((each for each in reversed(earlier) if each.best.exists()), None)
        result = run.train(device, warm_start=latest if self.warm_start else None)
        return "finished" if result.finished else "out of time"

    def _select_first_labels(self, run: TrainingRun, pool: Pool, device: torch.device) -> None:
        """Choose by the config's own encoder, and by `auto` if the strategy needs a trained model."""
        query = self.acquisition.query
        if self.is_auto or query.strategy.needs_model:
            query = Query(make_strategy("auto", options=None, has_model=False), query.budget, query.format)
        network = list(run.method.students.values())[-1]
        with distributed.first_rank_first():
            scorer = PoolScorer.of_encoder(network, run.data.catalog, device)
        query.make(run.data.catalog, pool, run.folder, by=scorer, seed=run.data.seed)


def _keep_settings(folder: RunFolder, settings: JsonObject) -> None:
    """Write `rounds.yaml`. Once a round has left something, refuse settings that differ from it."""
    path = folder.rounds_config
    if any(each.last.exists() or each.query.exists() for each in folder.rounds().values()):
        remedy = f"Undo the change (--config {path} gives its own settings), or give a new --run_dir."
        refuse_changes(comparable(read_settings(path)), settings, folder=folder.path, remedy=remedy)
    if distributed.rank() == 0 and (not path.exists() or read_settings(path) != settings):
        write_settings(path, settings)


def _is_complete(current: RunFolder) -> bool:
    only_selected = not current.config.exists()
    return current.query.exists() and (only_selected or current.is_finished())


def _unanswered_query(pool: Pool, labeled: set[str]) -> list[str]:
    """Return the pending images of the latest query, unless any of it has been answered."""
    latest_round = max((entry.round for entry in pool.entries.values()), default=None)
    latest = {path: entry for path, entry in pool.entries.items() if entry.round == latest_round}
    if any(path in labeled or entry.status == "done" for path, entry in latest.items()):
        return []
    return [path for path, entry in latest.items() if entry.status == "pending"]


def _write_curve(folder: RunFolder) -> None:
    rows, table = curve_rows(folder), folder.curve_table
    written_rows = len(table.read_text().splitlines()) - 1 if table.exists() else 0
    if rows and len(rows) != written_rows:
        with atomic_path(folder.curve_picture) as temporary:
            label_curve({"": rows}).savefig(temporary)
        write_table(table, rows)
