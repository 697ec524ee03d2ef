"""Finding annotation files, and telling their format without parsing them."""

import mmap
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from semiseg.io.archives import unpack
from semiseg.io.folders import walk
from semiseg.labeling import coco, cvat, label_studio, labelme, via, yolo
from semiseg.labeling.annotations import Export, reading

Reader = Callable[[Path], Export | None]
SIGNATURES: list[tuple[Reader, str, list[bytes]]] = [
    (labelme.read_shapes, ".json", [b'"shapes"', b'"imagePath"']),
    (coco.read_instances, ".json", [b'"segmentation"', b'"image_id"', b'"category_id"']),
    (label_studio.read_tasks, ".json", [b'"annotations"', b'"result"', b'"from_name"']),
    (label_studio.read_tasks, ".json", [b'"annotations"', b'"was_cancelled"']),
    (label_studio.read_tasks, ".json", [b'"annotation_id"', b'"original_width"']),
    (via.read_regions, ".json", [b'"shape_attributes"', b'"region_attributes"']),
    (cvat.read_xml, ".xml", [b"<annotations>"]),
]
"""A format's reader, its files' suffix, and words that each of its files holds."""
EXPORT_MEMBER = re.compile(r"(^|/)(labelmap\.txt|annotations\.xml|instances_[^/]*\.json|[^/]*\.coco\.json)$")
# Datasets may carry a sidecar file for every image. Past this many other files, no more are opened.
MAX_MISSES_IN_FOLDER = 200
MAX_MISSES = 5000


class AnnotationFile(NamedTuple):
    """A file of an export, with the function that reads it."""

    path: Path
    read: Reader
    export_folder: Path
    archive: Path | None = None
    """The zip that it came out of."""


def find_annotation_files(path: Path) -> list[AnnotationFile]:
    """Return the annotation files in a file, zip or folder."""
    if path.is_file() and path.suffix.lower() == ".zip":
        files, _ = _search(unpack(path))
        return [file._replace(archive=path) for file in files]
    if path.is_file():
        reader = _reader_of(path)
        return [AnnotationFile(path, reader, export_folder=path.parent)] if reader else []
    files, archives = _search(path)
    if files:  # An archive beside its unpacked copy would only repeat it.
        return files
    return [file for archive in archives if _holds_export(archive) for file in find_annotation_files(archive)]


def _search(top: Path) -> tuple[list[AnnotationFile], list[Path]]:
    """Return the annotation files and the archives below a folder."""
    files, archives, misses = [], [], 0
    yolo_folders = set()
    for prefix, names in walk(top):
        folder = _yolo_folder(top, prefix)
        if folder and folder not in yolo_folders and yolo.holds_labels(top / prefix, names):
            yolo_folders.add(folder)
            files.append(AnnotationFile(folder, yolo.read_labels, export_folder=top))
        miss_limit = min(misses + MAX_MISSES_IN_FOLDER, MAX_MISSES)
        suffixes = (".json", ".xml", ".zip", "labelmap.txt")
        candidates = [name for name in names if name.lower().endswith(suffixes)]
        for name in sorted(candidates, key=lambda name: ("annotations" not in name, name)):
            if misses >= miss_limit and name != "labelmap.txt":
                continue
            path = top / prefix / name
            if name.lower().endswith(".zip"):
                archives.append(path)
            elif reader := _reader_of(path):
                miss_limit = MAX_MISSES
                files.append(AnnotationFile(path, reader, export_folder=top))
            else:
                misses += 1
    return sorted(files, key=lambda file: file.path), archives


def _yolo_folder(top: Path, prefix: str) -> Path | None:
    """Return the nearest `labels` folder that a folder is, or lies in."""
    folder = top / prefix
    upwards = [folder, *folder.parents[: prefix.count("/")]]
    return next((each for each in upwards if each.name.lower() == yolo.FOLDER), None)


def _reader_of(path: Path) -> Reader | None:
    if path.name.lower() == "labelmap.txt":
        return cvat.read_masks if (path.parent / "SegmentationClass").is_dir() else None
    signatures = [(reader, words) for reader, suffix, words in SIGNATURES if path.suffix.lower() == suffix]
    if not signatures or not path.is_file() or path.stat().st_size == 0:
        return None
    with reading(path), path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        for reader, words in signatures:
            if all(text.find(word) >= 0 for word in words):
                return reader
    return None


def _holds_export(archive: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as opened:
            return any(EXPORT_MEMBER.search(name.replace("\\", "/")) for name in opened.namelist())
    except zipfile.BadZipFile, OSError:
        return False
