"""Uncertain items that are unlike each other."""

from dataclasses import dataclass

import torch
from torch import Tensor

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.strategies.base import Selection, Strategy, required
from semiseg.acquisition.strategies.baselines import KMeans
from semiseg.errors import require_positive, require_within


@dataclass(frozen=True)
class DiverseMargin(Strategy):
    """Clusters the items with the smallest margins by their embeddings, and takes one from each cluster.

    The score is the share of that shortlist which the item stands for.

    Args:
        shortlist: How many times `budget` items are clustered.
        rarity: Each margin is multiplied by the size of the rarer of its two likeliest classes, to this
            power. With 0, the long borders between large classes take most of the budget.
    """

    shortlist: int = 40
    rarity: float = 1.0

    def __post_init__(self) -> None:
        require_positive(shortlist=self.shortlist)
        require_within(0, None, rarity=self.rarity)

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        """Take the shortlist, and its most typical items."""
        unlabeled = descriptors.unlabeled(labeled)
        margins = required(descriptors.margin, "mean margin")[unlabeled]
        if self.rarity:
            probabilities = required(descriptors.confusion, "class confusion").mean_probabilities()
            margins = margins * _size_of_rarer_class(probabilities[unlabeled]) ** self.rarity
        doubtful = unlabeled[margins.argsort(stable=True)[: self.shortlist * budget]]
        embeddings = required(descriptors.embeddings, "embedding")[doubtful]
        picks, scores = KMeans().choose(Descriptors(len(doubtful), embeddings), [], budget, generator)
        return Selection(doubtful[picks].tolist(), scores)


def _size_of_rarer_class(probabilities: Tensor) -> Tensor:
    """Return, for items [N, C], how many of them are predicted as the rarer of each one's top two classes."""
    likeliest = probabilities.topk(2).indices
    sizes = likeliest[:, 0].bincount(minlength=probabilities.shape[1])
    return sizes[likeliest].amin(1).clamp(min=1)
