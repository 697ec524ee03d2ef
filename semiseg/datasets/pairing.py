"""Scanning a folder: telling images from masks, and pairing them by name."""

from collections import defaultdict
from itertools import product
from pathlib import Path
from typing import NamedTuple

from semiseg.datasets.classes import CLASS_FILES
from semiseg.datasets.layout import Folder, Layout, describe_folder, folder_of, parent_of
from semiseg.datasets.matching import MOST_NAMESAKES, Key, files_by_key, has_mask_affix, mask_keys, stem_of
from semiseg.datasets.names import SPLIT_WORDS
from semiseg.io.folders import walk
from semiseg.io.images import is_image

EXPORT_SUFFIXES = (".json", ".xml", ".zip")
_MASK_RANK = {"png": 3, "gif": 2, "tif": 1, "tiff": 1, "bmp": 1, "pgm": 1}
"""Of two files with one stem, the one whose extension ranks higher is the mask."""
_LIST_FOLDERS = ("", "splits/", "imagesets/segmentation/")
_LIST_FILES = {f"{word}.txt": split for word, split in SPLIT_WORDS.items()} | {
    "labeled.txt": "labeled",
    "unlabeled.txt": "unlabeled",
}
# Two more places, beside the folders' own, in which a mask may look for its image.
_ANYWHERE_BUT_THE_POOL = ("*",)
_ANYWHERE_IN_THE_POOL = ("*", "pool")


class _Claim(NamedTuple):
    """A mask that fits an image. The claim with the lowest `distance` wins."""

    distance: int
    mask: str
    images: list[str]
    """All the images that the mask fits equally well."""


def scan(folder: Path) -> Layout:
    """List the files below a folder, and pair its images with their masks. No file is opened."""
    layout = Layout()
    for prefix, names in sorted(walk(folder)):
        for name in names:
            lower = name.lower()
            if is_image(lower):
                layout.pictures.add(prefix + name)
            elif lower in CLASS_FILES and prefix.count("/") <= 2:
                layout.class_files.append(prefix + name)
            elif lower in _LIST_FILES and prefix.lower() in _LIST_FOLDERS:
                layout.lists.setdefault(_LIST_FILES[lower], []).append(prefix + name)
            if lower.endswith((*EXPORT_SUFFIXES, "labelmap.txt")):
                layout.may_hold_exports = True
    _pair(layout)
    return layout


def _pair(layout: Layout) -> None:
    by_role = defaultdict(list)
    for path in sorted(layout.pictures):
        by_role[folder_of(path).role].append(path)
    images = _pair_marked_masks(by_role["image"], layout)
    # A folder such as `segmentation/` or `face_masks/` may only be named after the project.
    doubtful = _pair_marked_masks(_pair_by_name(images, by_role["mask"], layout), layout)

    unpaired = [path for path in images + doubtful if path not in layout.masks]
    side_by_side = _pair_by_extension(unpaired)
    if not side_by_side and len(layout.pictures) == len(images) == 2:
        side_by_side = _pair_one_scene(images)
    layout.masks |= side_by_side

    folders_with_images = {parent_of(image) for image in layout.masks}
    for path in doubtful:
        is_named_for_masks_alone = set(folder_of(path).place) <= SPLIT_WORDS.keys()
        if is_named_for_masks_alone and _mask_rank(path) and parent_of(path) not in folders_with_images:
            layout.orphans.append(path)
        else:
            images.append(path)
    layout.images = set(images) - set(side_by_side.values())


def _pair_marked_masks(paths: list[str], layout: Layout) -> list[str]:
    """Pair the masks among `paths` that lie beside their images, as `1_mask.png`. Return the other paths."""
    marked = [path for path in paths if has_mask_affix(path)]
    marked_set = set(marked)
    unmarked = [path for path in paths if path not in marked_set]
    return unmarked + _pair_by_name(unmarked, marked, layout)


def _pair_by_name(images: list[str], masks: list[str], layout: Layout) -> list[str]:
    """Give each mask to the image with its name, and return the files that prove to be no masks.

    Those are the files of folders in which none found an image: `seg_1.png` may be what photos are called.
    """
    if not masks:
        return []
    keys = {mask: mask_keys(stem_of(mask)) for mask in masks}
    images_at: dict[tuple[tuple[str, ...], Key], list[str]] = defaultdict(list)
    for key, namesakes in files_by_key(images, set().union(*keys.values())).items():
        for image in namesakes:
            folder = folder_of(image)
            anywhere = _ANYWHERE_IN_THE_POOL if folder.split == "pool" else _ANYWHERE_BUT_THE_POOL
            images_at[folder.place, key].append(image)
            images_at[anywhere, key].append(image)
    image_places = {describe_folder(parent).place for parent in {parent_of(image) for image in images}}

    claims: dict[str, list[_Claim]] = defaultdict(list)
    unpaired = []
    for mask in masks:
        folder = folder_of(mask)
        places = [folder.place]
        has_parallel_folder = folder.place and folder.place in image_places
        if folder.role == "mask" and not has_parallel_folder:
            places += [_ANYWHERE_BUT_THE_POOL, _ANYWHERE_IN_THE_POOL]
        for distance, place_and_key in enumerate(product(places, keys[mask])):
            namesakes = images_at.get(place_and_key, [])[:MOST_NAMESAKES]
            if fitting := [image for image in namesakes if _splits_agree(folder, folder_of(image))]:
                for image in fitting:
                    claims[image].append(_Claim(distance, mask, fitting))
                break
        else:
            unpaired.append(mask)
    _settle(claims, layout)

    mask_folders = {parent_of(mask) for mask in set(masks) - set(unpaired)}
    layout.orphans += [path for path in unpaired if parent_of(path) in mask_folders]
    return [path for path in unpaired if parent_of(path) not in mask_folders]


def _splits_agree(mask_folder: Folder, image_folder: Folder) -> bool:
    return mask_folder.split is None or image_folder.split in (None, "pool", mask_folder.split)


def _settle(claims: dict[str, list[_Claim]], layout: Layout) -> None:
    for image, its_claims in claims.items():
        best, *others = sorted(its_claims)
        layout.masks[image] = best.mask
        other_masks = [claim.mask for claim in others if claim.distance == best.distance]
        other_images = [other for other in best.images if other != image]
        if other_masks or other_images:
            layout.ambiguous[image] = [best.mask, *other_masks, *other_images]


def _pair_by_extension(paths: list[str]) -> dict[str, str]:
    """Pair `x.jpg` with `x.png`."""
    by_stem = defaultdict(list)
    for path in paths:
        by_stem[path.rpartition(".")[0]].append(path)
    pairs = {}
    for namesakes in by_stem.values():
        if len(namesakes) > 1:
            image, *_, mask = sorted(namesakes, key=_mask_rank)
            if _mask_rank(image) < _mask_rank(mask):
                pairs[image] = mask
    return pairs


def _pair_one_scene(two_paths: list[str]) -> dict[str, str]:
    """Pair the only two pictures, if just one of them has `mask` somewhere in its name."""
    masks = [path for path in two_paths if "mask" in stem_of(path)]
    images = [path for path in two_paths if path not in masks]
    return {images[0]: masks[0]} if len(masks) == 1 else {}


def _mask_rank(path: str) -> int:
    return _MASK_RANK.get(path.rpartition(".")[2].lower(), 0)
