"""Three seeded steps of each method give the figures in `pinned_steps.json`.

A change that is meant to alter training rewrites that file: `python -m tests.stored.test_pinned_steps`.
"""

import json
import tempfile
from pathlib import Path

import pytest

from tests import tiny

PINNED = Path(__file__).with_name("pinned_steps.json")
RML = "RobustMutualLearning"
CASES = {name: (name, {}) for name in tiny.METHODS} | {
    "mutual learning with contrast": (RML, {"contrast": {"cells": 32, "gate": 0.2}, "stages": 0}),
    "direct mutual learning": (RML, {"indirect": False, "rectify": False}),
    "mutual learning with joint labels": (RML, {"joint": {}, "rectify": False, "cnn_ramp": 0.5}),
    "cached with hard labels": ("Cached", {"temperature": 0, "warmup": 0.3, "labeled_dropout": 0.1}),
}
# SGD, since Adam turns a rounding error in a tiny gradient into a whole step.
COMMON = {"optimizer": "sgd", "lr": 0.1, "lr_warmup": 0.5, "labeled_loss": {"balance": 0.3, "dice": 1.0}}


def figures(folder, scenes, case):
    """Each loss and learning rate by step, and the size of each classifier afterwards."""
    method, settings = CASES[case]
    tiny.fit(folder, method, scenes, COMMON | settings, data={"batch_size": 4}, trainer={"max_steps": 3})
    logged = {
        key: list(values.values())
        for key, values in tiny.history(folder).items()
        if key.startswith(("loss/", "lr/"))
    }
    norms = {
        key: [float(weight.norm())] for key, weight in tiny.weights(folder).items() if ".classifier." in key
    }
    return logged | norms


@pytest.mark.parametrize("case", CASES)
def test_seeded_steps_are_unchanged(tmp_path, scenes, case):
    expected = tiny.read(PINNED)[case]
    assert figures(tmp_path / "run", scenes, case) == {
        key: pytest.approx(values, rel=1e-3) for key, values in expected.items()
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = tiny.write_small_scenes(Path(scratch, "scenes"))
        pinned = {case: figures(Path(scratch, case), root, case) for case in CASES}
    rounded = json.loads(json.dumps(pinned), parse_float=lambda text: float(f"{float(text):.6g}"))
    lines = [f" {json.dumps(case)}: {json.dumps(values)}" for case, values in rounded.items()]
    PINNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
