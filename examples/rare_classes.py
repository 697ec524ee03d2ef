"""A strategy from outside the package: semiseg select --strategy examples.rare_classes.RareClasses ..."""

from dataclasses import dataclass

import torch

from semiseg.acquisition import Descriptors, Selection, Strategy


@dataclass
class RareClasses(Strategy):
    """Prefers images whose predicted classes are rare in the labelled ones.

    Args:
        smoothing: Added to each class's labelled area, counted in images.
    """

    smoothing: float = 0.01

    def choose(
        self, descriptors: Descriptors, labeled: list[int], budget: int, generator: torch.Generator
    ) -> Selection:
        shares = descriptors.confusion.shares  # [images, classes]
        rarity = 1 / (shares[labeled].sum(0) + self.smoothing)
        unlabeled = descriptors.unlabeled(labeled)
        return Selection.best(unlabeled, shares[unlabeled] @ rarity, budget)
