"""The `rounds` command."""

import csv
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.cli import LightningArgumentParser

from semiseg import acquisition
from semiseg.acquisition.query import PackFormat, Query
from semiseg.acquisition.registry import WITHOUT_MODEL
from semiseg.callbacks import Acquisition
from semiseg.errors import UserError, require_within
from semiseg.io.files import atomic_path, read_json
from semiseg.runs.folder import read_settings, refuse_changes, write_settings
from semiseg.runs.plots import label_curve
from semiseg.runs.pool import Pool
from semiseg.runs.results import curve_rows
from semiseg.runtime import distributed
from semiseg.workflows.experiment import Experiment
from semiseg.workflows.fit import Fit, is_finished
from semiseg.workflows.launch import ranks
from semiseg.workflows.select import untrained_scorer
from semiseg.workflows.trainers import as_list

log = logging.getLogger(__name__)
OWN_OPTIONS = ("strategy", "budget", "rounds", "simulate", "warm_start", "format", "options")


class Rounds(Experiment):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        super().add_arguments_to_parser(parser)
        parser.add_argument("--strategy", default="auto", help=f"auto, {', '.join(acquisition.STRATEGIES)}.")
        parser.add_argument("--options", type=dict[str, Any] | None, help="The strategy's own settings.")
        parser.add_argument("--budget", type=int, required=True, help="Images to label per round.")
        parser.add_argument(
            "--rounds", type=int, required=True, help="How many rounds. It may be raised later."
        )
        parser.add_argument("--simulate", type=bool, default=False, help="Reveal masks that are on disk.")
        parser.add_argument(
            "--warm_start", type=bool, default=False, help="Start from the last round's model."
        )
        parser.add_argument("--format", type=PackFormat | None, help="Pack each query for this tool.")

    def run(self, device: torch.device) -> None:
        self.generate_data()
        self._keep_settings()
        asked: list[str] = []
        for number in range(self.config.rounds):
            folder = self.run_dir / f"round_{number:02d}"
            if not distributed.gathered(_is_complete(folder))[0] and not self._play(folder, asked, device):
                return
            latest = [image["path"] for image in read_json(folder / "query.json")["images"]]
            asked += latest
            if distributed.rank() == 0:
                write_curve(self.run_dir)
            if not latest:
                log.info("The pool is used up.")
                return
        log.info(f"All {self.config.rounds} rounds in {self.run_dir} have finished. Raise --rounds to go on.")

    def _keep_settings(self) -> None:
        path = self.run_dir / "rounds.yaml"
        started = any(self.run_dir.glob("round_*/checkpoints/last.ckpt")) or any(
            self.run_dir.glob("round_*/query.json")
        )
        if started:
            remedy = f"Undo the change (--config {path} gives its own settings), or give a new --run_dir."
            refuse_changes(self.stored_settings(path), self.settings, self.run_dir, remedy)
        if distributed.rank() == 0 and (not path.exists() or read_settings(path) != self.settings):
            write_settings(path, self.settings)

    def _play(self, folder: Path, asked: list[str], device: torch.device) -> bool:
        """Run one round, and say whether it got to its query."""
        config = self.config
        settings = {name: value for name, value in self.settings.items() if name not in OWN_OPTIONS}
        fit = Fit(*self.fresh_parts(), settings, self.stored_settings, folder, device, parent=self.run_dir)
        pool = Pool.load(self.run_dir)
        with distributed.first_rank_first():
            fit.data.scan(pool, revealed=asked if config.simulate else None)
        catalog = fit.data.catalog
        if not config.simulate and self._awaits_labels(
            pool, {x.path for x in (*catalog.labeled, *catalog.val)}, folder
        ):
            return False
        log.info(f"{folder.name}: {len(catalog.labeled)} labelled images.")
        if not catalog.labeled:
            usable = config.strategy in WITHOUT_MODEL
            strategy, options = (config.strategy, config.options) if usable else ("auto", None)
            network = [*fit.method.students.values()][-1]
            with distributed.first_rank_first():
                scorer = untrained_scorer(network, catalog, device)
            Query(config.budget, strategy, options or {}, config.format).make(
                catalog, scorer, pool, folder, fit.data.seed
            )
            return True
        others = [
            each for each in as_list(fit.trainer_options["callbacks"]) if not isinstance(each, Acquisition)
        ]
        ours = Acquisition(config.budget, config.strategy, config.options, config.format)
        fit.trainer_options["callbacks"] = [*others, ours]
        earlier = [
            path for path in self.run_dir.glob("round_*/checkpoints/best.ckpt") if path.parents[1] < folder
        ]
        fit.warm_start = max(earlier, default=None) if config.warm_start else None
        fit.run()
        return is_finished(folder)

    def _awaits_labels(self, pool: Pool, labeled: set[str], folder: Path) -> bool:
        """Whether the latest query is still wholly unanswered. A round that has begun is not held up."""
        newest = max((entry.round for entry in pool.entries.values()), default=None)
        latest = {path: entry for path, entry in pool.entries.items() if entry.round == newest}
        answered = any(path in labeled or entry.status == "done" for path, entry in latest.items())
        pending = [path for path, entry in latest.items() if entry.status == "pending"]
        if answered or not pending or folder.exists():
            return False
        log.info(
            f"Waiting for labels for {len(pending)} images, such as {pending[0]}. Put their masks with the "
            f"others, or run `import EXPORT --run_dir {self.run_dir}`. Then run this command again."
        )
        return True


def main(command: str, args: Sequence[str]) -> None:
    rounds = Rounds(command, args)
    config = rounds.config
    require_within(1, 100, rounds=config.rounds)
    Query(config.budget, config.strategy, config.options or {}).check(has_model=True)
    if config.labels_from:
        raise UserError(
            f"`rounds` keeps its own record. Use --run_dir {config.labels_from} to go on from those labels."
        )
    with ranks(rounds.settings["trainer"], rounds.run_dir) as device:
        rounds.run(device)


def _is_complete(folder: Path) -> bool:
    only_selected = not (folder / "config.yaml").exists()
    return (folder / "query.json").exists() and (only_selected or is_finished(folder))


def write_curve(run_dir: Path) -> None:
    """`curve.csv` and `curve.png`: mIoU against labels."""
    rows, table = curve_rows(run_dir), run_dir / "curve.csv"
    if not rows or (table.exists() and len(table.read_text().splitlines()) == len(rows) + 1):
        return
    with atomic_path(run_dir / "curve.png") as partial:
        label_curve({"": [rows]}).savefig(partial)
    with atomic_path(table) as partial, partial.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
