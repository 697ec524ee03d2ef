"""Ends a fit in a query."""

from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from semiseg.acquisition.query import PackFormat, Query
from semiseg.callbacks.checkpoints import out_of_time
from semiseg.callbacks.wandb_run import log_table, wandb_loggers
from semiseg.io.files import read_json
from semiseg.model import Model
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed


class Acquisition(pl.Callback):
    """When training is done, chooses images to label with the best checkpoint, and writes `query.json`.

    Args:
        budget: How many images.
        strategy: auto, coverage, cdal_cs, cdal_rl, activeft, revival, coreset, kmeans, entropy, margin
            or random.
        options: The strategy's own settings.
        format: Pack the images, with pre-annotations, for this tool.
    """

    def __init__(
        self,
        budget: int = 20,
        strategy: str = "auto",
        options: dict[str, Any] | None = None,
        format: PackFormat | None = None,
    ) -> None:
        self.query = Query(budget, strategy, options or {}, format)
        self.query.check(has_model=True)

    # Not on_train_end, which does not fire when a fit that had finished training is resumed.
    def on_fit_end(self, trainer: Any, pl_module: Any) -> None:
        if out_of_time(trainer):
            return
        folder, data = Path(trainer.default_root_dir), trainer.datamodule
        query = folder / "query.json"
        best = folder / "checkpoints" / "best.ckpt"
        # A query from before this model was trained, such as the first labels', is not this fit's.
        if not distributed.gathered(query.exists() and query.stat().st_mtime_ns >= best.stat().st_mtime_ns)[
            0
        ]:
            model = Model(best, device=trainer.strategy.root_device, allow=pl_module.network_classes())
            self.query.make(data.catalog, model, data.pool or Pool.load(folder), folder, data.seed)
        if trainer.is_global_zero:
            rows = [[rank, x["path"], x["score"]] for rank, x in enumerate(read_json(query)["images"], 1)]
            log_table(trainer.loggers, "query/images", ["rank", "path", "score"], rows, trainer.global_step)
            for logger in wandb_loggers(trainer.loggers) if rows else ():
                pictures = [str(folder / "pictures" / name) for name in ("query.png", "pool_map.png")]
                logger.log_image("query/pictures", pictures, trainer.global_step)
