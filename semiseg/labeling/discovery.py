"""Finding annotation files, and telling their format without parsing them."""

import mmap
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from semiseg.io.archives import unpack
from semiseg.io.images import walk
from semiseg.labeling.annotations import Export, reading
from semiseg.labeling.coco import read_coco
from semiseg.labeling.cvat import read_cvat_xml
from semiseg.labeling.label_studio import read_label_studio
from semiseg.labeling.labelme import read_labelme
from semiseg.labeling.mask_folder import read_cvat_masks

Reader = Callable[[Path], Export | None]
SIGNATURES: list[tuple[Reader, str, list[bytes]]] = [
    (read_labelme, ".json", [b'"shapes"', b'"imagePath"']),
    (read_coco, ".json", [b'"segmentation"', b'"image_id"', b'"category_id"']),
    (read_label_studio, ".json", [b'"annotations"', b'"result"', b'"from_name"']),
    (read_label_studio, ".json", [b'"annotations"', b'"was_cancelled"']),
    (read_label_studio, ".json", [b'"annotation_id"', b'"original_width"']),
    (read_cvat_xml, ".xml", [b"<annotations>"]),
]
EXPORT_MEMBER = re.compile(r"(^|/)(labelmap\.txt|annotations\.xml|instances_[^/]*\.json|[^/]*\.coco\.json)$")
# Datasets may carry a sidecar file for every image. Past this many, no more are opened.
MAX_MISSES_IN_FOLDER = 200
MAX_MISSES = 5000


class Source(NamedTuple):
    file: Path
    read: Reader
    folder: Path
    """The top of the export."""


def find_sources(path: Path) -> list[Source]:
    """The annotation files in a file, zip or folder."""
    if path.is_file():
        if path.suffix.lower() == ".zip":
            return _search(unpack(path), [])
        return [Source(path, read, path.parent)] if (read := _reader_of(path)) else []
    archives: list[Path] = []
    # An archive beside its unpacked copy would only repeat it.
    return _search(path, archives) or [
        source for archive in archives if _holds_export(archive) for source in find_sources(archive)
    ]


def _search(top: Path, archives: list[Path]) -> list[Source]:
    sources, misses = [], 0
    for prefix, names in walk(top):
        give_up = min(misses + MAX_MISSES_IN_FOLDER, MAX_MISSES)
        candidates = (
            name for name in names if name.lower().endswith((".json", ".xml", ".zip", "labelmap.txt"))
        )
        for name in sorted(candidates, key=lambda name: ("annotations" not in name, name)):
            if misses >= give_up and name != "labelmap.txt":
                continue
            file = top / prefix / name
            if name.lower().endswith(".zip"):
                archives.append(file)
            elif read := _reader_of(file):
                give_up = MAX_MISSES
                sources.append(Source(file, read, top))
            else:
                misses += 1
    return sorted(sources, key=lambda source: source.file)


def _reader_of(file: Path) -> Reader | None:
    if file.name.lower() == "labelmap.txt":
        return read_cvat_masks if (file.parent / "SegmentationClass").is_dir() else None
    signatures = [(read, words) for read, suffix, words in SIGNATURES if file.suffix.lower() == suffix]
    if not signatures or not file.is_file() or not file.stat().st_size:
        return None
    with (
        reading(file),
        file.open("rb") as opened,
        mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ) as text,
    ):
        return next((read for read, words in signatures if all(text.find(word) >= 0 for word in words)), None)


def _holds_export(archive: Path) -> bool:
    try:
        with zipfile.ZipFile(archive) as opened:
            return any(EXPORT_MEMBER.search(name.replace("\\", "/")) for name in opened.namelist())
    except (zipfile.BadZipFile, OSError):
        return False
