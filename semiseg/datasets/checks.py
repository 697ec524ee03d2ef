"""Opening every labelled image and mask once, and reporting all that is wrong with them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.catalog import Catalog
from semiseg.datasets.masks import STRAY_SHARE, MaskDecoder, MaskStatistics, format_value, mask_statistics
from semiseg.datasets.measuring import measure_all
from semiseg.datasets.near_copies import find_near_copies
from semiseg.datasets.problems import Problems
from semiseg.datasets.resolution import (
    RANGE_IMAGES,
    ValueRange,
    class_widths,
    common_range,
    range_of,
    widened_to_classes,
)
from semiseg.datasets.samples import Sample
from semiseg.errors import UserError, first_few
from semiseg.io.images import read_header, read_with_missing

POOL_PROBES = 4
PARTIAL_FROM = 0.8
"""A mask with more than this share unlabelled is points or scribbles, and not a full mask with a void."""


@dataclass
class Findings(Problems):
    """What opening a dataset's files has shown."""

    pixels: dict[str, int] = field(default_factory=dict)
    """Pixels of each class in the labelled, validation and test images."""
    training_pixels: list[int] = field(default_factory=list)
    """Pixels of each class in the labelled training images."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """Height and width of the labelled training images or, if there are none, of some of the pool."""
    bands: int = 3
    value_range: ValueRange | None = None
    """None for 8-bit images."""
    val_pixels: list[int] = field(default_factory=list)
    pixels_by_image: dict[str, np.ndarray] = field(default_factory=dict)
    widths: dict[str, float] = field(default_factory=dict)
    """How wide each class's objects are in the training labels, in pixels."""
    digests: dict[str, str] = field(default_factory=dict)
    """A hash of the pixels of each labelled, validation and test image."""
    partly_labeled: set[str] = field(default_factory=set)
    """The training images that are nearly all unlabelled, as those with points or scribbles are."""
    unreadable: list[str] = field(default_factory=list)
    """Pool images, which training passes over."""

    def too_few_classes(self, classes: Sequence[str]) -> str | None:
        """Say why the training labels teach nothing, if they show a single class."""
        present = [name for name, count in zip(classes, self.training_pixels, strict=True) if count]
        if len(present) != 1:
            return None
        return (
            f"The training labels show only the class {present[0]!r}, so there is nothing to tell apart. "
            "Label images that show the others, or see with `check --pictures` how the masks are read."
        )


class _ImageFacts(TypedDict):
    height: int
    width: int
    bands: int
    is_sideways: bool
    digest: str
    value_range: NotRequired[ValueRange | None]
    """Only images of more than 8 bits have one."""


def inspect_files(catalog: Catalog, *, with_pool: bool = False) -> Findings:
    """Check the labelled, validation and test sets and, `with_pool`, the pool's images."""
    findings = Findings(errors=list(catalog.problems.errors), warnings=list(catalog.problems.warnings))
    samples = {sample.path: sample for sample in (*catalog.labeled, *catalog.val, *catalog.test)}
    # With no labels, a sample of the pool has to tell the bands and their range.
    training = [sample.path for sample in catalog.labeled] or _evenly_spaced(catalog.unlabeled, RANGE_IMAGES)
    paths = [*training, *samples, *(catalog.unlabeled if with_pool else ())]
    images = _check_images(catalog.root, list(dict.fromkeys(paths)), samples.keys(), findings)
    _check_leaks(catalog, images, findings)
    pixels, interior = _check_masks(catalog.root, list(samples.values()), images, findings)
    trained, classes = slice(len(catalog.labeled)), slice(len(catalog.classes))
    held_out = slice(trained.stop, trained.stop + len(catalog.val))

    findings.pixels = dict(zip(catalog.classes, pixels[:, classes].sum(0).tolist(), strict=True))
    findings.training_pixels = pixels[trained, classes].sum(0).tolist()
    findings.val_pixels = pixels[held_out, classes].sum(0).tolist()
    findings.widths = dict(
        zip(catalog.classes, class_widths(pixels[trained], interior[trained]), strict=False)
    )
    findings.pixels_by_image = dict(zip(samples, pixels[:, classes], strict=True))
    is_partial = pixels[trained, IGNORE] > PARTIAL_FROM * pixels[trained].sum(1)
    findings.partly_labeled = {
        each.path for each, flag in zip(catalog.labeled, is_partial, strict=True) if flag
    }
    findings.digests = {path: images[path]["digest"] for path in samples if path in images}
    if samples:
        _check_classes(catalog, findings)

    readable = [images[path] for path in training if path in images]
    findings.sizes = [(image["height"], image["width"]) for image in readable]
    if typical := readable or list(images.values()):
        findings.bands = typical[0]["bands"]
        findings.value_range = common_range([image.get("value_range") for image in typical])
    if findings.value_range and catalog.labeled and not findings.errors:
        findings.value_range = widened_to_classes(
            findings.value_range, catalog.labeled, pixels[trained, classes]
        )
    return findings


