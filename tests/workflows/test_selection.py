import shutil

import numpy as np
import pytest
from PIL import Image

from semiseg.acquisition import STRATEGIES
from semiseg.acquisition.scoring import PoolScorer
from semiseg.datasets.scenes import draw_scene, write_scenes
from semiseg.model import Model
from tests import tiny

NO_CHECKPOINT = ["--encoder", "test_vit", "--weights", "false"]


def select(root, folder, budget, *options):
    tiny.run("select", "--data.root", root, "--run_dir", folder, "--budget", budget, *options)
    return [image["path"] for image in tiny.read(folder / "query.json")["images"]]


@pytest.fixture
def with_checkpoint(trained):
    return ["--ckpt_path", trained / "checkpoints/best.ckpt"]


@pytest.fixture(scope="module")
def all_labelled(tmp_path_factory):
    root = write_scenes(tmp_path_factory.mktemp("all"), labeled=10, unlabeled=0, val=2, test=2)
    (root / "start.txt").write_text("images/train/train_0000.png\nimages/train/train_0001.png\n")
    return root


def test_every_strategy_selects_from_one_pass(tmp_path, scenes, with_checkpoint, monkeypatch):
    for strategy in STRATEGIES:
        chosen = select(scenes, tmp_path / strategy, 3, "--strategy", strategy, *with_checkpoint)
        assert len(set(chosen)) == 3 and all(int(path[-8:-4]) >= 4 and "train" in path for path in chosen)
        monkeypatch.setattr(PoolScorer, "_run", None)
    assert {path.name for path in (tmp_path / "random/pictures").iterdir()} == {"query.png", "pool_map.png"}


@pytest.mark.parametrize("trained_model", [False, True])
def test_ten_picks_cover_ten_scenes_of_near_copies(tmp_path, with_checkpoint, trained_model):
    rng = np.random.default_rng(5)
    (tmp_path / "pool").mkdir()
    for scene in range(10):
        image = draw_scene(rng, (66, 66))[0]
        for copy in range(50):
            top, left = rng.integers(0, 2, 2)
            noisy = image[top : top + 64, left : left + 64] + rng.normal(0, 2, (64, 64, 3))
            Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).save(tmp_path / f"pool/{scene}_{copy}.bmp")
    chosen = select(
        tmp_path / "pool", tmp_path / "run", 10, *(with_checkpoint if trained_model else NO_CHECKPOINT)
    )
    assert len({path[0] for path in chosen}) >= 9


def test_no_image_is_chosen_twice_while_files_change(tmp_path, scenes, capsys):
    root, run = shutil.copytree(scenes / "images/train", tmp_path / "pool"), tmp_path / "run"
    (root / "broken.png").write_text("junk")
    seen = []
    for number in range(3):
        chosen = select(root, run, 6, *NO_CHECKPOINT)
        seen += [(root / path).read_bytes() for path in chosen]
        (root / chosen[0]).rename(root / f"0_renamed_{number}.png")
        (root / chosen[1]).unlink()
        if number == 0:
            shutil.copy(scenes / "images/val/val_0000.png", root / "0_added.png")
    assert len(seen) == len(set(seen)) == 17
    messages = capsys.readouterr().err
    assert "only 5 images left" in messages and "Skipping broken.png" in messages
    assert select(root, run, 6, *NO_CHECKPOINT) == []


def test_a_large_image_is_described_in_tiles(scenes, trained):
    model, path = Model(trained / "checkpoints/best.ckpt", "transformer", "cpu"), "images/val/val_0000.png"
    whole, tiled = (
        PoolScorer(model.networks["transformer"], model.spec, True, side)(scenes, [path], {})[path]
        for side in (128, 64)
    )
    assert 0 < (whole["shares"] - tiled["shares"]).abs().sum() < 0.4


@pytest.mark.parametrize(
    ("start", "labels"), [(["--data.labeled", "start.txt"], ["2", "5", "8"]), ([], ["3", "6"])]
)
def test_simulated_rounds_reveal_what_they_chose(tmp_path, all_labelled, start, labels, refused):
    options = [*tiny.config(tmp_path / "run", root=all_labelled), *start, "--budget", 3, "--simulate"]
    for rounds in (2, 3):
        tiny.run("rounds", *options, "--rounds", rounds)
    chosen = [path for query in tiny.queries(tmp_path / "run") for path in query]
    assert len(chosen) == len(set(chosen)) == (8 if start else 9)
    assert [line.split(",")[1] for line in (tmp_path / "run/curve.csv").read_text().split()[1:]] == labels
    assert "strategy: 'auto' -> 'random'" in refused(
        "rounds", *options, "--rounds", 4, "--strategy", "random"
    )
    tiny.run("report", tmp_path / "run")
    assert "mIoU against labels" in (tmp_path / "run/report.html").read_text()


