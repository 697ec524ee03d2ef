"""The `select` workflow."""

from semiseg.acquisition import Strategy
from semiseg.acquisition.query import Query, QueryResult
from semiseg.acquisition.registry import make_strategy
from semiseg.acquisition.scoring import PoolScorer
from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError
from semiseg.io.files import JsonObject
from semiseg.labeling.pack import PackFormat
from semiseg.model import Model
from semiseg.networks import LightViT
from semiseg.networks.vit import DINOV2_SMALL
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runs.settings import write_settings
from semiseg.runtime import distributed
from semiseg.runtime.seeding import seed_generators
from semiseg.workflows.check import SourceSettings
from semiseg.workflows.launch import HardwareSettings, launch
from semiseg.workflows.signature import NO_SETTINGS, PathLike, workflow
from semiseg.workflows.stored_data import inherit_settings


@workflow
def select(
    *,
    data: SourceSettings = NO_SETTINGS,
    run_dir: PathLike,
    budget: int,
    strategy: Strategy | str = "auto",
    options: JsonObject | None = None,
    ckpt_path: PathLike | None = None,
    format: PackFormat | None = None,
    encoder: str = DINOV2_SMALL,
    weights: bool | str = True,
    trainer: HardwareSettings = NO_SETTINGS,
    seed_everything: int = 0,
) -> QueryResult:
    """Choose images to label, and write RUN/query.json. Images that were asked for before are left out.

    Args:
        data: The images, as for `fit`. A checkpoint's run gives the defaults.
        run_dir: Where the query and the pool's record are kept.
        budget: How many images.
        strategy: auto, coverage, cdal_cs, cdal_rl, activeft, revival, coreset, kmeans, entropy, margin,
            diverse_margin, random, or a class path.
        options: The strategy's own settings, such as '{steps: 100}'.
        ckpt_path: A trained model, to choose by and to pre-annotate with.
        format: Pack the images in RUN/to_label, for cvat, label_studio or folder.
        encoder: Without a checkpoint, the timm Vision Transformer that describes the images.
        weights: Its weights: true to download them, or a file.
        trainer: The devices that share the pool: accelerator, devices and num_nodes.
        seed_everything: The seed.
    """
    query = Query(make_strategy(strategy, options, has_model=ckpt_path is not None), budget, format)
    run = RunFolder(run_dir)
    with launch(trainer, claim=run) as device:
        seed_generators(seed_everything)
        pool = Pool.load(run)
        model = Model(ckpt_path, device=device, resolution="keep") if ckpt_path else None
        source = inherit_settings(data, model.record.data) if model else dict(data)
        with distributed.first_rank_first():
            catalog = build_catalog(DataSource(**source), pool)
            if model and catalog.labeled and catalog.classes != model.classes:
                raise UserError(
                    f"{ckpt_path} knows the classes {model.classes}, but the labels have {catalog.classes}. "
                    "Train on these labels first, or leave out --ckpt_path."
                )
            chooser = model or PoolScorer.of_encoder(
                LightViT(encoder=encoder, weights=weights), catalog, device
            )
        if distributed.rank() == 0:
            write_settings(run.data_config, {"data": source})
        query.make(catalog, pool, run, by=chooser, seed=seed_everything)
    return query.result(pool, run)