def pool_digests(catalog: Catalog) -> dict[str, str]:
    """Hash the pixels of a few pool images, which is enough to notice that the pool was replaced."""
    paths = _evenly_spaced(catalog.unlabeled, POOL_PROBES)
    results = measure_all(
        _measure, [catalog.root / path for path in paths], root=catalog.root, title="Reading images"
    )
    pairs = zip(paths, results, strict=True)
    return {path: facts["digest"] for path, facts in pairs if not isinstance(facts, UserError)}


def _evenly_spaced(paths: list[str], count: int) -> list[str]:
    return paths[:: max(1, len(paths) // count)]


def _measure(path: Path) -> _ImageFacts:
    image, missing = read_with_missing(path)
    height, width, bands = image.shape
    digest = hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:24]
    facts = _ImageFacts(
        height=height, width=width, bands=bands, is_sideways=read_header(path).is_sideways, digest=digest
    )
    if image.dtype != np.uint8:
        facts["value_range"] = range_of(image, missing)
    return facts


def _check_classes(catalog: Catalog, findings: Findings) -> None:
    def absent(pixels: Iterable[int]) -> list[str]:
        return [name for name, count in zip(catalog.classes, pixels, strict=True) if count == 0]

    unlearnable = absent(findings.training_pixels if catalog.labeled else findings.pixels.values())
    if unlearnable:
        findings.warnings.append(
            f"These classes have no pixels in the training labels: {first_few(unlearnable, 30)}."
        )
    unscored = [name for name in absent(findings.val_pixels) if name not in unlearnable]
    if catalog.val and unscored:
        findings.warnings.append(
            f"The validation images show no {first_few(unscored, 30)}, so val/miou cannot tell whether "
            "those are found. Label more images that show them."
        )


def _check_images(
    root: Path, paths: Sequence[str], labeled: Container[str], findings: Findings
) -> dict[str, _ImageFacts]:
    results = measure_all(_measure, [root / path for path in paths], root=root, title="Reading images")
    images, by_kind = {}, defaultdict(list)
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, UserError):
            findings.add(str(result), is_error=path in labeled)
            findings.unreadable += [] if path in labeled else [path]
        else:
            images[path] = result
            depth = "over 8" if "value_range" in result else "8"
            by_kind[f"{result['bands']} bands of {depth} bits"].append(path)
    if len(by_kind) > 1:
        kinds = "; ".join(f"{kind} in {first_few(members)}" for kind, members in by_kind.items())
        findings.errors.append(f"The images differ in bands or depth: {kinds}. Convert them to one kind.")
    return images


