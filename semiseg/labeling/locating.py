"""Finding the image file that an export means. A doubt is an error: a wrong one would go unnoticed."""

import filecmp
import os
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from semiseg.datasets.matching import Key, Match, Name, mask_keys, match_names, split_path
from semiseg.errors import UserError
from semiseg.io.archives import archive_cache
from semiseg.io.folders import find_images
from semiseg.labeling.annotations import AnnotatedImage
from semiseg.labeling.mask_files import MaskFile

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}-")
_CONTAINER_FOLDER = re.compile(r"(jpeg)?images?|imgs?|data")


class ExportedName(NamedTuple):
    """An image as an export calls it."""

    text: str
    is_mask: bool = False
    """Whether the name is a mask's, whose extension says nothing about the image's."""
    near: Path | None = None
    """Between equal names, the file closest to this folder is meant."""

    @classmethod
    def of(cls, image: AnnotatedImage, near: Path | None = None) -> ExportedName:
        """Take the name of an annotated image."""
        return cls(image.name, is_mask=isinstance(image.drawing, MaskFile), near=near)


def match_exported(
    exported: Sequence[ExportedName],
    paths: Collection[str],
    *,
    preferred: Collection[str] = (),
    folders_must_agree: bool = False,
    masks_have_affixes: bool = False,
) -> list[str | None]:
    """Return the one of `paths` that each name means, or None.

    Args:
        exported: The names.
        paths: The image files, with forward slashes.
        preferred: Files that win a tie.
        folders_must_agree: Otherwise all the images may have moved to a folder of another name.
        masks_have_affixes: Whether people named the masks, as `1_mask.png` or `gt_1.png`, and not a tool.
    """
    names = [_name_of(each, masks_have_affixes) for each in exported]
    matches = match_names(names, paths, preferred=preferred, avoid_mask_folders=True)
    for each, match in zip(exported, matches, strict=True):
        if len(match.files) > 1:
            raise UserError(
                f"The export's {each.text!r} could be {match.files[0]} or {match.files[1]}. "
                "Give the image its folder in the export, or move the other file away."
            )
    # Where some names' folders exist as written, b/1.jpg is missing rather than another name of a/1.jpg.
    folders_must_agree |= any(match.shared_folders for match in matches)
    return [
        None if not match.files or (folders_must_agree and _folders_differ(name, match)) else match.files[0]
        for name, match in zip(names, matches, strict=True)
    ]


def _name_of(exported: ExportedName, masks_have_affixes: bool) -> Name:
    *folders, file_name = split_path(exported.text) or [""]
    stem, suffix = os.path.splitext(file_name)
    stems = [stem, _UPLOAD_PREFIX.sub("", stem), stem.removesuffix("_mask")]
    # A mask or a converted copy of x.tif may be called x.png or x.tif.png.
    keys = [key for each in stems for key in (Key("stem", each), Key("name", each))]
    if not exported.is_mask:
        keys.append(Key("stem", file_name))
    elif masks_have_affixes:
        keys += mask_keys(stem)
    if "/upload/" in exported.text:
        folders = []  # They are Label Studio's own.
        keys += [Key("stem as uploaded", each) for each in stems]
    near = split_path(str(exported.near or ""))
    return Name(keys, folders, suffix=None if exported.is_mask else suffix, near=near)


def _folders_differ(name: Name, match: Match) -> bool:
    if match.shared_folders or not name.folders or "/" not in match.files[0]:
        return False
    return not _CONTAINER_FOLDER.fullmatch(name.folders[-1])


def locate_images(images: Sequence[AnnotatedImage], folders: Collection[Path]) -> None:
    """Set `image` on each annotation whose file is below one of the folders."""
    tops = {Path(os.path.abspath(folder)) for folder in folders}
    for image in images:
        beside = Path(os.path.abspath(image.source.parent / image.name))
        is_inside = any(beside.is_relative_to(top) for top in tops)
        if is_inside and not isinstance(image.drawing, MaskFile) and os.path.isfile(beside):
            image.image = beside
    missing = [image for image in images if image.image is None]
    if not missing:
        return
    files = dict.fromkeys(f"{top.as_posix()}/{name}" for top in sorted(tops) for name in find_images(top))
    paths = [file for file in files if not re.search("/Segmentation(Class|Object)/", file)]
    names = [ExportedName.of(image, near=Path(os.path.abspath(image.source.parent))) for image in missing]
    for image, path in zip(missing, match_exported(names, paths), strict=True):
        image.image = Path(path) if path else None


def prefer_originals(images: Sequence[AnnotatedImage], root: Path) -> None:
    """Replace an archive's copy of an image by the user's own file, which would else seem unlabelled."""
    unpacked = os.path.abspath(archive_cache().folder)
    copies = defaultdict(list)
    for image in images:
        if image.image and image.image.is_relative_to(unpacked):
            copies[image.image.name].append(image)
    if not copies:
        return
    for name in find_images(root):
        namesakes = copies.get(name.rpartition("/")[2], [])
        for image in namesakes:
            if image.image and filecmp.cmp(image.image, root / name, shallow=False):
                image.image = Path(os.path.abspath(root / name))
                namesakes.remove(image)
                break
