"""No label is lost, and none is invented."""

import errno
import os
import shutil

import cv2
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

import semiseg
from semiseg.io.cache import DiskCache
from semiseg.io.tensors import load_tensors, save_tensors
from tests import tiny
from tests.datasets.trees import check, ordinary, write
from tests.miniatures import save, scene

TINY_ENCODER = ["--encoder=test_vit", "--weights=false"]


@pytest.fixture
def best(trained):
    return trained / "checkpoints/best.ckpt"


@pytest.fixture
def root(tmp_path, scenes):
    return shutil.copytree(scenes, tmp_path / "data")


@pytest.mark.parametrize("output", ["masks/train", "out", "images/train/predicted"])
@pytest.mark.parametrize("afterwards", ["nothing", "list lost", "notes lost"])
def test_predictions_are_no_labels_and_no_images_wherever_they_lie(root, best, output, afterwards):
    before = check(root)
    write(root / output / ".DS_Store", "")
    pool = sorted(root.glob("images/train/*"))[4:]
    written = semiseg.predict(best, pool, root / output, overlays=True, confidence=True).masks.values()
    if afterwards == "list lost":
        (root / output / ".semiseg-predictions").unlink()
    for path in written if afterwards == "notes lost" else ():
        Image.open(path).copy().save(path)
    after = check(root)
    assert (after.labeled, after.unlabeled, after.pixels) == (before.labeled, before.unlabeled, before.pixels)
    (root / "all.txt").write_text(
        "".join(f"{image} {mask}\n" for image, mask in zip(pool, written, strict=True))
    )
    assert check(root, labeled="all.txt").train == 0


def test_an_edited_prediction_is_a_label_and_is_never_replaced(root, best):
    shutil.rmtree(root / "masks")
    masks = [*semiseg.predict(best, root / "images/train", root / "masks").masks.values()]
    for path in masks[:3]:
        picture = Image.open(path)
        picture.paste(4, (0, 0, 9, 9))
        picture.save(path)
    edited = [path.read_bytes() for path in masks[:3]]
    again = semiseg.predict(best, root / "images/train", root / "masks")
    assert again.kept == masks[:3] and len(again.masks) == 13
    assert [path.read_bytes() for path in masks[:3]] == edited
    assert (check(root).labeled, check(root).unlabeled) == (3, 13)
    (root / "run").mkdir()
    assert len(semiseg.import_labels(root / "masks", root / "run", root=root / "images").new) == 3


def test_predict_takes_stacks_by_the_page_and_names_what_it_cannot_read(tmp_path, best, capsys):
    write(tmp_path / "in/clip.mp4", "?")
    tifffile.imwrite(
        tmp_path / "in/stack.tif", np.stack([scene(seed)[0] for seed in range(2)]), photometric="rgb"
    )
    tiny.run("predict", "--ckpt_path", best, "--input", tmp_path / "in", "--output", tmp_path / "out")
    assert sorted(path.name for path in tmp_path.glob("out/stack/*")) == ["0000.png", "0001.png"]
    assert "clip.mp4" in capsys.readouterr().err


def test_masks_that_cvat_turned_into_polygons_stay_pending(tmp_path, root, best):
    query = semiseg.select(
        data={"root": root}, run_dir=tmp_path / "run", budget=2, ckpt_path=best, format="cvat"
    )
    model, frames = semiseg.Model(best), []
    for path in query.images:
        mask, shapes = model(root / path), []
        for index, name in enumerate(model.classes):
            outlines, _ = cv2.findContours(
                (mask == index).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_TC89_KCOS
            )
            for outline in outlines:
                points = ";".join(f"{x},{y}" for x, y in outline[:, 0])
                shapes.append(f'<polygon label="{name}" points="{points}"/>')
        if frames:
            shapes.append('<box label="house" xtl="2" ytl="2" xbr="14" ybr="12"/>')
        frames.append(f'<image name="{path}" width="128" height="96">{"".join(shapes)}</image>')
    write(tmp_path / "export/annotations.xml", f"<annotations>{''.join(frames)}</annotations>")
    result = semiseg.import_labels(tmp_path / "export", tmp_path / "run", unpainted="ignore")
    assert (result.pending, result.new) == (query.images[:1], query.images[1:])


def test_a_finished_run_does_not_ignore_newer_imports(tmp_path, refused):
    ordinary(root := tmp_path / "data", 2, pool=3, classes=["a", "b", "c"])
    (source := tmp_path / "source").mkdir()
    command = ["fit", *tiny.config(tmp_path / "run", "Supervised", root), "--labels_from", source]

    def answer(number):
        save(tmp_path / f"answers/masks/{number}.png", scene(number)[1])
        shutil.copy(root / "classes.txt", tmp_path / "answers")
        semiseg.import_labels(tmp_path / "answers", source, root=root)

    answer(2)
    tiny.run(*command)
    tiny.run(*command)
    answer(3)
    assert "new labels since" in refused(*command)
    assert semiseg.check(data={"root": root}, labels_from=source).labeled == 4


@pytest.mark.parametrize("change", ["budget", "image deleted"])
def test_an_interrupted_query_does_not_outlive_its_request(tmp_path, root, monkeypatch, change):
    def interrupt(*args, **kwargs):
        raise KeyboardInterrupt

    run = tmp_path / "run"
    command = ["select", "--data.root", root, "--run_dir", run, "--format=folder", *TINY_ENCODER]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("semiseg.acquisition.query.pack_query", interrupt)
        tiny.run(*command, "--budget=8")
    if change == "image deleted":
        (root / tiny.read(run / ".query.draft.json")["images"][0]["path"]).unlink()
    budget = 2 if change == "budget" else 8
    tiny.run(*command, f"--budget={budget}")
    assert (
        len(tiny.read(run / "query.json")["images"]) == len(tiny.read(run / "pool.json")["entries"]) == budget
    )


def test_a_zeroed_block_in_the_cache_is_noticed():
    cache = DiskCache("zeroed", 0.01)
    save_tensors(cache, "key", {"maps": torch.ones(10_000)})
    with (cache.folder / "key.pt").open("r+b") as file:
        file.seek(8192)
        file.write(bytes(4096))
    assert load_tensors(cache, "key") is None


def test_a_full_disk_is_one_message(tmp_path, root, best, refused, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(Image.Image, "save", full)
    assert "no room on the disk" in refused(
        "predict", "--ckpt_path", best, "--input", root / "images/val", "--output", tmp_path / "out"
    )


def test_a_latin_1_name_in_select_is_one_message(tmp_path, root, refused):
    shutil.copy(root / "images/train/train_0009.png", root / os.fsdecode(b"images/train/caf\xe9.png"))
    assert "not UTF-8" in refused(
        "select", "--data.root", root, "--run_dir", tmp_path / "run", "--budget=2", *TINY_ENCODER
    )


def test_an_empty_metrics_file_is_one_message(tmp_path, trained, refused):
    (shutil.copytree(trained, tmp_path / "run") / "metrics.json").write_text("")
    assert "metrics.json is damaged" in refused("report", tmp_path / "run")