def _check_leaks(catalog: Catalog, images: dict[str, _ImageFacts], findings: Findings) -> None:
    labeled = dict.fromkeys(sample.path for sample in catalog.labeled)
    scored = {sample.path for sample in (*catalog.val, *catalog.test)}
    for name, samples in (("validation", catalog.val), ("test", catalog.test)):
        held_out = {images[sample.path]["digest"]: sample.path for sample in samples if sample.path in images}
        duplicated = set()
        for path in (path for path in images if path not in scored):
            if original := held_out.get(images[path]["digest"]):
                duplicated.add(original)
                findings.add(
                    f"The training image {path} is a duplicate of the {name} image {original}. "
                    "Remove one of them.",
                    is_error=path in labeled,
                )
        others = [] if catalog.is_benchmark else sorted(set(held_out.values()) - duplicated)
        if leaks := dict(find_near_copies(catalog.root, others, among=list(labeled))):
            findings.warnings.append(
                f"{len(leaks)} of {len(samples)} {name} images have a near-copy among the training labels, "
                "so their score is too high: "
                f"{first_few([f'{one} and {other}' for one, other in leaks.items()], 2)}. Keep the frames "
                "of a video, or the tiles of a scene, on one side."
            )


def _check_masks(
    root: Path, samples: Sequence[Sample], images: dict[str, _ImageFacts], findings: Findings
) -> tuple[np.ndarray, np.ndarray]:
    """Check each mask's size and values. Return all and the inner pixels of each index, [samples, 256]."""
    pixels, interior = np.zeros((2, len(samples), IGNORE + 1), np.int64)
    total_pixels = 0
    unknown: dict[tuple[MaskDecoder, int], Counter[str]] = defaultdict(Counter)
    masks = mask_statistics([sample.label for sample in samples], root)
    for row, interior_row, sample, mask in zip(pixels, interior, samples, masks, strict=True):
        if isinstance(mask, UserError):
            findings.errors.append(str(mask))
            continue
        if sample.path in images:
            _check_size(sample, mask, images[sample.path], findings)
        total_pixels += mask.size[0] * mask.size[1]
        for value, count in mask.histogram(by_colour=sample.decoder.by_colour).items():
            if value in sample.decoder.table:
                row[sample.decoder.table[value]] += count
            else:
                unknown[sample.decoder, value][str(sample.label)] += count
        for value, count in mask.histogram(by_colour=sample.decoder.by_colour, interior=True).items():
            interior_row[sample.decoder.table.get(value, IGNORE)] += count
    _report_unknown_values(unknown, total_pixels, findings)
    return pixels, interior


def _check_size(sample: Sample, mask: MaskStatistics, image: _ImageFacts, findings: Findings) -> None:
    height, width = image["height"], image["width"]
    fits_the_stored_pixels = image["is_sideways"] and mask.size == (width, height)
    if mask.size != (height, width) and not fits_the_stored_pixels:
        findings.errors.append(
            f"{sample.path} has the size {width}x{height}, but its mask {sample.label} has the size "
            f"{mask.size[1]}x{mask.size[0]}. Export the mask at the image's size."
        )


def _report_unknown_values(
    unknown: dict[tuple[MaskDecoder, int], Counter[str]], total_pixels: int, findings: Findings
) -> None:
    """Few pixels of undeclared values are specks. Many are a class that nobody named."""
    strays: Counter[int] = Counter()
    files_with_strays: Counter[str] = Counter()
    for (decoder, value), by_file in unknown.items():
        if by_file.total() < STRAY_SHARE * total_pixels:
            strays[value] += by_file.total()
            files_with_strays += by_file
            continue
        files = [f"{path} ({count:,} pixels)" for path, count in by_file.most_common()]
        findings.errors.append(
            f"The unknown value {format_value(value)} is in {first_few(files)}. {decoder.advice}Declare it "
            f"with --data.classes or --data.mask_values, "
            f"or add --data.ignore_values='[{format_value(value)}]'."
        )
    if not strays:
        return
    values = first_few([format_value(value) for value, _ in strays.most_common()], 8)
    message = f"{strays.total():,} pixels hold undeclared values ({values}) in {first_few(files_with_strays)}"
    if strays.total() < STRAY_SHARE * total_pixels:
        findings.warnings.append(f"{message}. They are treated as unlabelled.")
    else:
        findings.errors.append(
            f"{message}. Save masks without blending, or list these in --data.ignore_values."
        )
