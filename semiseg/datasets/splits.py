"""Decides which images are labelled, held out or in the pool."""

import contextlib
import logging
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from semiseg.datasets.discovery import Finder
from semiseg.datasets.measuring import measure_all, short_hash
from semiseg.datasets.problems import some
from semiseg.errors import UserError
from semiseg.io.files import file_digest

MOST_COMPARED = 5000
"""Beyond this many pool images of the same size as a held-out one, only `check` looks for copies."""
log = logging.getLogger(__name__)


@dataclass
class Split:
    labeled: set[str]
    unlabeled: set[str]
    val: set[str]
    test: set[str]


def _draw(seed: int, purpose: str, key: object) -> float:
    """A number in [0, 1) that depends on nothing but its arguments."""
    return int(short_hash([seed, purpose, key]), 16) / 16**12


def _digests(root: Path, images: Collection[str]) -> dict[str, str]:
    """An unreadable file keeps its path in place of a digest; the checks report it."""
    results = measure_all(file_digest, [root / image for image in images], root, "Comparing images")
    return {image: r if isinstance(r, str) else image for image, r in zip(images, results, strict=True)}


def hold_out(root: Path, images: set[str], fraction: float, seed: int) -> set[str]:
    """Each image draws its own lot, so that adding others does not move it."""
    if len(images) < 2 or not fraction:
        return set()
    # By content, copies stay together. Roboflow's augmented copies share the name before `.rf.`.
    keys = _digests(root, images) | {
        i: os.path.basename(i).partition(".rf.")[0] for i in images if ".rf." in i
    }
    lots = {image: _draw(seed, "val", key) for image, key in keys.items()}
    lowest, highest = min(lots.values()), max(lots.values())
    chosen = {image for image, lot in lots.items() if (lot < fraction or lot == lowest) and lot < highest}
    return chosen or {min(images)}


def draw_fraction(images: set[str], fraction: float, seed: int) -> set[str]:
    """A seeded share of at least one image. A smaller share is part of a larger one."""
    order = sorted(images, key=lambda image: (_draw(seed, "labeled", os.path.basename(image)), image))
    return set(order[: max(1, int(len(order) * fraction + 0.5))])


def _copies(root: Path, pool: set[str], held_out: set[str]) -> set[str]:
    """Pool images with the bytes of a held-out one. Only files of the same size are opened."""

    def sizes(images: set[str]) -> dict[str, int]:
        found = {}
        for image in images:
            with contextlib.suppress(OSError):
                found[image] = os.stat(f"{root}/{image}").st_size
        return found

    held_sizes = sizes(held_out) if pool else {}
    wanted = set(held_sizes.values())
    suspects = {image: size for image, size in sizes(pool).items() if size in wanted} if wanted else {}
    if not suspects or len(suspects) > MOST_COMPARED:
        return set()
    wanted = set(suspects.values())
    originals = set(_digests(root, [image for image, size in held_sizes.items() if size in wanted]).values())
    return {image for image, digest in _digests(root, suspects).items() if digest in originals}


def _named_sets(finder: Finder, for_training: bool) -> tuple[dict[str, set[str] | None], set[str]]:
    """Each set that the user or the dataset names, and the dataset's own held-out images."""
    source, names = finder.source, ("test", "val", "unlabeled", "labeled")
    # The dataset's own lists are read first, so that the user's have the last word on an image's mask.
    own = {"train": finder.own("train", overridden=source.labeled is not None)}
    own |= {name: finder.own(name, overridden=getattr(source, name) is not None) for name in names}
    given = {name: images for name in names if (images := finder.given(name)) is not None}
    if source.labeled is not None:
        own["unlabeled"] = None  # It is the complement of another labelled set.
    by_folder = source.labeled is not None and not finder.is_list(source.labeled)
    wanted = given["labeled"] if by_folder else finder.labels.keys() & finder.images
    for name in ("val", "test") if for_training and not finder.dataset else ():
        held = own[name] or set()
        if wanted and wanted <= held and name not in given:
            log.info(f"All labels are in the {name} split, so it is used for training.")
            own["train"], own[name] = held | (own["train"] or set()), None
    sets = own | given
    if by_folder:  # A folder or an export may hold the other splits too.
        sets["labeled"] = given["labeled"].difference(sets["val"] or (), sets["test"] or ())
    return sets, set().union(own["val"] or (), own["test"] or ())


