"""Deciding which images are labelled, held out or in the pool."""

import logging
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from semiseg.datasets.discovery import DatasetFiles
from semiseg.datasets.measuring import measure_all
from semiseg.errors import first_few
from semiseg.io.files import file_digest, short_hash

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


def split_images(
    files: DatasetFiles,
    *,
    query_rounds: Mapping[str, int],
    imported: set[str],
    revealed: set[str] | None,
    for_training: bool,
) -> Split:
    """Sort every image into a set.

    Args:
        files: The images and their labels.
        query_rounds: The round in which each image on the pool's record was asked for.
        imported: The images whose labels came back through `import`.
        revealed: In a simulation, the images whose labels were paid for. Otherwise None.
        for_training: False when a checkpoint is scored, which needs no training set.
    """
    source, fraction = files.source, files.source.labeled_fraction
    simulating = revealed is not None
    named = _named_sets(files, for_training)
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

    if not val and source.val is None:
        # Later labels all go to training, so that every round is scored on the same images.
        candidates = labeled if len(labeled) > 1 else labeled | _earliest_answers(answered, query_rounds)
        val = _choose_validation(files.root, candidates, fraction=source.val_fraction, seed=source.split_seed)
        held_out |= val
        if val:
            log.info(f"There is no validation set, so {len(val)} of {len(candidates)} labels are held out.")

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
    pool = _without_held_out(files.root, pool - labeled, held_out=held_out, scored=val | test)
    return Split(labeled=labeled, unlabeled=pool, val=val, test=test)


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


def _uniform_hash(*parts: object) -> float:
    """Return a number in [0, 1) that depends on nothing but `parts`."""
    return int(short_hash(parts), 16) / 16**12


def _choose_validation(root: Path, images: set[str], fraction: float, seed: int) -> set[str]:
    """Choose the validation images: those whose seeded content hash is below `fraction`.

    Adding images does not change the split. So that neither side is empty, the lowest hash is
    always chosen and the highest never is.
    """
    if len(images) < 2 or not fraction:
        return set()
    identities = _digests(root, images)
    for image in images:
        if ".rf." in image:  # Roboflow's augmented copies share the name before this, and stay together.
            identities[image] = os.path.basename(image).partition(".rf.")[0]
    hashes = {image: _uniform_hash(seed, "val", identity) for image, identity in identities.items()}
    lowest, highest = min(hashes.values()), max(hashes.values())
    chosen = {image for image in images if hashes[image] < fraction or hashes[image] == lowest}
    chosen -= {image for image in images if hashes[image] == highest}
    return chosen or {min(images)}


def _choose_fraction(images: set[str], fraction: float, seed: int) -> set[str]:
    """Choose a seeded share of at least one image. A smaller share is part of a larger one."""
    order = sorted(images, key=lambda image: (_uniform_hash(seed, "labeled", os.path.basename(image)), image))
    count = max(1, int(len(order) * fraction + 0.5))
    return set(order[:count])


def _without_held_out(root: Path, pool: set[str], held_out: set[str], scored: set[str]) -> set[str]:
    listed_twice = pool & held_out
    copies = _find_copies(root, pool - held_out, originals=scored)
    if leaked := sorted(listed_twice | copies):
        log.info(f"Left out of the pool, as validation or test images or their copies: {first_few(leaked)}.")
    return pool - listed_twice - copies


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
    original_digests = set(_digests(root, compared).values())
    return {image for image, digest in _digests(root, suspects).items() if digest in original_digests}


def _file_sizes(root: Path, images: set[str]) -> dict[str, int]:
    sizes = {}
    for image in images:
        with suppress(OSError):
            sizes[image] = os.stat(f"{root}/{image}").st_size
    return sizes


def _digests(root: Path, images: Collection[str]) -> dict[str, str]:
    """Hash each file. An unreadable one keeps its path in place of a digest, and the checks report it."""
    files = [root / image for image in images]
    digests = measure_all(file_digest, files, root=root, title="Comparing images")
    return {
        image: digest if isinstance(digest, str) else image
        for image, digest in zip(images, digests, strict=True)
    }
