"""Deciding which images are labelled, held out or in the pool."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from semiseg.datasets.discovery import DatasetFiles
from semiseg.datasets.holdout import Holdout, choose_holdout, uniform_hash
from semiseg.datasets.layout import parent_of
from semiseg.datasets.lookalikes import masks_among
from semiseg.datasets.measuring import file_digests
from semiseg.datasets.volumes import expand_files
from semiseg.errors import first_few

MOST_COMPARED = 5000
"""Beyond this many pool images of the same size as a held-out one, only `check` looks for copies."""
log = logging.getLogger(__name__)


@dataclass
class Split:
    """The images of each set."""

    labeled: set[str]
    unlabeled: set[str]
    val: set[str]
    test: set[str]
    holdout: Holdout | None = None
    """The automatic split, if `val` comes from one."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Images that are in no set, with the reason."""


@dataclass
class _NamedSets:
    """The sets that the user or the dataset names. None means that nobody named one."""

    labeled: set[str] | None
    unlabeled: set[str] | None
    train: set[str]
    val: set[str]
    test: set[str]
    own_held_out: set[str]
    """The dataset's own validation and test images, which stay out of training even if not scored."""

    def replace_files(self, images_of: Mapping[str, list[str]]) -> None:
        for members in (self.labeled, self.unlabeled, self.train, self.val, self.test, self.own_held_out):
            for file in images_of.keys() & (members or set()):
                assert members is not None
                members.remove(file)
                members.update(images_of[file])


def split_images(
    files: DatasetFiles,
    *,
    query_rounds: Mapping[str, int],
    imported: set[str],
    revealed: set[str] | None,
    for_training: bool,
    earlier: Holdout,
) -> Split:
    """Sort every image into a set.

    Args:
        files: The images and their labels.
        query_rounds: The round in which each image on the pool's record was asked for.
        imported: The images whose labels came back through `import`.
        revealed: In a simulation, the images whose labels were paid for. Otherwise None.
        for_training: False when a checkpoint is scored, which needs no training set.
        earlier: The automatic split of the run, or of the round before, whose images keep their sides.
    """
    source, fraction = files.source, files.source.labeled_fraction
    simulating = revealed is not None
    named = _named_sets(files, for_training)
    named.replace_files(expand_files(files))
    annotated = files.labels.keys() & files.images
    val, test = named.val & annotated, named.test & annotated
    held_out = named.val | named.test

    answered = set() if simulating else (query_rounds.keys() & annotated) | imported
    answered -= held_out
    # `labeled_fraction` is a share of all annotated images, so that answers do not change its draw.
    set_aside = answered if fraction is None else set()
    trainable = _trainable_images(files, named, excluded=held_out | named.own_held_out | set_aside)
    labeled = trainable & annotated
    labeled -= held_out | set_aside

    left_out = dict.fromkeys(held_out - annotated, "validation and test images without a label")
    holdout = None
    if not val and source.val is None:
        candidates = labeled | answered
        if earlier.by_hash_alone:  # Later labels all go to training in those runs.
            candidates = labeled if len(labeled) > 1 else labeled | _earliest_answers(answered, query_rounds)
        holdout = choose_holdout(files.root, candidates, earlier, source.val_fraction, source.split_seed)
        val = set(holdout.val)
        held_out |= val | holdout.between
        labeled -= holdout.between
        left_out |= dict.fromkeys(holdout.between, "near-copies of both training and validation images")

    if fraction is not None:
        labeled = _choose_fraction(labeled - val, fraction=fraction, seed=source.split_seed)
    elif simulating and named.labeled is None:
        labeled = set()
    labeled |= answered
    if revealed:
        labeled |= revealed & annotated
        if lost := sorted(revealed - annotated):
            files.problems.errors.append(
                f"There is no mask to reveal for {first_few(lost)}. Restore it, or start a new run."
            )
    labeled -= held_out

    if named.unlabeled is None:
        training_images = named.train if files.benchmark else files.images
        pool = training_images - named.own_held_out - held_out
    elif fraction is not None or simulating:
        with_hidden_labels = trainable - held_out
        pool = named.unlabeled | with_hidden_labels
    else:
        pool = named.unlabeled
    if simulating:
        pool = pool & annotated
    pool = pool - labeled
    copies = _find_copies(files.root, pool - held_out, originals=val | test)
    if leaked := sorted((pool & held_out) | copies):
        log.info(f"Left out of the pool, as validation or test images or their copies: {first_few(leaked)}.")
    pool -= held_out | copies
    masks = set() if named.unlabeled is not None else _masks_in_pool(files, pool - annotated, labeled)
    left_out |= dict.fromkeys(copies, "copies of validation or test images")
    left_out |= dict.fromkeys(masks, "pictures that look like masks, but were paired with no image")
    return Split(labeled, pool - masks, val, test, holdout, left_out)


