"""Making a query: score the pool, choose, record and pack."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import torch

from semiseg import acquisition
from semiseg.acquisition.scoring import PoolScorer
from semiseg.datasets.catalog import Catalog
from semiseg.errors import require_within
from semiseg.io.files import read_json, write_json
from semiseg.io.images import read_image, to_rgb
from semiseg.labeling import pack_query
from semiseg.model import Model
from semiseg.runs.pool import Pool
from semiseg.runtime import distributed
from semiseg.runtime.seeding import derive_seed

log = logging.getLogger(__name__)
PackFormat = Literal["cvat", "label_studio", "folder"]
ON_CONTACT_SHEET = 100


@dataclass
class Query:
    """What to ask for. Every rank calls `make`, and the first one writes."""

    budget: int
    strategy: str = "auto"
    options: dict[str, Any] = field(default_factory=dict)
    format: PackFormat | None = None

    def __post_init__(self) -> None:
        require_within(1, None, budget=self.budget)
        acquisition.resolve(self.strategy, has_model=True)

    def check(self, has_model: bool) -> str:
        strategy = acquisition.resolve(self.strategy, has_model)
        acquisition.check_options(strategy, self.options)
        return strategy

    def make(self, catalog: Catalog, source: Model | PoolScorer, pool: Pool, folder: Path, seed: int) -> None:
        """Write `folder/query.json`, with a trained model or a scorer that has only a pretrained encoder.

        The choice is first kept as a draft, so that a job killed at any point ends with the same query.
        """
        draft = folder / ".query.draft.json"
        model = source if isinstance(source, Model) else None
        if not distributed.gathered(draft.exists())[0]:
            self._choose(catalog, source, pool, draft, seed)
        if distributed.rank() == 0:
            query = read_json(draft)
            images = [(image["path"], image["score"]) for image in query["images"]]
            pool.classes = pool.classes or catalog.classes
            pool.mark_done(sample.path for sample in catalog.labeled)
            pool.ask(catalog.root, [path for path, _ in images], query["round"], catalog.hidden)
            pool.save()
            if self.format and images:
                predict = model and (lambda path: model(catalog.root / path))
                pack = pool.run_dir / "to_label"  # one for all rounds, so that one project in the tool serves
                classes = model.classes if model else pool.classes
                log.info(pack_query(self.format, catalog.root, images, classes, predict, pack))
            draft.replace(folder / "query.json")
            log.info(f"{query['strategy']} chose {len(images)} images to label: {folder / 'query.json'}")
        distributed.barrier()

    def _choose(
        self, catalog: Catalog, source: Model | PoolScorer, pool: Pool, draft: Path, seed: int
    ) -> None:
        from semiseg.acquisition.pictures import contact_sheet, pool_map

        strategy = self.check(has_model=isinstance(source, Model))
        if isinstance(source, Model):
            source = PoolScorer(
                source.networks[source.stored["best"]], source.spec, True, source.inference.tile_side
            )
        masks = {sample.path: sample.read_mask for sample in catalog.labeled}
        # Pending images count as covered, as their labels are on the way. Skipped ones are left out.
        skipped = {path for path, entry in pool.entries.items() if entry.status == "skipped"}
        summaries = source(catalog.root, sorted(masks.keys() | set(catalog.unlabeled) - skipped), masks)
        if distributed.rank() > 0:
            return
        paths = list(summaries)
        taken = [index for index, path in enumerate(paths) if path in masks or path in pool.entries]
        if (left := len(paths) - len(taken)) < self.budget:
            log.warning(
                f"The budget is {self.budget}, but only {left} images are left in the pool. Taking those."
            )
        number = 1 + max((entry.round for entry in [*pool.entries.values(), *pool.lost]), default=-1)
        images = []
        if left:
            descriptors = acquisition.Descriptors.stack(list(summaries.values()))
            generator = torch.Generator().manual_seed(derive_seed(seed, "query", number))
            picks, scores = acquisition.select(
                strategy, descriptors, taken, self.budget, generator, **self.options
            )
            images = [{"path": paths[i], "score": score} for i, score in zip(picks, scores, strict=True)]
            shown = [paths[index] for index in picks[:ON_CONTACT_SHEET]]
            pictures = draft.parent / "pictures"
            pictures.mkdir(parents=True, exist_ok=True)
            captions = [f"{place}. {path}" for place, path in enumerate(shown, 1)]
            contact_sheet(
                (to_rgb(read_image(catalog.root / path)) for path in shown), captions, pictures / "query.png"
            )
            assert descriptors.embeddings is not None
            pool_map(descriptors.embeddings, taken, picks, pictures / "pool_map.png")
        write_json(draft, {"strategy": strategy, "round": number, "images": images})
