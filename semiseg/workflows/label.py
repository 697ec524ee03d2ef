"""The `label` workflow."""

import logging
import shlex
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from semiseg.acquisition import Strategy
from semiseg.acquisition.registry import make_strategy
from semiseg.acquisition.strategies import Coverage, Revival
from semiseg.clicks.server import serve
from semiseg.clicks.session import Session
from semiseg.clicks.simulation import simulate_answers
from semiseg.clicks.tokens import TokenSource
from semiseg.datasets.catalog import Catalog, build_catalog
from semiseg.datasets.checks import inspect_files
from semiseg.datasets.resolution import working_scale
from semiseg.datasets.source import DataSource, ScaledSource
from semiseg.errors import UserError, require_within
from semiseg.inference.spec import DataSpec
from semiseg.io.files import JsonObject
from semiseg.io.parsing import Group, Settings
from semiseg.networks import LightViT
from semiseg.networks.vit import DINOV2_SMALL
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runs.settings import read_settings, write_settings
from semiseg.runtime import hardware
from semiseg.runtime.seeding import seed_generators
from semiseg.workflows.signature import NO_SETTINGS, PathLike, default_recipe, workflow

CACHE_GB = 16
REVIVAL_POINTS = 8000
"""On a larger graph, a CPU takes longer to choose the questions than a person takes to answer them."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LabelResult:
    """The answers so far."""

    run_dir: Path
    counts: dict[str, int]
    """The answers for each class, with `__ignore__` for "cannot tell"."""
    scores: list[list[float]]
    """The quick model's history: answers, mIoU, and the two ends of its 90% interval."""


@workflow
def label(
    *,
    data: Annotated[Settings, Group("data", ScaledSource)] = NO_SETTINGS,
    run_dir: PathLike,
    port: int = 0,
    strategy: Strategy | str = "diverse_margin",
    options: JsonObject | None = None,
    simulate: bool = False,
    clicks: int | None = None,
    error_rate: float = 0.0,
    encoder: str = DINOV2_SMALL,
    weights: bool | str = True,
    seed_everything: int = 0,
) -> LabelResult:
    """Label by naming the class of one point at a time, on a page in your browser.

    Args:
        data: The images, as for `fit`.
        run_dir: Where the answers are kept, as points.csv. The same command continues.
        port: The page's port on 127.0.0.1. By default a free one.
        strategy: diverse_margin, revival, cdal_cs, margin, entropy, random, or a class path.
        options: The strategy's own settings.
        simulate: Answer from the pool's masks on disk, with no page.
        clicks: How many answers to simulate in all.
        error_rate: The share of the simulated answers that are a wrong class.
        encoder: The timm Vision Transformer that describes the points.
        weights: Its weights: true to download them, or a file.
        seed_everything: The seed.
    """
    require_within(0, 1, error_rate=error_rate)
    require_within(0, 65535, port=port)
    require_within(1, None, clicks=clicks)
    if simulate != (clicks is not None) or (error_rate and not simulate):
        raise UserError("--simulate needs --clicks N, and --clicks and --error_rate need --simulate.")
    chooser, run = make_strategy(strategy, options, has_model=True), RunFolder(run_dir)
    if isinstance(chooser, Coverage):
        raise UserError("coverage, which auto stands for, chooses whole images. Leave --strategy out.")
    if isinstance(chooser, Revival) and "max_pool" not in (options or {}):
        chooser = replace(chooser, max_pool=REVIVAL_POINTS)
    source = ScaledSource(**{"working_size": read_settings(default_recipe())["data"]["working_size"], **data})
    with run.claim():
        seed_generators(seed_everything)
        pool = Pool.load(run)
        if run.points.exists() and pool.is_simulated != simulate:
            whose = "simulated" if pool.is_simulated else "a person's"
            raise UserError(
                f"The answers in {run} are {whose}, and the two must not mix. Give a new --run_dir."
            )
        pool.is_simulated = simulate
        catalog = build_catalog(source, pool)
        pool.root = str(catalog.root.resolve())
        spec = _spec_of(catalog, source)
        network = LightViT(encoder=encoder, weights=weights, frozen=True, cache_gb=CACHE_GB)
        network.build(classes=1, bands=spec.bands).to(hardware.best_device()).eval()
        hidden = _with_hidden_masks(source, catalog) if simulate else None
        if hidden:
            catalog.classes_of_dataset = hidden.classes
        session = Session(catalog, pool, TokenSource(catalog.root, network, spec, seed_everything), chooser)
        if not session.images:
            raise UserError(f"Every image in {catalog.root} has a label, so there is nothing to ask about.")
        write_settings(run.data_config, {"data": {**data, "root": pool.root}})
        if hidden and clicks:
            masks = {sample.path: sample for sample in hidden.labeled}
            simulate_answers(session, masks, hidden.classes, clicks, error_rate)
        else:
            fit = [
                "semiseg",
                "fit",
                "--config",
                run.data_config,
                "--labels_from",
                run,
                "--run_dir",
                run.next_fit(),
            ]
            serve(session, port, fit_command=shlex.join(map(str, fit)))
    counts = Counter(point.name for point in session.answers.points)
    log.info(f"{counts.total()} answers are in {run.points}.")
    return LabelResult(run.path, dict(counts), session.history)


def _spec_of(catalog: Catalog, source: ScaledSource) -> DataSpec:
    findings = inspect_files(catalog)
    findings.raise_errors()
    scale, _ = working_scale(findings.sizes, source.working_size, findings.widths, source.min_width)
    return DataSpec(["any"], findings.bands, findings.value_range, scale)


def _with_hidden_masks(source: DataSource, catalog: Catalog) -> Catalog:
    """Open the pool's masks, which only the simulated annotator sees."""
    asked = [*catalog.unlabeled, *(sample.path for sample in (*catalog.labeled, *catalog.val))]
    return build_catalog(source, revealed=asked)
