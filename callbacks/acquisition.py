"""Ending a fit in a query."""

import pytorch_lightning as pl

from semiseg.acquisition import Strategy
from semiseg.acquisition.query import Query, QueryResult
from semiseg.acquisition.registry import make_strategy
from semiseg.callbacks.checkpoints import Checkpoints, ran_out_of_time
from semiseg.callbacks.wandb_run import log_table, wandb_loggers
from semiseg.datamodules import SegmentationData
from semiseg.errors import UserError
from semiseg.io.files import JsonObject
from semiseg.labeling.pack import PackFormat
from semiseg.lightning_modules import Method
from semiseg.model import Model
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed


class Acquisition(pl.Callback):
    """When training is done, chooses images to label with the best checkpoint, and writes `query.json`.

    Args:
        budget: How many images.
        strategy: auto, coverage, cdal_cs, cdal_rl, activeft, revival, coreset, kmeans, entropy, margin,
            diverse_margin, random, or a class.
        options: The strategy's own settings.
        format: Pack the images, with pre-annotations, for this tool.
    """

    def __init__(
        self,
        budget: int = 20,
        strategy: Strategy | str = "auto",
        options: JsonObject | None = None,
        format: PackFormat | None = None,
    ) -> None:
        self.query = Query(make_strategy(strategy, options, has_model=True), budget, format)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Refuse a fit that has no pool to choose from."""
        if stage == "fit":
            _data_of(trainer)

    # Not on_train_end, which does not fire when a fit that had finished training is resumed.
    def on_fit_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Make the query, unless this model has made it already."""
        assert isinstance(pl_module, Method)
        if ran_out_of_time(trainer):
            return
        run, data = RunFolder(trainer.default_root_dir), _data_of(trainer)
        if not any(isinstance(callback, Checkpoints) for callback in trainer.checkpoint_callbacks):
            trainer.save_checkpoint(run.best, weights_only=True)
        pool = data.pool or Pool.load(run)
        # A query from before this model was trained, such as the first labels', is not this fit's.
        is_made = run.query.exists() and run.query.stat().st_mtime_ns >= run.best.stat().st_mtime_ns
        if not distributed.broadcast(is_made):
            model = Model(
                run.best,
                device=trainer.strategy.root_device,
                allow=pl_module.network_classes(),
                resolution="keep",
            )
            self.query.make(data.catalog, pool, run, by=model, seed=data.seed)
        if trainer.is_global_zero:
            _log_query(trainer, self.query.result(pool, run), run)


def _data_of(trainer: pl.Trainer) -> SegmentationData:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, SegmentationData):
        raise UserError("Acquisition chooses among files, so the Trainer needs a SegmentationData.")
    return data


def _log_query(trainer: pl.Trainer, query: QueryResult, run: RunFolder) -> None:
    step = trainer.global_step
    chosen = zip(query.images, query.scores, strict=True)
    rows = [[rank, path, score] for rank, (path, score) in enumerate(chosen, 1)]
    log_table(trainer.loggers, "query/images", columns=["rank", "path", "score"], rows=rows, step=step)
    if query.images:
        for logger in wandb_loggers(trainer.loggers):
            logger.log_image("query/pictures", [str(run.query_picture), str(run.pool_map)], step=step)
