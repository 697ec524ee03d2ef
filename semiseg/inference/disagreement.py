"""Where a model and the labels disagree, and which of those labels look wrong."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from semiseg import IGNORE

USUAL_AREA_ADDED = 0.25
"""This share of a class's usual area is added to its union, so that a speck cannot make an image suspect."""


@dataclass(frozen=True)
class Disagreement:
    """One image's confusion matrix, as the cells that are not empty. Each array is [cells]."""

    truth: np.ndarray
    predicted: np.ndarray
    pixels: np.ndarray
    sure_pixels: np.ndarray
    """Each pixel counts by how far its confidence is above a half."""
    classes: int

    @classmethod
    def count(cls, mask: np.ndarray, labels: np.ndarray, confidence: np.ndarray, classes: int) -> Self:
        """Compare a mask with predicted labels and their confidence from 0 to 255. All are [H, W]."""
        is_labeled = mask != IGNORE
        cells = mask[is_labeled].astype(np.uint16) * classes + labels[is_labeled]
        margins = (confidence[is_labeled] / np.float32(127.5) - 1).clip(min=0)
        pixels, sure_pixels = np.bincount(cells), np.bincount(cells, margins)
        used = np.flatnonzero(pixels)
        return cls(*np.divmod(used, classes), pixels[used], sure_pixels[used], classes)

    def areas(self) -> np.ndarray:
        """Return each class's labelled pixels, [C]."""
        return np.bincount(self.truth, self.pixels, self.classes)

    def mistakes(self, sure: bool = False) -> np.ndarray:
        """Return each class's missed and falsely found pixels together, [C]."""
        wrong = (self.sure_pixels if sure else self.pixels) * (self.truth != self.predicted)
        return np.bincount(self.truth, wrong, self.classes) + np.bincount(self.predicted, wrong, self.classes)

    def intersections_and_unions(self) -> np.ndarray:
        """Return the two terms of each class's IoU, [2, C]."""
        intersections = np.bincount(self.truth, self.pixels * (self.truth == self.predicted), self.classes)
        return np.stack([intersections, intersections + self.mistakes()])

    def main_mistake(self, index: int) -> tuple[int, int, int]:
        """Return the labelled class, the predicted one and the pixels of a class's largest sure mistake."""
        concerns_it = (self.truth == index) != (self.predicted == index)
        cell = (self.sure_pixels * concerns_it).argmax()
        return int(self.truth[cell]), int(self.predicted[cell]), int(self.pixels[cell])


def suspicion(images: Sequence[Disagreement]) -> np.ndarray:
    """Return how much more surely the model contradicts each image's label than is usual, [images, C].

    A class's sure mistakes are taken as a share of its union, less that share's median over the images
    that have the class. So a class that the model finds hard everywhere makes no image suspect.
    """
    areas = np.ma.masked_equal([image.areas() for image in images], 0)
    unions = np.array([image.intersections_and_unions()[1] for image in images])
    usual_areas = np.ma.median(areas, axis=0).filled(1)
    shares = np.array([image.mistakes(sure=True) for image in images]) / (
        unions + USUAL_AREA_ADDED * usual_areas
    )
    usual_shares = np.ma.median(np.ma.masked_array(shares, areas.mask), axis=0).filled(0)
    return (shares - usual_shares).clip(min=0)
