import importlib

import pytest

from tests import tiny

SCRIPTS = sorted(path.stem for path in (tiny.REPO / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("name", SCRIPTS)
def test_each_benchmark_finds_what_it_imports(monkeypatch, name):
    monkeypatch.syspath_prepend(tiny.REPO / "benchmarks")
    assert importlib.import_module(name).__doc__
