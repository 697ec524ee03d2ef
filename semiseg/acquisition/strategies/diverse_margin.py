"""Uncertain items that are unlike each other."""

from dataclasses import dataclass

import torch

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.base import Selection, Strategy, required
from semiseg.acquisition.strategies.baselines import KMeans
from semiseg.errors import require_positive


@dataclass(frozen=True)
class DiverseMargin(Strategy):
    """Clusters the items with the smallest margins by their embeddings, and takes one from each cluster.

    The score is the share of that shortlist which the item stands for.

    Args:
        shortlist: How many times `budget` items are clustered.
    """

    shortlist: int = 40

    def __post_init__(self) -> None:
        require_positive(shortlist=self.shortlist)

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Take the shortlist, and its most typical items."""
        unlabeled = descriptors.unlabeled(labeled)
        margins = required(descriptors.margin, "mean margin")[unlabeled]
        doubtful = unlabeled[margins.argsort(stable=True)[: self.shortlist * budget]]
        embeddings = required(descriptors.embeddings, "embedding")[doubtful]
        picks, scores = KMeans().choose(Descriptors(len(doubtful), embeddings), [], budget, generator)
        return Selection(doubtful[picks].tolist(), scores)