def _listed_for_training(
    finder: Finder, sets: Mapping[str, set[str] | None], elsewhere: set[str]
) -> set[str]:
    """The images whose labels may be trained on."""
    if (labeled := sets["labeled"]) is not None:
        for name in ("val", "test"):
            if both := sorted(labeled & (sets[name] or set())):
                finder.problems.errors.append(
                    f"Duplicated between the labelled and the {name} set: {some(both)}. Keep each in one."
                )
        return labeled
    images = finder.images.difference(elsewhere, finder.splits.get("pool", ()))
    hidden, setting = sets["unlabeled"] or set(), finder.source.unlabeled
    # A folder that holds every labelled image too means "the rest of these".
    if setting is None or finder.is_list(setting) or not images & finder.labels.keys() <= hidden:
        images -= hidden
    if not finder.dataset and "train" not in finder.layout.lists:
        return images
    listed = images & (sets["train"] or set())
    if not finder.dataset and (unlisted := sorted((images - listed) & finder.labels.keys())):
        finder.problems.warnings.append(f"In no split's list, so their masks are not used: {some(unlisted)}.")
    return listed


def _first_rounds(arrived: set[str], rounds: Mapping[str, int]) -> set[str]:
    """The earliest arrivals, in whole rounds, that are enough to hold one out."""
    last = sorted(rounds[image] for image in arrived)[:2]
    return {image for image in arrived if rounds[image] <= last[-1]}


def split_images(
    finder: Finder,
    asked: Mapping[str, int],
    imported: set[str],
    revealed: set[str] | None,
    for_training: bool,
) -> Split:
    """Sort every image into a set.

    Args:
        finder: The images and their labels.
        asked: The round of each image on the pool's record.
        imported: Those whose labels came back through the record.
        revealed: In a simulation, the images whose labels were paid for; otherwise None.
        for_training: False when a checkpoint is scored, which needs no training set.
    """
    source, root, fraction = finder.source, finder.root, finder.source.labeled_fraction
    if fraction is not None and not 0 < fraction <= 1:
        raise UserError(f"--data.labeled_fraction is {fraction}. Give a share above 0, up to 1.")
    if not 0 <= source.val_fraction < 1:
        raise UserError(f"--data.val_fraction is {source.val_fraction}. Give a share from 0 to below 1.")
    sets, spare = _named_sets(finder, for_training)
    annotated = finder.labels.keys() & finder.images
    val, test = sets["val"] or set(), sets["test"] or set()
    reserved, val, test = val | test, val & annotated, test & annotated
    arrived = ((asked.keys() & annotated | imported) if revealed is None else set()) - reserved
    listed = _listed_for_training(finder, sets, reserved | spare | (arrived if fraction is None else set()))
    labeled = listed & annotated - reserved - (arrived if fraction is None else set())

    if not val and source.val is None:
        # Later labels all go to training, so that every round is scored on the same images.
        candidates = labeled if len(labeled) > 1 else labeled | _first_rounds(arrived, asked)
        if val := hold_out(root, candidates, source.val_fraction, source.split_seed):
            log.info(f"There is no validation set, so {len(val)} of {len(candidates)} labels are held out.")
            reserved |= val
    if fraction is not None:
        labeled = draw_fraction(labeled - val, fraction, source.split_seed)
    elif revealed is not None and sets["labeled"] is None:
        labeled = set()
    if lost := sorted((revealed or set()) - annotated):
        finder.problems.errors.append(
            f"There is no mask to reveal for {some(lost)}. Restore it, or start a new run."
        )
    labeled = (labeled | arrived | (revealed or set()) & annotated) - reserved

    if (pool := sets["unlabeled"]) is None:
        pool = ((sets["train"] or set()) if finder.dataset else finder.images) - spare - reserved
    elif fraction is not None or revealed is not None:
        pool = pool | listed - reserved
    pool = (pool if revealed is None else pool & annotated) - labeled
    if leaked := pool & reserved | _copies(root, pool - reserved, val | test):
        log.info(
            f"Left out of the pool, as validation or test images or their copies: {some(sorted(leaked))}."
        )
    return Split(labeled, pool - leaked, val, test)
