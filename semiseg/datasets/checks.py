"""Opens every labelled image and mask once, and reports all that is wrong with them."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from semiseg import IGNORE
from semiseg.datasets.catalog import Catalog
from semiseg.datasets.mask_values import STRAY_SHARE
from semiseg.datasets.masks import Coding, Sample, Survey, show_value, survey
from semiseg.datasets.measuring import measure_all
from semiseg.datasets.problems import Problems, some
from semiseg.errors import UserError
from semiseg.io.images import image_header, read_image

ValueRange = tuple[list[float], list[float]]
Facts = dict[str, Any]
RANGE_IMAGES = 64


@dataclass
class Findings(Problems):
    pixels: dict[str, int] = field(default_factory=dict)
    """Pixels of each class in the labelled, validation and test images."""
    image_pixels: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.int64))
    """[labelled training images, classes]."""
    sizes: list[tuple[int, int]] = field(default_factory=list)
    """Height and width of the labelled training images."""
    bands: int = 3
    value_range: ValueRange | None = None
    """The values of each band that stand for black and white; None for 8-bit images."""


def _measure(path: Path) -> Facts:
    image = read_image(path)
    facts = {
        "size": image.shape[:2],
        "turned": image_header(path)[1] > 4,
        "bands": image.shape[2],
        "deep": image.dtype != np.uint8,
        "digest": hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()[:24],
    }
    if facts["deep"]:
        step = max(1, max(image.shape[:2]) // 512)
        facts["range"] = np.percentile(image[::step, ::step], (0.1, 99.9), axis=(0, 1)).tolist()
    return facts


def _range_of(images: Sequence[Facts]) -> ValueRange | None:
    ranges = [facts["range"] for facts in images if facts["deep"] and facts["bands"] == images[0]["bands"]]
    if not ranges:
        return None
    lows, highs = np.swapaxes(ranges, 0, 1)
    low, high = (
        np.percentile(lows, 5, axis=0, method="lower"),
        np.percentile(highs, 95, axis=0, method="higher"),
    )
    return low.tolist(), np.where(high > low, high, low + 1).tolist()


def _spread(paths: Sequence[Any]) -> Sequence[Any]:
    return paths[:: max(1, len(paths) // RANGE_IMAGES)]


def value_range(paths: Iterable[Path]) -> ValueRange | None:
    """Robust low and high values of each band, from an even sample of `paths`; None for 8-bit images."""
    first, *rest = [*_spread(list(paths))] or [None]
    if first is None or not (facts := _measure(Path(first)))["deep"]:
        return None
    return _range_of([facts, *(_measure(Path(path)) for path in rest)])


def _check_images(catalog: Catalog, paths: Sequence[str], findings: Findings) -> dict[str, Facts]:
    results = measure_all(_measure, [catalog.root / path for path in paths], catalog.root, "Reading images")
    findings.errors += [str(result) for result in results if isinstance(result, UserError)]
    images = {path: r for path, r in zip(paths, results, strict=True) if not isinstance(r, UserError)}
    kinds = defaultdict(list)
    for path, facts in images.items():
        kinds[f"{facts['bands']} bands of {'over ' if facts['deep'] else ''}8 bits"].append(path)
    if len(kinds) > 1:
        found = "; ".join(f"{kind} in {some(members)}" for kind, members in kinds.items())
        findings.errors.append(f"The images differ in bands or depth: {found}. Convert them to one kind.")
    return images


def _check_duplicates(catalog: Catalog, images: dict[str, Facts], findings: Findings) -> None:
    for name, samples in (("validation", catalog.val), ("test", catalog.test)):
        held = {images[s.path]["digest"]: s.path for s in samples if s.path in images}
        training = (
            (findings.errors, [s.path for s in catalog.labeled]),
            (findings.warnings, catalog.unlabeled),
        )
        for report, paths in training:
            report += [
                f"The training image {path} is a duplicate of the {name} image {twin}. Remove one of them."
                for path in paths
                if path in images and (twin := held.get(images[path]["digest"]))
            ]


def _check_size(sample: Sample, mask: Survey, image: Facts, findings: Findings) -> None:
    height, width = image["size"]
    if mask.size != (height, width) and not (image["turned"] and mask.size == (width, height)):
        findings.errors.append(
            f"{sample.path} has the size {width}x{height}, but its mask {sample.label} has the size "
            f"{mask.size[1]}x{mask.size[0]}. Export the mask at the image's size."
        )


def _report_unknown(unknown: dict[tuple[Coding, int], Counter[str]], total: int, findings: Findings) -> None:
    """Few pixels of undeclared values are specks; many are a class that nobody named."""
    strays: Counter[int] = Counter()
    files: Counter[str] = Counter()
    for (coding, value), counts in unknown.items():
        if counts.total() >= STRAY_SHARE * total:
            worst = [f"{path} ({count:,} pixels)" for path, count in counts.most_common()]
            findings.errors.append(
                f"The unknown value {show_value(value)} is in {some(worst)}. {coding.advice}Declare it with "
                f"--data.classes or --data.mask_values, or add --data.ignore_values='[{show_value(value)}]'."
            )
        else:
            strays[value] += counts.total()
            files += counts
    if strays:
        values = some([show_value(value) for value, _ in strays.most_common()], 8)
        message = f"{strays.total():,} pixels hold undeclared values ({values}) in {some([*files])}"
        if strays.total() < STRAY_SHARE * total:
            findings.warnings.append(f"{message}. They are treated as unlabelled.")
        else:
            findings.errors.append(
                f"{message}. Save masks without blending, or list these in --data.ignore_values."
            )


def inspect(catalog: Catalog, pool_too: bool = False) -> Findings:
    """Check the labelled, validation and test sets, and with `pool_too` the pool's images."""
    findings = Findings(list(catalog.noted.errors), list(catalog.noted.warnings))
    samples = list(
        {sample.path: sample for sample in (*catalog.labeled, *catalog.val, *catalog.test)}.values()
    )
    # With no labels, a sample of the pool has to tell the bands and their range.
    training = [sample.path for sample in catalog.labeled] or list(_spread(catalog.unlabeled))
    paths = [*training, *(sample.path for sample in samples), *(catalog.unlabeled if pool_too else ())]
    images = _check_images(catalog, list(dict.fromkeys(paths)), findings)
    _check_duplicates(catalog, images, findings)

    pixels, total = np.zeros((len(samples), IGNORE + 1), np.int64), 0
    unknown: dict[tuple[Coding, int], Counter[str]] = defaultdict(Counter)
    for row, sample, mask in zip(
        pixels, samples, survey([s.label for s in samples], catalog.root), strict=True
    ):
        if isinstance(mask, UserError):
            findings.errors.append(str(mask))
            continue
        if sample.path in images:
            _check_size(sample, mask, images[sample.path], findings)
        total += mask.size[0] * mask.size[1]
        for value, count in mask.tally(sample.coding.by_colour).items():
            if value in sample.coding.table:
                row[sample.coding.table[value]] += count
            else:
                unknown[sample.coding, value][str(sample.label)] += count
    _report_unknown(unknown, total, findings)

    pixels = pixels[:, : len(catalog.classes)]
    findings.pixels = dict(zip(catalog.classes, pixels.sum(0).tolist(), strict=True))
    findings.image_pixels = pixels[: len(catalog.labeled)].copy()
    learnable = (findings.image_pixels if catalog.labeled else pixels).sum(0)
    if samples and (
        empty := [name for name, seen in zip(catalog.classes, learnable, strict=True) if not seen]
    ):
        findings.warnings.append(f"These classes have no pixels in the training labels: {some(empty, 30)}.")
    findings.sizes = [tuple(images[s.path]["size"]) if s.path in images else (0, 0) for s in catalog.labeled]
    if seen := [images[path] for path in training if path in images] or list(images.values()):
        findings.bands, findings.value_range = seen[0]["bands"], _range_of(seen)
    return findings
