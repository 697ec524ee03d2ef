"""Opening every labelled image and mask once, and reporting all that is wrong with them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.catalog import Catalog, Sample
from semiseg.datasets.masks import STRAY_SHARE, MaskDecoder, MaskStatistics, format_value, mask_statistics
from semiseg.datasets.measuring import measure_all
from semiseg.datasets.problems import Problems
from semiseg.errors import UserError, first_few
from semiseg.io.images import read_header, read_image

ValueRange = list[list[float]]
"""The values of each band that stand for black, and those that stand for white."""
RANGE_IMAGES = 64
Item = TypeVar("Item")


@dataclass
class Findings(Problems):
    """What opening a dataset's files has shown."""

    pixels: dict[str, int] = field(default_factory=dict)
    """Pixels of each class in the labelled, validation and test images."""
    training_pixels: list[int] = field(default_factory=list)
    """Pixels of each class in the labelled training images."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """Height and width of the labelled training images."""
    bands: int = 3
    value_range: ValueRange | None = None
    """None for 8-bit images."""


class _ImageFacts(TypedDict):
    height: int
    width: int
    bands: int
    is_sideways: bool
    digest: str
    value_range: NotRequired[ValueRange]
    """Only images of more than 8 bits have one."""


def inspect_files(catalog: Catalog, *, with_pool: bool = False) -> Findings:
    """Check the labelled, validation and test sets and, `with_pool`, the pool's images."""
    findings = Findings(errors=list(catalog.problems.errors), warnings=list(catalog.problems.warnings))
    samples = {sample.path: sample for sample in (*catalog.labeled, *catalog.val, *catalog.test)}
    # With no labels, a sample of the pool has to tell the bands and their range.
    training = [sample.path for sample in catalog.labeled] or list(_evenly_spaced(catalog.unlabeled))
    paths = [*training, *samples, *(catalog.unlabeled if with_pool else ())]
    images = _check_images(catalog.root, list(dict.fromkeys(paths)), findings)
    _check_duplicates(catalog, images, findings)
    pixels = _check_masks(catalog.root, list(samples.values()), images, findings)[:, : len(catalog.classes)]

    findings.pixels = dict(zip(catalog.classes, pixels.sum(0).tolist(), strict=True))
    findings.training_pixels = pixels[: len(catalog.labeled)].sum(0).tolist()
    learnable = findings.training_pixels if catalog.labeled else findings.pixels.values()
    absent = [name for name, count in zip(catalog.classes, learnable, strict=True) if count == 0]
    if samples and absent:
        findings.warnings.append(
            f"These classes have no pixels in the training labels: {first_few(absent, 30)}."
        )

    readable = [images[path] for path in training if path in images]
    if catalog.labeled:
        findings.sizes = [(image["height"], image["width"]) for image in readable]
    if typical := readable or list(images.values()):
        findings.bands, findings.value_range = typical[0]["bands"], _common_range(typical)
    return findings


def measure_value_range(paths: Iterable[Path]) -> ValueRange | None:
    """Measure robust low and high values of each band on an even sample of images. 8-bit ones have none."""
    return _common_range([_measure(path) for path in _evenly_spaced(list(paths))])


def _evenly_spaced(items: Sequence[Item]) -> Sequence[Item]:
    return items[:: max(1, len(items) // RANGE_IMAGES)]


def _measure(path: Path) -> _ImageFacts:
    image = read_image(path)
    height, width, bands = image.shape
    digest = hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:24]
    facts = _ImageFacts(
        height=height, width=width, bands=bands, is_sideways=read_header(path).is_sideways, digest=digest
    )
    if image.dtype != np.uint8:
        step = max(1, max(height, width) // 512)
        facts["value_range"] = np.percentile(image[::step, ::step], (0.1, 99.9), axis=(0, 1)).tolist()
    return facts


def _common_range(images: Sequence[_ImageFacts]) -> ValueRange | None:
    alike = [image for image in images if image["bands"] == images[0]["bands"]]
    ranges = [image["value_range"] for image in alike if "value_range" in image]
    if not ranges:
        return None
    lows, highs = np.swapaxes(ranges, 0, 1)
    low = np.percentile(lows, 5, axis=0, method="lower")
    high = np.percentile(highs, 95, axis=0, method="higher")
    return [low.tolist(), np.where(high > low, high, low + 1).tolist()]


def _check_images(root: Path, paths: Sequence[str], findings: Findings) -> dict[str, _ImageFacts]:
    results = measure_all(_measure, [root / path for path in paths], root=root, title="Reading images")
    images, by_kind = {}, defaultdict(list)
    for path, result in zip(paths, results, strict=True):
        if isinstance(result, UserError):
            findings.errors.append(str(result))
        else:
            images[path] = result
            depth = "over 8" if "value_range" in result else "8"
            by_kind[f"{result['bands']} bands of {depth} bits"].append(path)
    if len(by_kind) > 1:
        kinds = "; ".join(f"{kind} in {first_few(members)}" for kind, members in by_kind.items())
        findings.errors.append(f"The images differ in bands or depth: {kinds}. Convert them to one kind.")
    return images


def _check_duplicates(catalog: Catalog, images: dict[str, _ImageFacts], findings: Findings) -> None:
    labeled = dict.fromkeys(sample.path for sample in catalog.labeled)
    for name, samples in (("validation", catalog.val), ("test", catalog.test)):
        held_out = {images[sample.path]["digest"]: sample.path for sample in samples if sample.path in images}
        for path in (*labeled, *catalog.unlabeled):
            if path in images and (original := held_out.get(images[path]["digest"])):
                findings.add(
                    f"The training image {path} is a duplicate of the {name} image {original}. "
                    "Remove one of them.",
                    is_error=path in labeled,
                )


def _check_masks(
    root: Path, samples: Sequence[Sample], images: dict[str, _ImageFacts], findings: Findings
) -> np.ndarray:
    """Check each mask's size and values, and return its pixels of each index, [samples, 256]."""
    pixels = np.zeros((len(samples), IGNORE + 1), np.int64)
    total_pixels = 0
    unknown: dict[tuple[MaskDecoder, int], Counter[str]] = defaultdict(Counter)
    masks = mask_statistics([sample.label for sample in samples], root)
    for row, sample, mask in zip(pixels, samples, masks, strict=True):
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
    _report_unknown_values(unknown, total_pixels, findings)
    return pixels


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