def test_a_warm_round_starts_from_the_last_model(tmp_path, all_labelled):
    drift = {}
    for warm in ("true", "false"):
        folder = tmp_path / warm
        options = [
            *tiny.config(folder, "UniMatchV2", all_labelled, trainer={"max_steps": 1}),
            "--data.labeled=start.txt",
        ]
        tiny.run("rounds", *options, "--budget=2", "--rounds=2", "--simulate", "--warm_start", warm)
        first, second = (
            tiny.weights(folder / name)["students.model.classifier.bias"] for name in ("round_00", "round_01")
        )
        drift[warm] = (first - second).abs()
    # Adam's first step moves every weight by lr: once from the last model, or two ways from a common start.
    assert drift["true"].tolist() == pytest.approx([3e-3] * 5, abs=1e-4)
    assert (drift["false"] - 3e-3).abs().min() > 2e-3


@pytest.mark.parametrize(
    "where",
    [
        "semiseg.acquisition.query.Pool.save",
        "semiseg.acquisition.query.pack_query",
        "semiseg.workflows.training_run.score",
    ],
)
def test_rounds_that_die_around_the_query_end_with_the_same_queries(
    tmp_path, all_labelled, monkeypatch, where
):
    def rounds(name):
        options = ["--data.labeled=start.txt", "--budget=2", "--rounds=2", "--simulate", "--format=folder"]
        tiny.run("rounds", *tiny.config(tmp_path / name, root=all_labelled), *options)

    rounds("alone")
    with monkeypatch.context() as patch, pytest.raises(TypeError):
        patch.setattr(where, None)
        rounds("killed")
    rounds("killed")
    assert tiny.queries(tmp_path / "killed") == tiny.queries(tmp_path / "alone")
    assert tiny.read(tmp_path / "killed/pool.json") == tiny.read(tmp_path / "alone/pool.json")


def test_rounds_wait_for_people_and_go_on_after_an_import(tmp_path, all_labelled, capsys):
    root, run = shutil.copytree(all_labelled, tmp_path / "data"), tmp_path / "run"
    for mask in sorted(root.glob("masks/train/*"))[2:]:
        mask.unlink()
    options = [*tiny.config(run, root=root), "--budget=3", "--rounds=3", "--format=folder"]
    for _ in range(2):
        tiny.run("rounds", *options)
        assert len(tiny.queries(run)) == 1 and "Waiting for labels for 3 images" in capsys.readouterr().err

    tiny.run("import", run / "to_label", "--run_dir", run, "--accept_unchanged")
    tiny.run("rounds", *options)
    assert tiny.read(run / "round_01/metrics.json")["images/labeled"] == 5

    answered = tiny.queries(run)[1][0].replace("images", "masks")
    shutil.copy(all_labelled / answered, root / answered)
    tiny.run("rounds", *options)
    assert tiny.read(run / "round_02/metrics.json")["images/labeled"] == 6
    assert len({path for query in tiny.queries(run) for path in query}) == 8

    record = (run / "pool.json").read_bytes()
    tiny.run(
        "fit",
        *tiny.config(tmp_path / "final", root=root),
        "--labels_from",
        run,
        "--config",
        "acquire/cdal_cs",
    )
    assert tiny.read(tmp_path / "final/metrics.json")["images/labeled"] == 6
    assert (run / "pool.json").read_bytes() == record


def test_without_simulate_masks_that_were_on_disk_stay_hidden(tmp_path, all_labelled, capsys):
    data = {"labeled": "start.txt"}
    tiny.run(
        "rounds", *tiny.config(tmp_path / "rounds", root=all_labelled, data=data), "--budget=2", "--rounds=2"
    )
    assert len(tiny.queries(tmp_path / "rounds")) == 1
    for _ in range(2):
        tiny.run(
            "fit", *tiny.config(tmp_path / "fit", root=all_labelled, data=data), "--config=acquire/activeft"
        )
    assert "has finished" in capsys.readouterr().err


def test_the_strategy_in_the_docs_runs_by_its_class_path(tmp_path, scenes, with_checkpoint, monkeypatch):
    assert (tiny.REPO / "examples/rare_classes.py").read_text() in (
        tiny.REPO / "docs/extending.md"
    ).read_text()
    monkeypatch.chdir(tiny.REPO)
    path = "examples.rare_classes.RareClasses"
    spellings = [
        ["--strategy", path],
        ["--strategy", path, "--options", "{smoothing: 5}"],
        ["--strategy", path, "--strategy.smoothing=5"],
        ["--strategy", f"{{class_path: {path}, init_args: {{smoothing: 5}}}}"],
    ]
    for number, options in enumerate(spellings):
        select(scenes, tmp_path / str(number), 3, *with_checkpoint, *options)
    default, *smoothed = (tiny.read(tmp_path / f"{number}/query.json") for number in range(4))
    assert default["strategy"] == "RareClasses" and default != smoothed[0] == smoothed[1] == smoothed[2]
