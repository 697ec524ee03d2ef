"""Recognising a model's own work when it comes back from a tool, so that it is not taken for a label."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

from semiseg import IGNORE
from semiseg.datasets.names import find_class, fold, is_background
from semiseg.io.archives import unpack
from semiseg.io.predicted import Predictions
from semiseg.labeling import cvat, mask_folder
from semiseg.labeling.annotations import UNPAINTED, AnnotatedImage, Export
from semiseg.labeling.manifest import Manifest, PackedImage, mask_digest
from semiseg.labeling.reader import number_classes

OUTLINE_TOLERANCE = 2
"""Turning a mask into polygons and back moves its outlines by up to this many pixels."""


class PreAnnotations:
    """What the packs sent out, and what `predict` wrote, to compare an export with."""

    def __init__(self, manifests: Sequence[Manifest], export: Export) -> None:
        self.manifests, self.export = manifests, export
        folders = {folder for image in export.images for folder in image.source.parents}
        self._predictions = Predictions(*folders)

    def include(self, image: AnnotatedImage, mask: np.ndarray, packed: PackedImage | None) -> bool:
        """Tell whether a returned image's mask, as it is painted, is a model's with nothing changed."""
        if self._predictions.is_untouched(image.source):
            return True
        if packed is None or not packed.suggestions:
            return False
        if mask_digest(mask, self.export.classes) in packed.suggestions:
            return True
        if self.export.format == mask_folder.FORMAT:  # No tool stood between, so any change is a person's.
            return False
        sent = self._sent_to_cvat.get(fold(str(Path(packed.file).with_suffix(""))), [])
        returned = _without_background(mask, self.export.classes, self.export.classes)
        return any(
            is_traced_from(returned, _without_background(each.paint(), each.classes, self.export.classes))
            for each in sent
        )

    @cached_property
    def _sent_to_cvat(self) -> dict[str, list[AnnotatedImage]]:
        folders = [manifest.folder for manifest in self.manifests if manifest.folder]
        by_stem = defaultdict(list)
        for archive in [path for folder in folders for path in folder.glob("query_*_annotations.zip")]:
            sent = cvat.read_masks(unpack(archive) / "labelmap.txt")
            number_classes(sent, unpainted="ignore")
            for image in sent.images:
                by_stem[fold(str(Path(image.name).with_suffix("")))].append(image)
        return by_stem


def _without_background(mask: np.ndarray, classes: Sequence[str], order: Sequence[str]) -> np.ndarray:
    """Renumber a mask to `order`. Tools keep no background, so that becomes UNPAINTED."""
    table = np.full(256, UNPAINTED, np.uint8)
    for index, name in enumerate(classes):
        if not is_background(name):
            position = find_class(name, order)
            table[index] = IGNORE if position is None else position
    return table[mask]


def is_traced_from(returned: np.ndarray, sent: np.ndarray) -> bool:
    """Tell whether a mask is what tracing another's outlines gives: they move a little, and holes fill."""
    if returned.shape != sent.shape:
        return False
    reach = np.ones((2 * OUTLINE_TOLERANCE + 1,) * 2, np.uint8)
    # The image's own edge is an outline too.
    changes = cv2.morphologyEx(
        sent, cv2.MORPH_GRADIENT, reach, borderType=cv2.BORDER_CONSTANT, borderValue=(UNPAINTED,)
    )
    is_near_outline = changes > 0
    unexplained = (returned != sent) & ~is_near_outline
    for index in set(np.unique(returned[unexplained]).tolist()) - {UNPAINTED}:
        outlines, _ = cv2.findContours(
            (sent == index).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )
        filled = cv2.drawContours(np.zeros_like(sent), outlines, -1, color=(1,), thickness=cv2.FILLED)
        unexplained &= ~((returned == index) & (filled > 0))
    return not unexplained.any()
