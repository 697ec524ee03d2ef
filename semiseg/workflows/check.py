"""`semiseg check`: what was found, and what is wrong with it."""

from json import dumps
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.checks import inspect
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError


def _examine(data: DataSource) -> dict[str, Any]:
    catalog = build_catalog(data, strict=False)
    findings = inspect(catalog, pool_too=True)
    return {
        "labeled": len({sample.path for sample in (*catalog.labeled, *catalog.val, *catalog.test)}),
        "unlabeled": len(catalog.unlabeled),
        "train": len(catalog.labeled),
        "val": len(catalog.val),
        "test": len(catalog.test),
        "pixels": findings.pixels,
        "problems": findings.problems,
        "errors": findings.errors,
    }


def _show(report: dict[str, Any]) -> None:
    print(
        "{labeled} labelled images ({train} training, {val} validation, {test} test) "
        "and {unlabeled} unlabelled.".format(**report)
    )
    if report["pixels"]:
        table, total = Table("Class", "Pixels", "Share"), max(1, sum(report["pixels"].values()))
        table.columns[1].justify = table.columns[2].justify = "right"
        for name, count in report["pixels"].items():
            table.add_row(Text(name), f"{count:,}", f"{count / total:.2%}")
        Console().print(table)
    for position, problem in enumerate(report["problems"]):
        print(f"{'Error' if position < len(report['errors']) else 'Warning'}: {problem}")
    if not report["problems"]:
        print("No problems found.")


def check(data: DataSource, json: bool = False) -> None:
    """Count the images and the pixels of each class, and list every problem.

    The exit status is 1 if a problem would stop a fit.

    Args:
        data: Where the data is, as for `fit`.
        json: Print the report as JSON.
    """
    try:
        report = _examine(data)
    except UserError as error:
        if json:
            print(
                dumps(
                    {
                        "labeled": 0,
                        "unlabeled": 0,
                        "pixels": {},
                        "problems": [str(error)],
                        "errors": [str(error)],
                    }
                )
            )
        raise
    if json:
        print(dumps(report, indent=1))
    else:
        _show(report)
    if report["errors"]:
        raise SystemExit(1)
