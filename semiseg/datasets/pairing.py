"""Scanning a folder: telling images from masks, and pairing them by name."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

from semiseg.datasets.claims import Claim, settle
from semiseg.datasets.classes import CLASS_FILES
from semiseg.datasets.layout import Folder, Layout, describe_folder, folder_of, parent_of
from semiseg.datasets.matching import (
    MOST_NAMESAKES,
    Key,
    files_by_key,
    has_mask_affix,
    has_mask_word_inside,
    mask_keys,
    prefix_keys,
    stem_of,
)
from semiseg.datasets.measuring import measure_all
from semiseg.datasets.names import SPLIT_WORDS, fold
from semiseg.errors import UserError
from semiseg.io.folders import walk
from semiseg.io.images import is_image
from semiseg.io.predicted import BY_PRODUCTS, LIST_NAME, Predictions, pixel_digest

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
Claims = dict[str, list[Claim]]


def scan(folder: Path, mask_patterns: Mapping[str, str | None] | None = None) -> Layout:
    """List the files below a folder, and pair its images with their masks. Predictions are neither.

    Args:
        folder: The dataset's folder.
        mask_patterns: The user's word on which files are masks, each pattern with its class or None.
    """
    layout = _list_files(folder)
    lists = [path for path in layout.passed_over.hidden if path.endswith(LIST_NAME)]
    predictions = Predictions(folder, *((folder / path).parent for path in lists))
    once_predicted = {path.relative_to(folder).as_posix() for path in predictions.listed_files()}
    once_predicted &= layout.pictures
    _pair(layout, known_masks=once_predicted)
    if untouched := untouched_predictions(folder, layout.pictures - layout.images, predictions):
        layout.pictures -= untouched
        layout.predictions |= untouched
        _pair(layout, known_masks=once_predicted - untouched)
    if mask_patterns:
        _pair_chosen(layout, mask_patterns)
    return layout


def untouched_predictions(folder: Path, paths: Collection[str], predictions: Predictions) -> set[str]:
    """Return those of some masks that are as a model wrote them."""
    suspects = [path for path in paths if predictions.may_include(folder / path)]
    files = [folder / path for path in suspects]
    digests = measure_all(pixel_digest, files, root=folder, title="Telling predictions from labels")
    pairs = zip(suspects, digests, strict=True)
    return {path for path, digest in pairs if predictions.has_digest(folder / path, str(digest))}


def _list_files(folder: Path) -> Layout:
    layout = Layout()
    for prefix, names in sorted(walk(folder, layout.passed_over)):
        for name in names:
            lower = name.lower()
            if (is_by_product := lower.endswith(BY_PRODUCTS)) or is_image(lower):
                (layout.predictions if is_by_product else layout.pictures).add(prefix + name)
                continue
            layout.other_files.append(prefix + name)
            if lower in CLASS_FILES and prefix.count("/") <= 2:
                layout.class_files.append(prefix + name)
            elif lower in _LIST_FILES and prefix.lower() in _LIST_FOLDERS:
                layout.lists.setdefault(_LIST_FILES[lower], []).append(prefix + name)
            may_be_yolo = lower.endswith(".txt") and "labels/" in f"{folder.name}/{prefix}".lower()
            if may_be_yolo or lower.endswith((*EXPORT_SUFFIXES, "labelmap.txt")):
                layout.may_hold_exports = True
    return layout


def _pair(layout: Layout, known_masks: set[str]) -> None:
    layout.forget_pairs()
    by_role, claims = defaultdict(list), Claims()
    for path in sorted(layout.pictures - known_masks):
        by_role[folder_of(path).role].append(path)
    images = _pair_marked_masks(by_role["image"], claims, layout)
    # A folder such as `segmentation/` or `face_masks/` may only be named after the project.
    doubtful = _pair_by_name(images, by_role["mask"], claims, layout, anywhere=True)
    doubtful = _pair_marked_masks(doubtful, claims, layout)
    layout.orphans += _pair_by_name(images, sorted(known_masks), claims, layout, anywhere=True)
    settle(claims, layout)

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


def _pair_chosen(layout: Layout, patterns: Mapping[str, str | None]) -> None:
    """Take the files that the user named as the only masks. Whatever else was a mask stays no image."""
    class_of: dict[str, str | None] = {}
    for pattern, name in patterns.items():
        fitting = [path for path in layout.pictures if _fits(path, pattern)]
        if not fitting:
            raise UserError(
                f"--data.masks: no picture fits {pattern!r}. Give a folder's name, or a pattern such as "
                "'*_gt.png'."
            )
        class_of |= dict.fromkeys(fitting, name)
    layout.images -= class_of.keys()
    layout.forget_pairs()
    claims = Claims()
    layout.orphans += _pair_by_name(sorted(layout.images), sorted(class_of), claims, layout, anywhere=True)
    settle(claims, layout)
    if any(patterns.values()):
        layout.object_masks, layout.class_order = {}, [name for name in patterns.values() if name]
        for image, its_claims in claims.items():
            layout.class_masks[image] = {claim.mask: str(class_of[claim.mask]) for claim in its_claims}
            if all(len(claim.images) == 1 for claim in its_claims):
                layout.ambiguous.pop(image, None)


def _fits(path: str, pattern: str) -> bool:
    path, pattern = fold(path), fold(pattern).replace("\\", "/").strip("/")
    return f"/{pattern}/" in f"/{path}" or fnmatchcase(path, pattern) or fnmatchcase(path, f"*/{pattern}")


def _pair_marked_masks(paths: list[str], claims: Claims, layout: Layout) -> list[str]:
    """Pair the masks among `paths` that lie beside their images, as `1_mask.png`. Return the other paths."""
    marked = [path for path in paths if has_mask_affix(path)]
    marked_set = set(marked)
    unmarked = [path for path in paths if path not in marked_set]
    rest = unmarked + _pair_by_name(unmarked, marked, claims, layout)
    # `1_mask_2.png` is one too, unless it has a mask itself.
    inside = [path for path in rest if has_mask_word_inside(path) and path not in claims and _mask_rank(path)]
    if not inside:
        return rest
    images = sorted(set(rest) - set(inside))
    return images + _claim(images, inside, claims, anywhere=False, is_exact=False)


def _pair_by_name(
    images: list[str], masks: list[str], claims: Claims, layout: Layout, anywhere: bool = False
) -> list[str]:
    """Let each mask claim the image with its name, and return the files that prove to be no masks.

    Those are the files of folders in which none found an image: `seg_1.png` may be what photos are called.
    """
    unpaired = _claim(images, masks, claims, anywhere, is_exact=True)
    if anywhere:
        unpaired = _claim(images, unpaired, claims, anywhere, is_exact=False)
        unpaired = _claim_lone_images(images, unpaired, claims)
    mask_folders = {parent_of(mask) for mask in set(masks) - set(unpaired)}
    layout.orphans += [path for path in unpaired if parent_of(path) in mask_folders]
    return [path for path in unpaired if parent_of(path) not in mask_folders]


def _claim(images: list[str], masks: list[str], claims: Claims, anywhere: bool, is_exact: bool) -> list[str]:
    """Return the masks that found no image. With `anywhere` they look beyond their parallel folder."""
    if not masks:
        return []
    keys = {mask: mask_keys(stem_of(mask)) if is_exact else prefix_keys(mask) for mask in masks}
    images_at: dict[tuple[tuple[str, ...], Key], list[str]] = defaultdict(list)
    for key, namesakes in files_by_key(images, set().union(*keys.values())).items():
        for image in namesakes:
            folder = folder_of(image)
            elsewhere = _ANYWHERE_IN_THE_POOL if folder.split == "pool" else _ANYWHERE_BUT_THE_POOL
            images_at[folder.place, key].append(image)
            images_at[elsewhere, key].append(image)
    image_places = {describe_folder(parent).place for parent in {parent_of(image) for image in images}}

    unpaired = []
    for mask in masks:
        folder = folder_of(mask)
        places = [folder.place]
        has_parallel_folder = folder.role == "mask" and folder.place and folder.place in image_places
        if anywhere and not has_parallel_folder:
            places += [_ANYWHERE_BUT_THE_POOL, _ANYWHERE_IN_THE_POOL]
        for place_and_key in product(places, keys[mask]):
            namesakes = images_at.get(place_and_key, [])[:MOST_NAMESAKES]
            if fitting := [image for image in namesakes if _splits_agree(folder, folder_of(image))]:
                for image in fitting:
                    claims.setdefault(image, []).append(Claim(mask, fitting, is_exact))
                break
        else:
            unpaired.append(mask)
    return unpaired


def _claim_lone_images(images: list[str], masks: list[str], claims: Claims) -> list[str]:
    """Give `x/masks/` to the only image of `x/images/`, whatever the masks are called."""
    if not masks:
        return []
    images_at = defaultdict(list)
    for image in images:
        images_at[folder_of(image).place].append(image)
    unpaired = []
    for mask in masks:
        place = folder_of(mask).place
        if set(place) - SPLIT_WORDS.keys() and len(lone := images_at.get(place, [])) == 1:
            claims.setdefault(lone[0], []).append(Claim(mask, lone, is_exact=False))
        else:
            unpaired.append(mask)
    return unpaired


def _splits_agree(mask_folder: Folder, image_folder: Folder) -> bool:
    return mask_folder.split is None or image_folder.split in (None, "pool", mask_folder.split)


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