def _masks_in_pool(files: DatasetFiles, pool: set[str], labeled: set[str]) -> set[str]:
    masks = set() if files.benchmark else masks_among(files.root, pool, labeled)
    if masks:
        example = min(masks)
        is_own_folder = parent_of(example) not in {parent_of(image) for image in (pool - masks) | labeled}
        pattern = parent_of(example) if is_own_folder else f"*{re.split(r'(?=[-_ ])', example)[-1]}"
        files.problems.warnings.append(
            f"{len(masks)} pictures look like masks, so they are left out of the pool: "
            f"{first_few(sorted(masks))}. If they are labels, add --data.masks '{pattern}'. If they are "
            "images, name the pool with --data.unlabeled."
        )
    return masks


def _named_sets(files: DatasetFiles, for_training: bool) -> _NamedSets:
    source, names = files.source, ("test", "val", "unlabeled", "labeled")
    # The dataset's own lists are read first, so that the user's have the last word on an image's mask.
    train = files.own_set("train", overridden=source.labeled is not None) or set()
    own = {name: files.own_set(name, overridden=getattr(source, name) is not None) for name in names}
    given = {name: images for name in names if (images := files.named_set(name)) is not None}
    if source.labeled is not None:
        own["unlabeled"] = None  # It is the complement of another labelled set.

    # A folder or an export may hold the other splits too.
    labeled_is_folder = source.labeled is not None and not files.is_list(source.labeled)
    all_labels = given["labeled"] if labeled_is_folder else files.labels.keys() & files.images
    if for_training and all_labels and not files.benchmark:
        for name in ("val", "test"):
            members = own[name] or set()
            if all_labels <= members and name not in given:
                log.info(f"All labels are in the {name} split, so it is used for training.")
                train, own[name] = train | members, None

    sets = own | given
    val, test = sets["val"] or set(), sets["test"] or set()
    return _NamedSets(
        labeled=all_labels - val - test if labeled_is_folder else sets["labeled"],
        unlabeled=sets["unlabeled"],
        train=train,
        val=val,
        test=test,
        own_held_out=set().union(own["val"] or (), own["test"] or ()),
    )


def _trainable_images(files: DatasetFiles, named: _NamedSets, excluded: set[str]) -> set[str]:
    """Return the images whose labels may be trained on."""
    if named.labeled is not None:
        for name, members in (("val", named.val), ("test", named.test)):
            if both := sorted(named.labeled & members):
                files.problems.errors.append(
                    f"Duplicated between the labelled and the {name} set: {first_few(both)}. "
                    "Keep each in one."
                )
        return named.labeled

    images = files.images - excluded - files.splits.get("pool", set())
    if named.unlabeled:
        pool_is_folder = files.source.unlabeled is not None and not files.is_list(files.source.unlabeled)
        pool_holds_all_labels = (images & files.labels.keys()) <= named.unlabeled
        # A folder that holds every labelled image too means "the rest of these".
        if not (pool_is_folder and pool_holds_all_labels):
            images -= named.unlabeled
    if files.benchmark:
        return images & named.train
    if "train" not in files.layout.lists:
        return images
    if unlisted := sorted(image for image in images - named.train if image in files.labels):
        files.problems.warnings.append(
            f"These images are in no split's list, so their masks are not used: {first_few(unlisted)}."
        )
    return images & named.train


def _earliest_answers(answered: set[str], query_rounds: Mapping[str, int]) -> set[str]:
    """Return the answers of the first rounds, as many whole rounds as it takes to have two."""
    first_two_rounds = sorted(query_rounds[image] for image in answered)[:2]
    return {image for image in answered if query_rounds[image] <= first_two_rounds[-1]}


def _choose_fraction(images: set[str], fraction: float, seed: int) -> set[str]:
    """Choose a seeded share of at least one image. A smaller share is part of a larger one."""
    order = sorted(images, key=lambda image: (uniform_hash(seed, "labeled", os.path.basename(image)), image))
    count = max(1, int(len(order) * fraction + 0.5))
    return set(order[:count])


def _find_copies(root: Path, images: set[str], originals: set[str]) -> set[str]:
    """Return the `images` with the bytes of one of the `originals`. Only files of equal size are opened."""
    if not images or not originals:
        return set()
    original_sizes = _file_sizes(root, originals)
    sizes = set(original_sizes.values())
    suspects = {image: size for image, size in _file_sizes(root, images).items() if size in sizes}
    if not suspects or len(suspects) > MOST_COMPARED:
        return set()
    suspect_sizes = set(suspects.values())
    compared = [image for image, size in original_sizes.items() if size in suspect_sizes]
    original_digests = set(file_digests(root, compared).values())
    return {image for image, digest in file_digests(root, suspects).items() if digest in original_digests}


def _file_sizes(root: Path, images: set[str]) -> dict[str, int]:
    sizes = {}
    for image in images:
        with suppress(OSError):
            sizes[image] = os.stat(f"{root}/{image}").st_size
    return sizes
