"""Telling by their content what names do not: masks among pool images, and masks that repeat an export."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from semiseg import IGNORE
from semiseg.datasets.masks import Annotation, read_values
from semiseg.datasets.measuring import measure_all
from semiseg.io.files import file_digest
from semiseg.io.images import read_image

MOST_GROUPS = 24
PROBES = 3
FEW_VALUES = 32
_LAST_WORD = re.compile(r"[-_. ]([^\W\d_]+)[-_\d]*\.\w+$")


def masks_among(root: Path, pool: Collection[str], labeled: Collection[str]) -> set[str]:
    """Return the pool's pictures that are a few flat colours, if the dataset's other images are not.

    Files are judged in groups of one kind of folder and name, by a few of each, so no pool is read whole.
    """
    groups, kinds_of_folder = defaultdict(list), {}
    for path in (*labeled, *pool):
        folder, _, name = path.rpartition("/")
        if folder not in kinds_of_folder:
            kinds_of_folder[folder] = re.sub(r"\d+", "", folder.rpartition("/")[2])
        word = _LAST_WORD.search(name)
        groups[kinds_of_folder[folder], word and word[1], name.rpartition(".")[2]].append(path)
    if len(groups) < 2:
        return set()
    largest = sorted(map(sorted, groups.values()), key=lambda group: (-len(group), group[0]))[:MOST_GROUPS]
    probed = [group[:: max(1, len(group) // PROBES)][:PROBES] for group in largest]
    paths = [path for probes in probed for path in probes]
    files = [root / path for path in paths]
    looks = dict(zip(paths, measure_all(_look, files, root=root, title="Probing images"), strict=True))

    flat, has_photos = set(), False
    for group, probes in zip(largest, probed, strict=True):
        seen = {looks[path] for path in probes if isinstance(looks[path], str)}
        has_photos |= "photo" in seen
        if "flat" in seen and "photo" not in seen:
            flat.update(group)
    return flat if has_photos and flat.isdisjoint(labeled) else set()


def _look(path: Path) -> str:
    image = read_image(path)
    rows = image[:: max(1, len(image) // 128)]
    is_like_next = (rows[:, 1:] == rows[:, :-1]).all(2)
    if is_like_next.size and is_like_next.mean() < 0.8:
        return "photo"
    counts = np.sort(np.unique(rows.reshape(-1, rows.shape[2]), axis=0, return_counts=True)[1])
    if len(counts) == 1:
        return "blank"
    return "flat" if counts[-FEW_VALUES:].sum() >= 0.98 * counts.sum() else "photo"


@dataclass
class _TwoLabels:
    mask: Path
    annotation: Annotation

    def name_and_version(self) -> tuple[str, str]:
        return str(self.mask), f"{file_digest(self.mask)} {self.annotation.name_and_version()[1]}"


def labeled_differently(
    root: Path, masks: Mapping[str, str], annotations: Mapping[str, Annotation]
) -> list[str]:
    """Return the images whose mask file is not just a drawing of their annotation."""
    images = sorted(masks.keys() & annotations.keys())
    pairs = [_TwoLabels(root / masks[image], annotations[image]) for image in images]
    verdicts = measure_all(_agree, pairs, root=root, title="Comparing masks with the export")
    return [image for image, verdict in zip(images, verdicts, strict=True) if verdict is not True]


def _agree(labels: _TwoLabels) -> bool:
    """The two may number their classes differently, and their outlines may be a pixel or two apart."""
    (values, _), drawn = read_values(labels.mask), labels.annotation.render()
    if values.shape != drawn.shape:
        return False
    differs, taken = np.zeros(drawn.shape, np.uint8), set()
    for index in set(np.unique(drawn).tolist()) - {IGNORE}:
        inside = drawn == index
        distinct, counts = np.unique(values[inside], return_counts=True)
        usual = int(distinct[counts.argmax()])
        differs[inside & (values != usual)] = 1
        if usual in taken:
            differs[inside] = 1
        taken.add(usual)
    return not cv2.erode(differs, np.ones((3, 3), np.uint8)).any()
