"""Scores and counts say what really happened."""

import shutil

import numpy as np
import pytest
import torch
from PIL import Image

import semiseg
from semiseg.datamodules import SegmentationData
from semiseg.lightning_modules import Supervised
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from tests import tiny
from tests.datasets.trees import add, ordinary
from tests.miniatures import save, scene


def scored_by(monkeypatch, scores):
    monkeypatch.setattr(Supervised, "val_miou", property(lambda self: scores[self.global_step - 1]))


@pytest.mark.parametrize(
    ("images", "scores", "step"), [(5, [1, 3, 2, 0], 2), (5, [1, 3, 3, 0], 3), (4, [1, 3, 2, 0], 4)]
)
def test_small_validation_does_not_choose_and_a_tie_keeps_the_later(
    tmp_path, monkeypatch, images, scores, step
):
    ordinary(root := tmp_path / "data", 2)
    for seed in range(images):
        add(root, f"images/val/{seed}.png", f"masks/val/{seed}.png", 10 + seed)
    scored_by(monkeypatch, scores)
    assert (
        tiny.fit(tmp_path / "run", "Supervised", root, trainer={"val_check_interval": 1})["best_step"] == step
    )


def validated(checkpoint, root, **data):
    return semiseg.validate(checkpoint, data={"root": root, **data}, trainer={"precision": 32})["val/miou"]


def test_validate_finds_the_runs_own_images_or_refuses(tmp_path):
    ordinary((root := tmp_path / "data") / "val", 12)
    miou = tiny.fit(tmp_path / "run", "Supervised", root, data={"val_fraction": 0.3})["val/miou"]
    held_out = [*tiny.read(tmp_path / "run/images.json")["val"]]
    checkpoint = shutil.move(tmp_path / "run/checkpoints/best.ckpt", tmp_path)
    shutil.rmtree(tmp_path / "run")
    root = root.rename(tmp_path / "moved")
    assert validated(checkpoint, root) == pytest.approx(miou)

    for path in [*root.glob("val/images/*")]:
        Image.open(path).save(path.with_suffix(".jpg"), quality=100, subsampling=0)
        path.unlink()
    assert validated(checkpoint, root) == pytest.approx(miou, abs=0.005)

    (root / held_out[0].replace("images", "masks")).unlink()
    with pytest.raises(semiseg.UserError, match=r"--data\.val"):
        validated(checkpoint, root)
    assert validated(checkpoint, root, val="val") > 0


def test_a_released_checkpoint_is_scored_on_its_own_split_or_not_at_all(tmp_path):
    ordinary((root := tmp_path / "data") / "val", 12)
    miou = tiny.fit(tmp_path / "run", "Supervised", root)["val/miou"]
    content = torch.load(checkpoint := tmp_path / "run/checkpoints/best.ckpt")
    del content["semiseg"]["split"]
    torch.save(content, checkpoint)
    assert validated(checkpoint, root) == pytest.approx(miou)
    with pytest.raises(semiseg.UserError, match=r"splits\.json"):
        validated(shutil.move(checkpoint, tmp_path), root)


@pytest.mark.parametrize("number", [0, 5])
def test_images_replaced_under_their_names_are_refused(tmp_path, refused, number):
    ordinary(root := tmp_path / "data", 4, pool=2)
    tiny.fit(tmp_path / "run", "FixMatch", root)
    save(root / f"images/{number}.png", scene(30)[0])
    assert f"images/{number}.png" in refused("fit", *tiny.config(tmp_path / "run", "FixMatch", root))


def test_the_count_of_pool_images_is_what_was_used(tmp_path, scenes, capsys):
    metrics = tiny.fit(tmp_path / "run", "Cached", scenes, {"steps_per_image": 2})
    assert (metrics["images/unlabeled"], metrics["images/unlabeled_used"]) == (12, 2)
    assert "uses 2 of the 12 unlabelled images" in capsys.readouterr().err


def import_masks(run, root, numbers, classes, values):
    folder = run.with_name(f"answers{numbers[0]}")
    for number in numbers:
        save(folder / f"masks/{number}.png", scene(number, values)[1])
    (folder / "classes.txt").write_text("\n".join(classes))
    run.mkdir(exist_ok=True)
    semiseg.import_labels(folder, run, root=root, add_classes=True)


def test_validation_grows_over_rounds_that_still_compare_on_equal_images(tmp_path):
    classes = ["a", "b", "c"]
    ordinary(root := tmp_path / "data", 6, pool=12, classes=classes)
    options = [
        *tiny.config(run := tmp_path / "run", "Supervised", root, data={"val_fraction": 0.4}),
        "--rounds=2",
        "--budget=12",
    ]
    tiny.run("rounds", *options)
    import_masks(run, root, range(6, 18), classes, (0, 1, 2, 255))
    tiny.run("rounds", *options)
    first, second = (tiny.read(run / f"round_0{number}/images.json") for number in (0, 1))
    assert first["val"].keys() < second["val"].keys() and first["labeled"].keys() < second["labeled"].keys()
    (root / "first.txt").write_text("\n".join(first["val"]))
    on_first = validated(run / "round_01/checkpoints/best.ckpt", root, val="first.txt")
    assert float((run / "curve.csv").read_text().splitlines()[2].split(",")[2]) == pytest.approx(on_first)


@pytest.mark.parametrize("name", ["Supervised", "Cached"])
def test_masks_from_before_a_class_was_added_say_nothing_about_it(tmp_path, name):
    ordinary(root := tmp_path / "data", 1, pool=2, values=(0, 1, 0, 255), classes=["a", "b"])
    import_masks(run := tmp_path / "run", root, [1], ["a", "b"], (0, 1, 0, 255))
    import_masks(run, root, [2], ["a", "b", "new"], (0, 1, 2, 255))
    data = SegmentationData(root=str(root), val_fraction=0, batch_size=1, crop_size=64, scale_range=(1, 1))
    data.scan(Pool.load(RunFolder(run)))
    assert [sample.unknown_classes for sample in data.catalog.labeled] == [(2,), (2,), ()]

    method, _ = tiny.parts(tmp_path / "parts", name, root)
    method = type(method)(network=type(method.student)(**method.student.as_settings()["init_args"])).build(
        data.spec
    )
    batches, pushes = data.training_batches(method.needed_views(10)), []
    for step in range(3):
        (gradient,) = torch.autograd.grad(
            method.step_losses(batches[step])["labeled"], method.student.classifier.bias
        )
        pushes.append(bool(gradient[2] != 0))
    assert sorted(pushes) == [False, False, True]


def test_an_added_class_is_not_scored_on_masks_from_before_it(tmp_path):
    ordinary(root := tmp_path / "data", 1, pool=1, values=(0, 1, 0, 255), classes=["a", "b"])
    add(root, "images/val/9.png", "masks/val/9.png", 9, (0, 1, 0, 255))
    import_masks(run := tmp_path / "run", root, [1], ["a", "b", "new"], (2, 1, 2, 255))
    metrics = tiny.fit(run, "Supervised", root, {"lr": 0.05}, trainer={"max_steps": 20})
    assert np.any(semiseg.Model(run / "checkpoints/best.ckpt")(root / "images/val/9.png") == 2)
    assert metrics["val/iou/new"] is None
