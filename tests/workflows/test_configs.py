import shutil
import subprocess
import sys
import zipfile

import pytest
import yaml

from semiseg.workflows.signature import bundled_configs
from tests import tiny
from tests.miniatures import make_miniature


@pytest.mark.parametrize("name", bundled_configs())
def test_every_config_runs_on_a_miniature(tmp_path, scenes, name):
    settings, root = yaml.safe_load(bundled_configs()[name].read_text()), scenes
    options = ["--config", name] if "model" in settings else ["--config", "quickstart", "--config", name]
    for key, value in settings.get("model", {}).get("init_args", {}).items():
        if isinstance(value, dict) and "class_path" in value:
            encoder = tiny.small_encoder(value["init_args"]["encoder"])
            options += [f"--model.{key}.encoder={encoder}", f"--model.{key}.weights=false"]
    if dataset := settings.get("data", {}).get("dataset"):
        make_miniature(dataset, root := tmp_path / "data")
    small = [
        "--data.batch_size=2",
        "--data.unlabeled_batch_size=2",
        "--data.crop_size=64",
        "--data.working_size=64",
    ]
    tiny.run(
        "fit", *options, *small, "--trainer.max_steps=2", "--data.root", root, "--run_dir", tmp_path / "run"
    )
    metrics = tiny.read(tmp_path / "run/metrics.json")
    assert metrics["steps"] == 2 and 0 <= metrics["val/miou"] <= 1
    assert (tmp_path / "run/query.json").exists() or not name.startswith(("acquire/", "quickstart"))


def test_the_method_in_the_docs_runs_from_its_config(tmp_path, monkeypatch):
    source = (tiny.REPO / "examples/mean_teacher.py").read_text()
    assert source in (tiny.REPO / "docs/extending.md").read_text() and source.count("\n") < 60
    monkeypatch.chdir(tiny.REPO)
    tiny.run("fit", "--config", "examples/mean_teacher.yaml", "--trainer.max_steps=3", "--run_dir", tmp_path)
    assert tiny.read(tmp_path / "metrics.json")["method"] == "MeanTeacher"
    assert "loss/unlabeled" in (tmp_path / "logs/version_0/metrics.csv").read_text()


def test_no_link_is_committed():
    listing = subprocess.check_output(["git", "ls-files", "--stage"], cwd=tiny.REPO, text=True).splitlines()
    assert listing and [line for line in listing if line.startswith("120000")] == []


def test_the_wheel_holds_every_tracked_file_and_trains_in_an_empty_folder(tmp_path):
    tracked = subprocess.check_output(["git", "ls-files"], cwd=tiny.REPO, text=True).splitlines()
    files = [name for name in tracked if (tiny.REPO / name).is_file()]
    for name in files:
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(tiny.REPO / name, tmp_path / "source" / name)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, tmp_path / "source"]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = {name for name in wheel.namelist() if ".dist-info" not in name}
    folders = ("semiseg/", "callbacks/", "configs/", "datamodules/", "lightning_modules/")
    assert shipped == {
        "semiseg/" + name.removeprefix("semiseg/") for name in files if name.startswith(folders)
    }

    (tmp_path / "empty").mkdir()
    program = (
        "import sys; sys.path.insert(0, '../site'); "
        "import semiseg.cli as c; assert 'site/' in c.__file__; c.main()"
    )
    command = [sys.executable, "-c", program, "fit", "--config", "quickstart", "--trainer.max_steps=4"]
    subprocess.run(command, cwd=tmp_path / "empty", check=True, capture_output=True)
    assert (tmp_path / "empty/runs/quickstart/pictures/validation.png").exists()
