"""Choosing validation images where the dataset has none."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from semiseg.datasets.measuring import file_digests
from semiseg.datasets.near_copies import find_near_copies
from semiseg.io.files import short_hash

LONGEST_TAIL = 1.5
"""The end of a long chain of near-copies is cut this much longer than its share, since its start is lost."""


@dataclass
class Holdout:
    """The sides of an automatic split."""

    train: set[str] = field(default_factory=set)
    val: set[str] = field(default_factory=set)
    between: set[str] = field(default_factory=set)
    """Near-copies of images on both sides, which are therefore on neither."""
    by_hash_alone: bool = False
    """Whether the split was made by release 0.1.0, whose runs keep theirs."""
    movable: list[set[str]] = field(default_factory=list)
    """Groups of near-copies that may change sides together, those nearest to validation first."""

    def images(self) -> set[str]:
        """Return every image that has a side."""
        return self.train | self.val | self.between

    def cover_classes(self, classes_of: Mapping[str, set[int]]) -> None:
        """Move groups until each class is trained on and, if it is in two groups or more, validated too."""
        for wanting, giving in ((self.train, self.val), (self.val, self.train)):
            present = set().union(*(classes_of[image] for image in wanting))
            for index in sorted(set().union(*(classes_of[image] for image in giving)) - present):
                for group in self.movable if index not in present else ():
                    its_classes = set().union(*(classes_of[image] for image in group))
                    if (
                        index in its_classes
                        and group <= giving
                        and self._can_spare(group, giving, classes_of)
                    ):
                        giving -= group
                        wanting |= group
                        present |= its_classes
                        break

    def _can_spare(self, group: set[str], side: set[str], classes_of: Mapping[str, set[int]]) -> bool:
        if side is self.val:
            return True
        rest = side - group
        is_kept = set().union(*(classes_of[image] for image in rest))
        keeps_most = len(rest) >= len(self.val) + len(group)
        return keeps_most and all(classes_of[image] <= is_kept for image in group)


def choose_holdout(root: Path, images: set[str], earlier: Holdout, fraction: float, seed: int) -> Holdout:
    """Hold out about `fraction` of the images, with near-copies on one side.

    Images that the `earlier` split has keep their side. If near-copies allow no clean split, the hashes
    alone decide, and the checks report the leak.
    """
    new = images - earlier.images()
    kept = Holdout(
        earlier.train & images, earlier.val & images, earlier.between & images, earlier.by_hash_alone
    )
    if not new:
        return kept
    if len(images) < 2 or not fraction:
        return replace(kept, train=kept.train | new)
    hashes = _content_hashes(root, images, seed)
    hashed_val = _below(hashes, fraction)
    plain = replace(
        kept,
        train=kept.train | (new - hashed_val),
        val=kept.val | (new & hashed_val),
        between=set(kept.between),
        movable=[],
    )
    if earlier.by_hash_alone:
        return plain

    groups = DisjointSet(sorted(images))
    for first, second in find_near_copies(root, sorted(images), among=sorted(images)):
        groups.merge(first, second)
    for namesakes in _by_hash(hashes):
        for image in namesakes:
            groups.merge(namesakes[0], image)
    for group in sorted(groups.subsets(), key=lambda group: (hashes[min(group)], min(group))):
        if group - new:
            side = kept.val if group - new <= kept.val else kept.train
            side |= group & new
        elif len(group) > max(2, 2 * fraction * len(images)):
            _cut_chain(root, group, kept, fraction)
        else:
            kept.movable.append(group)
            (kept.val if min(group) in hashed_val else kept.train).update(group)
    if not kept.val and kept.movable and kept.train - kept.movable[0]:
        kept.train -= kept.movable[0]
        kept.val |= kept.movable[0]
    return kept if kept.train and kept.val else plain


def _cut_chain(root: Path, chain: set[str], holdout: Holdout, fraction: float) -> None:
    """Hold out the end of a video or the last tiles of a mosaic, except where that touches the rest."""
    ordered = sorted(chain, key=_natural_order)
    cut = len(ordered) - round(min(0.5, LONGEST_TAIL * fraction) * len(ordered))
    head, tail = ordered[:cut], ordered[cut:]
    touching = {image for image, _ in find_near_copies(root, tail, among=head)}
    if len(touching) == len(tail):
        holdout.train |= chain
        return
    holdout.train |= set(head)
    holdout.val |= set(tail) - touching
    holdout.between |= touching


def _natural_order(path: str) -> list[str]:
    """Put frame_9 before frame_10."""
    return [part.zfill(20) if part.isdecimal() else part for part in re.split(r"(\d+)", path)]


def uniform_hash(*parts: object) -> float:
    """Return a number in [0, 1) that depends on nothing but `parts`."""
    return int(short_hash(parts), 16) / 16**12


def _content_hashes(root: Path, images: Collection[str], seed: int) -> dict[str, float]:
    identities = file_digests(root, images)
    for image in images:
        if ".rf." in image:  # Roboflow's augmented copies share the name before this, and stay together.
            identities[image] = os.path.basename(image).partition(".rf.")[0]
    return {image: uniform_hash(seed, "val", identity) for image, identity in identities.items()}


def _by_hash(hashes: Mapping[str, float]) -> list[list[str]]:
    groups = defaultdict(list)
    for image, value in hashes.items():
        groups[value].append(image)
    return list(groups.values())


def _below(hashes: Mapping[str, float], fraction: float) -> set[str]:
    """Choose the images whose seeded content hash is below `fraction`. Adding images does not change that.

    So that neither side is empty, the lowest hash is always chosen and the highest never is.
    """
    lowest, highest = min(hashes.values()), max(hashes.values())
    chosen = {image for image, value in hashes.items() if value < fraction or value == lowest}
    chosen -= {image for image, value in hashes.items() if value == highest}
    return chosen or {min(hashes)}
