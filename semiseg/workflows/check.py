"""The `check` workflow."""

from dataclasses import dataclass, field
from typing import Annotated

from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.checks import inspect_files
from semiseg.datasets.source import DataSource
from semiseg.io.parsing import Group, Settings
from semiseg.workflows.signature import NO_SETTINGS, workflow

SourceSettings = Annotated[Settings, Group("data", DataSource)]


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


@workflow
def check(data: SourceSettings = NO_SETTINGS) -> CheckResult:
    """Count the images and the pixels of each class, and list every problem.

    Args:
        data: Where the data is, as for `fit`: root, labeled, val, classes, mask_values and more.
    """
    catalog = build_catalog(DataSource(**data), strict=False)
    findings = inspect_files(catalog, with_pool=True)
    return CheckResult(
        labeled=len({sample.path for sample in (*catalog.labeled, *catalog.val, *catalog.test)}),
        unlabeled=len(catalog.unlabeled),
        train=len(catalog.labeled),
        val=len(catalog.val),
        test=len(catalog.test),
        pixels=findings.pixels,
        problems=findings.problems,
        errors=findings.errors,
    )
