"""The `check` workflow."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from semiseg.datasets.catalog import Catalog, build_catalog
from semiseg.datasets.checks import Findings, inspect_files
from semiseg.datasets.measuring import measure_all
from semiseg.datasets.resolution import working_scale
from semiseg.datasets.source import DataSource, ScaledSource
from semiseg.datasets.unused import UNREADABLE
from semiseg.io.parsing import Group, Settings
from semiseg.labeling.annotations import AnnotatedImage
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.runs.settings import read_settings
from semiseg.workflows.signature import NO_SETTINGS, PathLike, default_recipe, workflow

SourceSettings = Annotated[Settings, Group("data", DataSource)]
MOSTLY_HIDDEN = 0.5


@dataclass(frozen=True)
class CheckResult:
    """What a dataset holds, and what is wrong with it."""

    labeled: int = 0
    """`train`, `val` and `test` together."""
    unlabeled: int = 0
    train: int = 0
    val: int = 0
    test: int = 0
    pixels: dict[str, int] = field(default_factory=dict)
    """The pixels of each class, over all labelled images."""
    problems: list[str] = field(default_factory=list)
    """The errors, and then the warnings."""
    errors: list[str] = field(default_factory=list)
    """The problems that would stop a fit."""
    unused: dict[str, list[str]] = field(default_factory=dict)
    """The files that are left out, by reason. A folder ends in a slash, and stands for all in it."""
    hidden: dict[str, float] = field(default_factory=dict)
    """The share of each class's drawn shapes that other classes cover."""
    pictures: list[str] = field(default_factory=list)


@workflow
def check(
    data: Annotated[Settings, Group("data", ScaledSource)] = NO_SETTINGS,
    *,
    labels_from: PathLike | None = None,
    pictures: PathLike | None = None,
) -> CheckResult:
    """Count the images and the pixels of each class, and list every problem and every unused file.

    Args:
        data: Where the data is, as for `fit`: root, labeled, val, classes, mask_values and more.
        labels_from: Also use the labels that were imported into that run.
        pictures: Draw labels of every class over their images into this folder, as training will see them.
    """
    pool = Pool.load_existing(RunFolder(labels_from)) if labels_from else None
    catalog = build_catalog(ScaledSource(**data), pool, strict=False)
    findings = inspect_files(catalog, with_pool=True)
    if not findings.errors and (message := findings.too_few_classes(catalog.classes)):
        findings.errors.append(message)
    hidden = _hidden_shares(catalog, findings)
    drawn = _draw(catalog, findings, data, Path(pictures).expanduser()) if pictures else []
    return CheckResult(
        labeled=len({sample.path for sample in (*catalog.labeled, *catalog.val, *catalog.test)}),
        unlabeled=len(catalog.unlabeled) - len(findings.unreadable),
        train=len(catalog.labeled),
        val=len(catalog.val),
        test=len(catalog.test),
        pixels=findings.pixels,
        problems=findings.problems,
        errors=findings.errors,
        unused=catalog.unused | ({UNREADABLE: findings.unreadable} if findings.unreadable else {}),
        hidden=hidden,
        pictures=[str(path) for path in drawn],
    )


def _hidden_shares(catalog: Catalog, findings: Findings) -> dict[str, float]:
    samples = (*catalog.labeled, *catalog.val, *catalog.test)
    annotations = [sample.label for sample in samples if isinstance(sample.label, AnnotatedImage)]
    drawn, hidden = Counter[str](), Counter[str]()
    for areas in measure_all(AnnotatedImage.areas, annotations, root=catalog.root, title="Finding overlaps"):
        for name, (of_shapes, visible) in areas.items() if isinstance(areas, dict) else ():
            drawn[name] += of_shapes
            hidden[name] += of_shapes - visible
    shares = {name: round(hidden[name] / pixels, 4) for name, pixels in sorted(drawn.items()) if pixels}
    for name, share in shares.items():
        if share > MOSTLY_HIDDEN:
            findings.warnings.append(
                f"{share:.0%} of what was drawn as {name!r} lies under other shapes. Look at it with "
                "--pictures, and if that is wrong, change the shapes' order in the annotation tool."
            )
    return shares


def _draw(catalog: Catalog, findings: Findings, data: Settings, folder: Path) -> list[Path]:
    from semiseg.inference.spec import DataSpec  # These need torch, which is slow to import.
    from semiseg.workflows.label_pictures import draw_labels

    source = ScaledSource(**{"working_size": read_settings(default_recipe())["data"]["working_size"], **data})
    scale, _ = working_scale(findings.sizes, source.working_size, findings.widths, source.min_width)
    spec = DataSpec(catalog.classes, findings.bands, findings.value_range, scale)
    return draw_labels(catalog, findings, spec, folder)
