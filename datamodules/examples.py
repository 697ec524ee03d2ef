"""Whole images to score or to predict, shared out over the ranks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import Dataset

from semiseg.batch import Example
from semiseg.datasets.samples import Sample
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import load


@dataclass
class Examples(Dataset):
    """This rank's share of a set. Empty items even out the shares, so that no image counts twice."""

    root: Path
    images: Sequence[Sample | str]
    """Labelled images, or the paths of unlabelled ones."""
    spec: DataSpec
    rank: int = 0
    ranks: int = 1

    def __len__(self) -> int:
        return math.ceil(len(self.images) / self.ranks)

    def __getitem__(self, index: int) -> Example | tuple[()]:
        position = index * self.ranks + self.rank
        if position >= len(self.images):
            return ()
        item = self.images[position]
        path = item if isinstance(item, str) else item.path
        loaded = load(self.root / path, self.spec)
        if isinstance(item, str):
            return Example(loaded.image, loaded.size, mask=None, path=path)
        mask = torch.from_numpy(item.read_mask())
        return Example(loaded.image, loaded.size, mask, path, unknown_classes=item.unknown_classes)
