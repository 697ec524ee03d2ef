"""Semi-supervised semantic segmentation with active learning.

Each command is a function here, which is imported when it is first used:

    result = semiseg.fit(config="rml", data={"root": "photos"}, run_dir="runs/first")
    mask = semiseg.Model(result.checkpoint)("photo.jpg")
"""

import importlib
import os
from typing import TYPE_CHECKING

IGNORE = 255
"""The mask value of pixels that have no label."""

_PACKAGE = os.path.dirname(__file__)
if not os.path.isdir(os.path.join(_PACKAGE, "lightning_modules")):
    # In a checkout, four subpackages lie beside this one. An installed copy holds them itself.
    __path__.append(os.path.dirname(_PACKAGE))

MODULES = {
    "fit": "workflows.fit",
    "validate": "workflows.evaluate",
    "test": "workflows.evaluate",
    "predict": "workflows.predict",
    "distill": "workflows.distill",
    "export": "workflows.export",
    "check": "workflows.check",
    "label": "workflows.label",
    "select": "workflows.select",
    "import_labels": "workflows.import_labels",
    "rounds": "workflows.rounds",
    "report": "workflows.report",
    "Model": "model",
    "DataSpec": "inference.spec",
    "UserError": "errors",
    "Interrupted": "errors",
}
"""Where each name of the Python API is defined."""

if TYPE_CHECKING:
    from semiseg.errors import Interrupted as Interrupted
    from semiseg.errors import UserError as UserError
    from semiseg.inference.spec import DataSpec as DataSpec
    from semiseg.model import Model as Model
    from semiseg.workflows.check import check as check
    from semiseg.workflows.distill import distill as distill
    from semiseg.workflows.evaluate import test as test
    from semiseg.workflows.evaluate import validate as validate
    from semiseg.workflows.export import export as export
    from semiseg.workflows.fit import fit as fit
    from semiseg.workflows.import_labels import import_labels as import_labels
    from semiseg.workflows.label import label as label
    from semiseg.workflows.predict import predict as predict
    from semiseg.workflows.report import report as report
    from semiseg.workflows.rounds import rounds as rounds
    from semiseg.workflows.select import select as select


def __getattr__(name: str) -> object:
    if name not in MODULES:
        raise AttributeError(f"module 'semiseg' has no attribute {name!r}")
    return getattr(importlib.import_module(f"semiseg.{MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*globals(), *MODULES])
