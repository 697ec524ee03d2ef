"""Making a query: score the pool, choose, record and pack."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

import torch

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.pictures import MAX_TILES, contact_sheet, pool_map
from semiseg.acquisition.registry import name_of
from semiseg.acquisition.scoring import PoolScorer
from semiseg.acquisition.strategies.base import Strategy
from semiseg.datasets.catalog import Catalog
from semiseg.errors import UserError, first_few, require_within
from semiseg.io.files import write_json
from semiseg.io.images import read_image
from semiseg.io.pictures import to_rgb
from semiseg.labeling.pack import PackFormat, expected_export, pack_query
from semiseg.model import Model
from semiseg.runs.folder import RunFolder, read_record
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed
from semiseg.runtime.seeding import derive_seed

_NOT_UTF8 = re.compile("[\udc80-\udcff]")
"""How Python keeps the bytes of a file name that it cannot decode."""
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class QueryResult:
    """The images to label next."""

    images: list[str]
    """Their paths from the data's root, in priority order."""
    scores: list[float]
    run_dir: Path
    """The run that their labels are imported into."""
    export: Path | None
    """If they were packed for a tool, where its instructions ask for the finished labels to be."""


@dataclass
class Query:
    """What to ask for. Every rank calls `make`, and the first one writes."""

    strategy: Strategy
    budget: int
    format: PackFormat | None = None

    def __post_init__(self) -> None:
        require_within(1, None, budget=self.budget)

    def make(
        self, catalog: Catalog, pool: Pool, run: RunFolder, *, by: Model | PoolScorer, seed: int
    ) -> None:
        """Write the run's `query.json`, by a trained model or by a scorer that has only an encoder.

        The choice is first kept as a draft, so that a job killed at any point ends with the same query.
        """
        model = by if isinstance(by, Model) else None
        scorer = PoolScorer.of_model(by) if isinstance(by, Model) else by
        has_draft = distributed.rank() == 0 and self._keeps_draft(catalog, pool, run)
        if not distributed.broadcast(has_draft):
            self._write_draft(catalog, pool, run, scorer, seed)
        if distributed.rank() == 0:
            self._publish_draft(catalog, pool, run, model)
        distributed.barrier()

    def result(self, pool: Pool, run: RunFolder) -> QueryResult:
        """Read the query that was made in a run's folder."""
        chosen = run.read_query()
        export = expected_export(self.format, pool.run) if self.format and chosen else None
        return QueryResult(list(chosen), list(chosen.values()), run_dir=pool.run.path, export=export)

    def _keeps_draft(self, catalog: Catalog, pool: Pool, run: RunFolder) -> bool:
        """Tell whether an interrupted job left a draft of this very query. Any other is withdrawn."""
        if not run.query_draft.exists():
            return False
        draft = read_record(run.query_draft)
        paths = [image["path"] for image in draft["images"]]
        is_same = (draft["strategy"], draft.get("budget", len(paths))) == (
            name_of(self.strategy),
            self.budget,
        )
        if is_same and all((catalog.root / path).is_file() for path in paths):
            return True
        pool.withdraw(paths)
        pool.save()
        run.query_draft.unlink()
        return False

    def _write_draft(
        self, catalog: Catalog, pool: Pool, run: RunFolder, scorer: PoolScorer, seed: int
    ) -> None:
        masks = {sample.path: sample.read_mask for sample in catalog.labeled}
        if misnamed := [path for path in catalog.unlabeled if _NOT_UTF8.search(path)]:
            raise UserError(
                f"The names of {first_few(misnamed)} are not UTF-8, so no tool could take them. Rename them."
            )
        not_skipped = set(catalog.unlabeled) - set(pool.with_status("skipped"))
        summaries = scorer(catalog.root, sorted(masks.keys() | not_skipped), masks)
        if distributed.rank() > 0:
            return
        paths = list(summaries)
        # Pending images count as labelled, since their labels are on the way.
        taken = [index for index, path in enumerate(paths) if path in masks or path in pool.entries]
        remaining = len(paths) - len(taken)
        if remaining < self.budget:
            log.warning(
                f"The budget is {self.budget}, but the pool has only {remaining} images left. Taking those."
            )
        images = []
        if remaining:
            descriptors = Descriptors.stack(list(summaries.values()))
            generator = torch.Generator().manual_seed(derive_seed(seed, "query", pool.next_round()))
            picks, scores = self.strategy(descriptors, taken, self.budget, generator)
            images = [
                {"path": paths[pick], "score": score} for pick, score in zip(picks, scores, strict=True)
            ]
            shown = [paths[pick] for pick in picks[:MAX_TILES]]
            contact_sheet(
                images=(to_rgb(read_image(catalog.root / path)) for path in shown),
                captions=[f"{rank}. {path}" for rank, path in enumerate(shown, 1)],
                path=run.query_picture,
            )
            assert descriptors.embeddings is not None
            pool_map(descriptors.embeddings, taken, picks, run.pool_map)
        draft = {
            "strategy": name_of(self.strategy),
            "budget": self.budget,
            "round": pool.next_round(),
            "images": images,
        }
        write_json(run.query_draft, draft)

    def _publish_draft(self, catalog: Catalog, pool: Pool, run: RunFolder, model: Model | None) -> None:
        draft = read_record(run.query_draft)
        chosen = [(image["path"], image["score"]) for image in draft["images"]]
        pool.classes = pool.classes or catalog.classes
        pool.mark_done(sample.path for sample in (*catalog.labeled, *catalog.val))
        pool.ask(catalog.root, [path for path, _ in chosen], draft["round"], catalog.with_hidden_mask)
        pool.save()
        if self.format and chosen:
            # All rounds share one pack, so that one project in the tool serves them.
            instructions = pack_query(
                self.format,
                chosen,
                root=catalog.root,
                classes=model.classes if model else pool.classes,
                predict=model,
                run=pool.run,
            )
            log.info(instructions)
        run.query_draft.replace(run.query)
        log.info(f"{draft['strategy']} chose {len(chosen)} images to label: {run.query}")
