import json
import shutil

import numpy as np
import pytest
import tifffile

from semiseg.datasets import checks, masks
from semiseg.datasets.resolution import measure_value_range
from semiseg.errors import UserError
from tests import tiny
from tests.datasets.trees import add, examine, load, ordinary
from tests.miniatures import save, scene


def test_clean_data(tmp_path, capsys):
    ordinary(tmp_path, 3, pool=2, classes=["[ground]", "b", "c"])
    tiny.run("check", "--data.root", tmp_path, "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["labeled"], report["unlabeled"], report["problems"]) == (3, 2, [])
    assert report["pixels"] == {"[ground]": 3 * 2624, "b": 3 * 192, "c": 3 * 128}
    tiny.run("check", "--data.root", tmp_path)
    assert "[ground]" in capsys.readouterr().out


def test_every_problem_is_reported_at_once(tmp_path, capsys):
    ordinary(tmp_path, 5, pool=1, classes=["a", "b", "c", "unseen"])
    (tmp_path / "images/0.png").write_bytes(b"broken")
    (tmp_path / "masks/1.png").write_bytes(b"")
    save(tmp_path / "masks/2.png", np.zeros((5, 7), np.uint8))
    save(tmp_path / "masks/3.png", scene(3, (0, 1, 9, 255))[1])
    add(tmp_path, "images/val/twin.bmp", "masks/val/twin.png", seed=4)
    (tmp_path / "images/5.png").write_bytes(b"broken")
    shutil.copy(tmp_path / "masks/4.png", tmp_path / "masks/lonely.png")
    with pytest.raises(SystemExit, match="1"):
        tiny.run("check", "--json", "--data.root", tmp_path)
    problems = json.loads(capsys.readouterr().out)["problems"]
    parts = ["images/0.png", "masks/1.png", "7x5", "value 9", "twin.bmp", "images/5.png", "lonely", "unseen"]
    assert len(problems) == len(parts)
    assert [part for part in parts if not any(part in problem for problem in problems)] == []
    with pytest.raises(UserError, match="5 problems"):
        checks.inspect_files(load(tmp_path)).raise_errors()


def test_a_missing_root_still_gives_json(tmp_path, capsys):
    with pytest.raises(SystemExit, match="1"):
        tiny.run("check", "--data.root", tmp_path / "nowhere", "--json")
    assert "nowhere" in json.loads(capsys.readouterr().out)["problems"][0]


def test_only_changed_files_are_read_again(tmp_path, monkeypatch):
    ordinary(tmp_path, 3)
    first, opened, read_values = examine(tmp_path), [], masks.read_values
    monkeypatch.setattr(checks, "read_with_missing", opened.append)
    monkeypatch.setattr(masks, "read_values", lambda path: opened.append(path) or read_values(path))
    assert examine(tmp_path).pixels == first.pixels
    save(tmp_path / "masks/0.png", np.zeros((48, 64), np.uint8))
    assert examine(tmp_path).pixels["class_1"] == 2 * 192
    assert opened == [tmp_path / "masks/0.png"]


def test_training_statistics_leave_out_validation(tmp_path):
    for split, low in (("train", 1000), ("val", 30000)):
        add(tmp_path, f"{split}/a.tif", f"{split}/a_mask.png")
        image = np.random.default_rng(0).integers(low, low + 1000, (5, 48, 64), np.uint16)
        image[0, 0, 0] = 65535  # A hot pixel.
        tifffile.imwrite(tmp_path / f"{split}/a.tif", image)
    findings = examine(tmp_path)
    assert (findings.bands, findings.sizes) == (5, [(48, 64)])
    assert findings.training_pixels == [2624, 192, 128]
    np.testing.assert_allclose(findings.value_range, [[1000] * 5, [2000] * 5], atol=10)
    assert measure_value_range([tmp_path / "train/a.tif"]) == findings.value_range
    add(tmp_path, "train/b.png", "train/b_mask.png")
    assert measure_value_range([tmp_path / "train/b.png"]) is None
    assert "differ in bands" in examine(tmp_path).errors[0]
