"""The `select` command."""

from pathlib import Path
from typing import Any

import torch

from semiseg.acquisition.query import PackFormat, Query
from semiseg.acquisition.scoring import PoolScorer
from semiseg.datasets.catalog import Catalog, build_catalog
from semiseg.datasets.checks import value_range
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.io.images import read_image
from semiseg.model import Model
from semiseg.networks import LightViT, Network
from semiseg.networks.vit import DINOV2_SMALL
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed
from semiseg.workflows.launch import Hardware, ranks
from semiseg.workflows.stored_data import inherit_settings


def select(
    data: DataSource,
    run_dir: str,
    budget: int,
    strategy: str = "auto",
    ckpt_path: str | None = None,
    format: PackFormat | None = None,
    options: dict[str, Any] | None = None,
    encoder: str = DINOV2_SMALL,
    weights: bool | str = True,
    trainer: Hardware = Hardware(),
    seed_everything: int = 0,
) -> None:
    """Choose images to label, and write RUN/query.json. Images that were asked for before are left out.

    Args:
        data: The images.
        run_dir: Where the query and the pool's record are kept.
        budget: How many images.
        strategy: auto, coverage, cdal_cs, cdal_rl, activeft, revival, coreset, kmeans, entropy, margin
            or random.
        ckpt_path: A trained model, to choose by and to pre-annotate with.
        format: Pack the images for this tool, in RUN/to_label.
        options: The strategy's own settings.
        encoder: Without a checkpoint, the timm Vision Transformer that describes the images.
        weights: Its weights: true to download them, or a file.
        trainer: The devices that share the pool.
        seed_everything: The seed.
    """
    query, folder = Query(budget, strategy, options or {}, format), Path(run_dir).expanduser()
    query.check(has_model=ckpt_path is not None)
    with ranks(vars(trainer), folder) as device:
        torch.manual_seed(seed_everything)
        pool = Pool.load(folder)
        model = Model(ckpt_path, device=device) if ckpt_path else None
        if model:
            inherit_settings(data, model.stored["data"])
        with distributed.first_rank_first():
            catalog = build_catalog(data, pool)
            if model and catalog.labeled and catalog.classes != model.classes:
                raise UserError(
                    f"{ckpt_path} knows the classes {model.classes}, but the labels have {catalog.classes}. "
                    "Train on these labels first, or leave out --ckpt_path."
                )
            source = model or untrained_scorer(LightViT(encoder=encoder, weights=weights), catalog, device)
        query.make(catalog, source, pool, folder, seed_everything)


def untrained_scorer(network: Network, catalog: Catalog, device: torch.device) -> PoolScorer:
    """Describes a pool with the encoder alone. A few readable images tell the bands and their range."""
    paths = [*catalog.unlabeled, *(sample.path for sample in catalog.labeled)]
    bands = {}
    for path in paths[:: max(1, len(paths) // 16)]:
        try:
            bands[catalog.root / path] = read_image(catalog.root / path).shape[2]
        except UserError:  # it is named when the pool is scored
            continue
    if not bands:
        raise UserError(f"Found no readable image to choose from in {catalog.root}. Run `check` to see why.")
    limits = value_range(bands)
    spec = DataSpec(["any"], next(iter(bands.values())), [*limits] if limits else None)
    return PoolScorer(network.build(1, spec.bands).to(device).eval(), spec, trained=False)
