"""Accounting for every file that is neither an image in use, a label nor a setting."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from semiseg.datasets.discovery import DatasetFiles
from semiseg.datasets.layout import folder_of
from semiseg.datasets.matching import mask_keys, stem_of
from semiseg.errors import first_few

Unused = dict[str, list[str]]
"""Paths by the reason that they are not used. A folder ends in a slash, and stands for all in it."""
NOT_UNDERSTOOD = "files that look like labels, but are not understood"
UNREADABLE = "pool images that cannot be read"
_KINDS = {
    "videos, whose frames must be saved as images": r"mp4|mov|avi|mkv|webm|m4v|mpe?g|wmv|mts",
    "pictures in a format that is not read": (
        r"dcm|nii(\.gz)?|nrrd|mha|svs|ndpi|czi|nd2|lif|exr|hdr|psd|xcf|svg|jxl|tga|pbm|jfif|raw|dng|cr[23]|nef|arw"
    ),
    "archives": r"zip|tar|t?gz|bz2|xz|7z|rar",
}
_LABEL_SUFFIXES = re.compile(
    r"\.(jsonl?|xml|txt|[ct]sv|xlsx?|np[yz]|mat|h5|pkl|parquet|nii(\.gz)?|nrrd|zip)$"
)
_ALWAYS_LABELS = re.compile(r"\.(geojson|shp|gpkg|kml|roi|rle)$")
_LABEL_WORDS = re.compile(
    r"annotat|label(?!l?ed)|mask|export|coco|region|class|instances|polygon|(?<![a-z])(via|gt)(?![a-z])"
)
_LABEL_CONTENT = re.compile(
    rb"polygon|points|encodedpixels|segmentation|bbox|bndbox|\brle\b|annotat", re.IGNORECASE
)
MOST_OPENED = 200


def account_for(
    files: DatasetFiles, used: Collection[str], pool: set[str], left_out: Mapping[str, str]
) -> Unused:
    """Give a reason for each file under the root that is not used.

    Args:
        files: The dataset.
        used: The labelled, validation and test images.
        pool: The unlabelled images.
        left_out: Images that the split left out, with the reason.
    """
    layout, unused = files.layout, defaultdict(list)
    in_use = files.other_files_read.union(used, *(files.label_files(image) for image in used))
    masks_of_pool = set().union(*(files.label_files(image) for image in pool & files.labels.keys()))
    orphans = set(layout.orphans)
    for path in layout.pictures - pool - in_use:
        if path in left_out:
            reason = left_out[path]
        elif path in masks_of_pool:
            reason = "masks of pool images, which stay hidden"
        elif path in orphans:
            reason = "masks without an image"
        elif path in files.images:
            reason = "images that are in none of the sets"
        else:
            reason = "other masks, overlays and the like"
        unused[reason].append(path)

    others = [path for path in layout.other_files if path not in in_use]
    stems = {stem_of(image) for image in files.images} if any(map(_has_label_suffix, others)) else set()
    for position, path in enumerate(others):
        if not files.benchmark and _looks_like_labels(files, path, stems, may_open=position < MOST_OPENED):
            unused[NOT_UNDERSTOOD].append(path)
        else:
            kinds = (
                kind for kind, suffixes in _KINDS.items() if re.search(rf"\.({suffixes})$", path.lower())
            )
            unused[next(kinds, "other files")].append(path)
    unused["a model's predictions, which nobody has edited"] += layout.predictions
    unused["semiseg's own output"] += layout.passed_over.outputs
    unused["hidden and system files"] += layout.passed_over.hidden
    return {reason: sorted(paths) for reason, paths in sorted(unused.items()) if paths}


def not_understood_warning(unused: Unused) -> str | None:
    """Name the files that may hold labels that nobody is using."""
    if NOT_UNDERSTOOD not in unused:
        return None
    return (
        f"{len(unused[NOT_UNDERSTOOD])} files look like labels or class names, but are not used: "
        f"{first_few(unused[NOT_UNDERSTOOD])}. Name a class table with --data.classes, and an export with "
        "--data.labeled. Labels must be outlines or masks, in a format that the manual lists."
    )


def summary_of(unused: Unused) -> str:
    """Count the unused files by reason, in one line."""
    return "Not used: " + "; ".join(f"{len(paths)} {reason}" for reason, paths in unused.items()) + "."


def _has_label_suffix(path: str) -> bool:
    return _LABEL_SUFFIXES.search(path.lower()) is not None


def _looks_like_labels(files: DatasetFiles, path: str, image_stems: set[str], may_open: bool) -> bool:
    name = os.path.basename(path).lower()
    if _ALWAYS_LABELS.search(name):
        return True
    is_list = any(path in lists for lists in files.layout.lists.values())
    if not _has_label_suffix(name) or is_list or name.startswith(("readme", "licen")):
        return False
    names_an_image = any(key.text in image_stems for key in mask_keys(stem_of(name.removesuffix(".gz"))))
    if names_an_image or _LABEL_WORDS.search(name) or folder_of(path).role == "mask":
        return True
    if (
        not may_open
        or not name.endswith((".json", ".jsonl", ".xml", ".csv"))
        or not (files.root / path).is_file()
    ):
        return False
    with (files.root / path).open("rb") as file:
        return _LABEL_CONTENT.search(file.read(2**16)) is not None
