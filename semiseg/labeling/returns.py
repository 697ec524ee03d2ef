"""Reading what an annotator sends back, and tying it to the pool's images."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from semiseg.datasets.matching import Wanted, match_images
from semiseg.errors import UserError
from semiseg.io.archives import unpack
from semiseg.io.files import file_digest
from semiseg.labeling.annotations import Export
from semiseg.labeling.discovery import find_sources
from semiseg.labeling.manifest import MANIFEST_NAME, Manifest, PackedImage
from semiseg.labeling.mask_folder import read_mask_folder
from semiseg.labeling.reader import number_classes, read_sources, wanted
from semiseg.runs.pool import Pool


def find_manifests(*places: Path) -> list[Manifest]:
    """Those of the packs in and below these folders."""
    patterns = [depth + MANIFEST_NAME for depth in ("", "*/", "*/*/")]
    files = {file.resolve() for place in places for pattern in patterns for file in place.glob(pattern)}
    return [Manifest.load(file.parent) for file in sorted(files)]


def read_return(path: Path, classes: Sequence[str]) -> Export:
    """A tool's export, or else a folder of masks. Unpainted pixels are given no class."""
    if not path.exists():
        raise UserError(f"{path} does not exist. Give the file, zip or folder that your tool exported.")
    if path.is_file() and path.suffix.lower() == ".zip":
        path = unpack(path)
        inside = list(path.iterdir())
        if len(inside) == 1 and (inside[0] / "masks").is_dir():
            path = inside[0]
    # The archives in a pack are the ones that went out.
    sources = [s for s in find_sources(path) if s.folder == path or not (path / MANIFEST_NAME).exists()]
    if export := read_sources(sources, "ignore"):
        return export
    if path.is_dir() and ((path / "masks").is_dir() or not (path / "images").is_dir()):
        export = read_mask_folder(path, classes)
        number_classes(export, "ignore")
        if export.images:
            return export
    raise UserError(
        f"{path} holds no labels. Give a CVAT, COCO or Labelme export, Label Studio's JSON export "
        "with submitted annotations, or a folder whose masks/ holds PNG files named after the images."
    )


@dataclass
class Target:
    """Where a name in an export leads."""

    path: str | None
    """Relative to the pool's root."""
    packed: PackedImage | None


def locate(
    export: Export, pool: Pool, root: Path, paths: Sequence[str], manifests: Sequence[Manifest]
) -> list[Target]:
    """A target for each of the export's images, then for each skipped name.

    They are sought among the packed images, which may have been renamed since, and then among `paths`.
    """
    names = [*map(wanted, export.images), *map(Wanted, export.skipped)]
    packed = [_packed(name, manifests, served="Label Studio" in export.format) for name in names]
    others = [name for name, image in zip(names, packed, strict=True) if image is None]
    matched = iter(match_images(others, paths if others else [], pool.entries, strict=True))
    by_digest = {entry.digest: path for path, entry in pool.entries.items()}
    sent = {image.path: image for manifest in manifests for image in manifest.images.values()}
    targets = []
    for image in packed:
        if image is None:
            path = next(matched)
            targets.append(Target(path, sent.get(path or "")))
        elif (root / image.path).is_file() and file_digest(root / image.path) == image.digest:
            targets.append(Target(image.path, image))
        else:
            targets.append(Target(by_digest.get(image.digest), image))
    return targets


def _packed(sought: Wanted, manifests: Sequence[Manifest], served: bool) -> PackedImage | None:
    # Label Studio sees the pack's images/ folder, and CVAT only what is inside it.
    names = [sought.name, sought.name.removeprefix("images/")]
    for name in reversed(names) if served else names:
        found = [image for manifest in manifests if (image := manifest.find(name, sought.is_mask))]
        if len({image.digest for image in found}) == 1:
            suggestions = [digest for image in found for digest in image.suggestions]
            return PackedImage(found[0].file, found[0].path, found[0].digest, suggestions)
    return None
