import re

from tests import tiny


def test_the_python_page_runs_as_written(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (tiny.REPO / "docs/python.md").read_text(), re.DOTALL)
    names = {}
    exec("\n".join(blocks), names)
    assert names["mask"].shape == (96, 128) and names["logits"].shape == (8, 2, 64, 64)
    assert len(names["predicted"].masks) > 1 and "val/miou" in names["scores"][0]
