"""Files that are not one image each: TIFF stacks, and nnU-Net's channels."""

import logging
import re
from collections import defaultdict
from itertools import islice

from semiseg.datasets.discovery import DatasetFiles
from semiseg.errors import UserError
from semiseg.io.images import is_tiff
from semiseg.io.stacks import count_pages, join_channels, split_pages

PROBED_FILES = 3
log = logging.getLogger(__name__)


def expand_files(files: DatasetFiles) -> dict[str, list[str]]:
    """Replace some of the dataset's files by the images that they make up, and return those for each."""
    images_of = _join_channels(files) if files.is_nnunet else _split_stacks(files)
    for file, images in images_of.items():
        files.other_files_read |= {file, *files.label_files(file)}
        files.labels.pop(file, None)
        files.layout.ambiguous.pop(file, None)
        for members in (files.images, *files.splits.values()):
            if file in members:
                members.remove(file)
                members.update(images)
    return images_of


def _join_channels(files: DatasetFiles) -> dict[str, list[str]]:
    cases = defaultdict(list)
    for image in sorted(files.images):
        if match := re.fullmatch(r"(.*)_\d{4}\.\w+", image):
            cases[match[1]].append(image)
    images_of: dict[str, list[str]] = {}
    for case, (first, *others) in cases.items():
        if others:
            channels = [files.root / each for each in (first, *others)]
            joined = files.relative(join_channels(channels, name=case.rpartition("/")[2]))
            images_of |= {first: [joined]} | {other: [] for other in others}
            if first in files.labels:
                files.labels[joined] = files.labels[first]
    return images_of


def _split_stacks(files: DatasetFiles) -> dict[str, list[str]]:
    if not _pages_are_images(files):
        return {}
    images_of = {}
    for stack in sorted(image for image in files.images if count_pages(files.root / image) > 1):
        images_of[stack] = [files.relative(page) for page in split_pages(files.root / stack)]
        if (mask := files.labels.get(stack)) is None:
            continue
        pages = count_pages(files.root / mask) if isinstance(mask, str) else 1
        if not isinstance(mask, str) or pages != len(images_of[stack]):
            raise UserError(
                f"{stack} has {len(images_of[stack])} pages, but its label {mask} has {pages}. Label every "
                "page, or add --data.pages bands if the pages are one image's bands."
            )
        masks = [files.relative(page) for page in split_pages(files.root / mask)]
        files.labels |= zip(images_of[stack], masks, strict=True)
    log.info(f"Each page of {len(images_of)} TIFF stacks is an image.")
    return images_of


def _pages_are_images(files: DatasetFiles) -> bool:
    """A stack's pages may be slices or bands. Its mask tells which: it has as many pages, or one."""
    if files.source.pages:
        return files.source.pages == "images"
    if files.labels:
        masks = (mask for mask in files.labels.values() if isinstance(mask, str) and is_tiff(mask))
        return any(count_pages(files.root / mask) > 1 for mask in masks)
    for image in islice(sorted(filter(is_tiff, files.images)), PROBED_FILES):
        if (pages := count_pages(files.root / image)) > 1:
            raise UserError(
                f"{image} has {pages} pages. If each is an image, add --data.pages images. If they are one "
                "image's bands, add --data.pages bands."
            )
    return False
