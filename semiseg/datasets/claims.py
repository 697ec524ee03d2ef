"""Deciding what it means when several masks name one image: objects, classes, or rivals."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from semiseg.datasets.layout import MASK_WORDS, Layout, folder_of, parent_of
from semiseg.datasets.matching import stem_of


class Claim(NamedTuple):
    """A mask that fits an image."""

    mask: str
    images: list[str]
    """All the images that the mask fits equally well."""
    is_exact: bool = True
    """False if the mask's name only starts with the image's, or its folder names the image."""


def settle(claims: Mapping[str, Sequence[Claim]], layout: Layout) -> None:
    """Give each image its mask or masks, or note it as ambiguous."""
    tags_of = {}
    for image, its_claims in claims.items():
        masks = _without_lookalikes(image, its_claims, layout)
        layout.masks[image] = masks[0]
        tags_of[image] = {mask: _tag(mask, image) for mask in masks}
        if other_images := sorted({other for claim in its_claims for other in claim.images} - {image}):
            layout.ambiguous[image] = [*masks, *other_images]

    is_by_class = any(all(tags.values()) and len(set(tags.values())) > 1 for tags in tags_of.values())
    for image, tags in tags_of.items():
        masks = list(tags)
        are_numbered = len({(parent_of(mask), tag) for mask, tag in tags.items()}) == 1
        are_numbered &= len({stem_of(mask) for mask in masks}) == len(masks)
        if is_by_class and all(tags.values()):
            layout.class_masks[image] = tags
        elif len(masks) > 1 and are_numbered and not is_by_class:
            layout.object_masks[image] = masks
        elif len(masks) > 1 or is_by_class:
            layout.ambiguous.setdefault(image, masks)


def flags_to_choose(masks: Sequence[str]) -> str:
    """Write the settings that would pick each of some rival masks."""
    folders = [mask.split("/")[:-1] for mask in masks]
    shared = set(folders[0]).intersection(*folders)
    start = len(os.path.commonprefix(list(masks)))  # noqa: RUF071 (by letter)
    patterns = []
    for mask, its_folders in zip(masks, folders, strict=True):
        own = [folder for folder in its_folders if folder not in shared]
        patterns.append(own[-1] if own else f"*{mask[max(0, start - 1) :].rpartition('/')[2]}")
    return " or ".join(f"--data.masks '{pattern}'" for pattern in patterns[:3])


def _without_lookalikes(image: str, claims: Sequence[Claim], layout: Layout) -> list[str]:
    """Beside `x.png`, the file `x_mask_1.png` is another object, but `x_2.png` may have lost its image."""
    has_exact = any(claim.is_exact for claim in claims)
    masks = []
    for claim in sorted(claims):
        is_further_object = not _tag(claim.mask, image) and any(
            re.fullmatch(MASK_WORDS, word) for word in _added_words(claim.mask, image)
        )
        if claim.is_exact or not has_exact or is_further_object:
            masks.append(claim.mask)
        else:
            layout.orphans.append(claim.mask)
    return masks


def _added_words(mask: str, image: str) -> list[str]:
    stem, image_stem = stem_of(mask), stem_of(image)
    return re.findall(r"[^\W\d_]+", stem[len(image_stem) :]) if stem.startswith(image_stem) else []


def _tag(mask: str, image: str) -> str:
    """Return the words by which a mask's folder and name go beyond its image's, such as a class."""
    known = {*folder_of(image).place, " ".join(re.findall(r"[^\W_]+", stem_of(image)))}
    folders = [part for part in folder_of(mask).place if part not in known]
    words = [word for word in _added_words(mask, image) if not re.fullmatch(MASK_WORDS, word)]
    return " ".join([*folders, *words])
