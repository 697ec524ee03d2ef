"""What release 60b508b wrote opens, predicts the same, and resumes. These tests use only what users do."""

import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from semiseg.lightning_modules import RobustMutualLearning
from semiseg.model import Model
from tests import tiny


@pytest.fixture
def stored(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("60b508b.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    # Processors without native bfloat16 compute in float32, as the expected masks were.
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)
    return tmp_path


def test_a_finished_run_predicts_the_same_masks(stored):
    model = Model("finished/checkpoints/best.ckpt", device="cpu")
    assert model.classes == ["background", "box", "bar"]
    for name in ("14.png", "15.png"):
        expected = np.array(Image.open(f"expected/masks/{name}"))
        assert len(np.unique(expected)) > 1
        assert (model(f"data/images/test/{name}") == expected).mean() > 0.999


def test_a_finished_run_scores_the_same_and_stays_finished(stored, capsys):
    metrics = tiny.read("finished/metrics.json")
    options = ["--data.root=data", "--trainer.precision=32", "--trainer.accelerator=cpu"]
    tiny.run("test", "--ckpt_path=finished/checkpoints/best.ckpt", *options, "--output=scores.json")
    scores = tiny.read("scores.json")
    assert scores == pytest.approx({key: metrics[key] for key in scores}, abs=2e-3)
    tiny.run("fit", "--config=mutual.yaml", "--config=acquire/activeft", "--run_dir=finished")
    assert "has finished" in capsys.readouterr().err
    tiny.run("report", "finished")
    assert f"{metrics['test/miou']:.3f}" in Path("finished/report.html").read_text()


@pytest.mark.parametrize(
    ("run", "config"), [("stopped_mutual", "mutual.yaml"), ("stopped_cached", "stopped_cached/config.yaml")]
)
def test_a_stopped_run_resumes_as_the_release_resumed_it(stored, run, config):
    tiny.run("fit", "--config", config, "--run_dir", run)
    ours, expected = tiny.history(stored / run), tiny.history(stored / "expected" / run)
    assert list(ours["loss/total"]) == list(range(1, 17))
    for key in ("loss/total", "lr/heads"):
        assert ours[key] == pytest.approx(expected[key], rel=2e-3)
    assert tiny.read(f"{run}/metrics.json")["finished"]


def test_a_run_begun_on_an_earlier_default_resumes_with_no_config(stored, refused):
    command = ["fit", "--data.root=data", "--run_dir=stopped_cached", "--trainer.precision=32"]
    assert "max_steps: 16 -> 20" in refused(*command, "--trainer.max_steps=20")
    tiny.run(*command)
    metrics = tiny.read("stopped_cached/metrics.json")
    assert (metrics["method"], metrics["steps"], metrics["finished"]) == ("Cached", 16, True)


def test_rounds_go_on_with_their_imported_labels(stored):
    asked = tiny.queries(stored / "rounds")[0]
    tiny.run("rounds", "--config=rounds/rounds.yaml")
    assert tiny.read("rounds/round_01/metrics.json")["images/labeled"] == 4 + 2
    assert not set(asked) & set(tiny.queries(stored / "rounds")[1])

    tiny.run("import", "rounds/to_label", "--run_dir=rounds", "--accept_unchanged")
    entries = tiny.read("rounds/pool.json")["entries"]
    assert [entries[path]["status"] for path in asked] == ["done"] * 3


def test_a_packs_untouched_pre_annotation_is_still_known(stored):
    before = tiny.read("rounds/pool.json")["entries"]
    tiny.run("import", "rounds/to_label", "--run_dir=rounds", "--root=data")
    after = tiny.read("rounds/pool.json")["entries"]
    assert {path: (entry["status"], entry["mask"]) for path, entry in after.items()} == {
        path: (entry["status"], entry["mask"]) for path, entry in before.items()
    }


@pytest.mark.parametrize("export", ["coco", "cvat_masks", "cvat_xml", "label_studio", "labelme"])
def test_an_export_keeps_the_hash_that_its_runs_recorded(stored, export):
    options = [f"--data.root=exports/{export}", "--trainer.max_steps=1", "--run_dir=run"]
    tiny.run("fit", "--config=fixmatch.yaml", *options)
    assert tiny.read("run/splits.json") == tiny.read(f"expected/{export}.json")


def test_a_released_checkpoint_loads_as_a_lightning_module(stored):
    method = RobustMutualLearning.load_from_checkpoint("finished/checkpoints/best.ckpt")
    image = torch.tensor(np.array(Image.open("data/images/test/14.png"))).permute(2, 0, 1)
    expected = np.array(Image.open("expected/masks/14.png"))
    assert (method(image[None])[0].argmax(0).numpy() == expected).mean() > 0.999
