"""The report's answers about one run."""

import html
import re
import shlex
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import semiseg
from semiseg import IGNORE
from semiseg.datasets.scenes import write_scenes
from semiseg.inference.disagreement import Disagreement, suspicion
from semiseg.io.legend import LINE_HEIGHT
from semiseg.io.pictures import PALETTE, write_mask
from semiseg.runs.folder import RunFolder
from semiseg.runs.review import central_90_percent, resampled_mious
from semiseg.workflows.reviewing import review_run
from tests import tiny

QUESTIONS = ["How good", "Which classes fail", "Did the unlabelled", "Which labels look", "What should I do"]


def count(mask, labels, classes=3):
    return Disagreement.count(mask, labels, np.full(mask.shape, 255, np.uint8), classes)


@given(st.integers(0, 1000), st.sampled_from([1, 3, 255]))
def test_an_images_counts_match_a_loop(seed, classes):
    mask, labels = np.random.default_rng(seed).integers(0, classes, (2, 9, 7), dtype=np.uint8)
    mask[: seed % 10] = IGNORE
    truths = [mask == index for index in range(classes)]
    found = [(labels == index) & (mask != IGNORE) for index in range(classes)]
    expected = [
        [how(*pair).sum() for pair in zip(truths, found, strict=True)]
        for how in (np.logical_and, np.logical_or)
    ]
    assert count(mask, labels, classes).intersections_and_unions().tolist() == expected


def test_the_interval_covers_the_populations_miou_nine_times_in_ten():
    rng = np.random.default_rng(0)
    unions = rng.integers(100, 1000, (5000, 3))
    population = np.stack([unions * rng.uniform(0.2, 1, (5000, 1)), unions], 1)
    truth = np.divide(*population.sum(0)).mean()
    intervals = [central_90_percent(resampled_mious(rng.choice(population, 50))) for _ in range(200)]
    assert 0.83 < np.mean([low < truth < high for low, high in intervals]) < 0.96


def test_a_class_that_fails_everywhere_does_not_hide_a_label_that_is_wrong_once():
    predicted = np.zeros((20, 20), np.uint8)
    predicted[:2, :4] = 1
    usual = predicted.copy()
    usual[10:] = 2
    forgotten = np.where(usual == 1, 0, usual)
    scores = suspicion([count(mask, predicted) for mask in [usual] * 5 + [forgotten]])
    assert not scores[:5].any() and scores[5].argmax() == 1


def test_spoiled_masks_lead_the_suspects(tmp_path):
    root = write_scenes(tmp_path / "data", labeled=24, unlabeled=0, val=5, test=0)
    swapped, shifted = sorted(root.glob("masks/train/*"))[3:5]
    write_mask(swapped, np.array([1, 0, 2, 3, 4], np.uint8)[np.array(Image.open(swapped))])
    write_mask(shifted, np.roll(np.array(Image.open(shifted)), 40, axis=0))
    tiny.fit(tmp_path / "run", "Supervised", root)
    suspects = review_run(RunFolder(tmp_path / "run")).suspects
    assert {each.path.split("/")[-1] for each in suspects[:2]} == {swapped.name, shifted.name}
    assert all("look like" in each.reason for each in suspects)


def test_the_only_mask_with_a_class_is_not_suspect_for_having_it(tmp_path):
    root = write_scenes(tmp_path / "data", labeled=10, unlabeled=0, val=5, test=0)
    lone, *others = sorted(root.glob("masks/train/*"))
    for path in others:
        write_mask(path, np.array([0, 1, 2, 3, 3], np.uint8)[np.array(Image.open(path))])
    write_mask(lone, np.array([4, 1, 2, 3, 3], np.uint8)[np.array(Image.open(lone))])
    tiny.fit(tmp_path / "run", "Supervised", root)
    suspects = review_run(RunFolder(tmp_path / "run")).suspects
    assert suspects and not any("labelled house" in each.reason for each in suspects)


def test_the_page_answers_in_order_and_agrees_with_the_runs_scores(tmp_path, trained):
    page = semiseg.report(trained, output=tmp_path / "page.html").read_text()
    headings = re.findall("<h2>(.*?)</h2>", page)
    assert all(map(str.startswith, headings, [*QUESTIONS, "Training in detail"], strict=True))
    metrics = tiny.read(trained / "metrics.json")
    assert f"<b>{metrics['test/miou']:.3f}</b> on 3 test images" in page and "too few to say" in page
    review = review_run(RunFolder(trained))
    ious = [each.iou for each in review.classes]
    assert ious == sorted(ious) and np.mean(ious) == pytest.approx(metrics["val/miou"], abs=0.01)
    assert all("val" in each.path for each in review.failures) and review.failures


def test_every_overlay_has_a_legend_and_training_labels_are_drawn(trained):
    review = review_run(RunFolder(trained))
    assert all("train" in each.path for each in review.suspects) and review.suspects
    pictures = [each.picture for each in (*review.failures, *review.suspects)]
    pictures += [Image.open(trained / f"pictures/{name}.png") for name in ("validation", "pseudo_labels")]
    for picture in pictures:
        last_line = np.array(picture.convert("RGB"))[-LINE_HEIGHT:]
        assert np.median(last_line) == 255 and any((last_line == each).all(2).any() for each in PALETTE[:5])


def test_the_advised_commands_run(tmp_path, scenes):
    run = tmp_path / "my run"
    tiny.fit(run, root=scenes, data={"test": "images/val", "val": "images/test"})
    commands = re.findall("<pre>(.*?)</pre>", semiseg.report(run).read_text())
    words = {each[1]: each[1:] for each in (shlex.split(html.unescape(line)) for line in commands)}
    assert list(words) == ["select", "fit", "distill", "export"]
    tiny.run(*words["fit"])
    tiny.run(*words["select"])
    page = semiseg.report(run).read_text()
    gain = tiny.read(run / "metrics.json")["test/miou"] - tiny.read(run / "control/metrics.json")["test/miou"]
    assert re.search(rf"changed mIoU by <b>{re.escape(f'{gain:+.3f}')}</b> \(.* to .*\)", page)
    assert "See whether" not in page and (run / "to_label").exists()


def test_data_that_has_moved_is_said_and_found_with_root(tmp_path, scenes, capsys):
    root = shutil.copytree(scenes, tmp_path / "data")
    metrics = tiny.fit(tmp_path / "run", root=root)
    root.rename(tmp_path / "moved")
    tiny.run("report", tmp_path / "run")
    page = (tmp_path / "run/report.html").read_text()
    assert "give --root" in capsys.readouterr().err
    assert "could not be run" in page and f"{metrics['test/iou/sky']:.3f}" in page
    assert "Worst images" in semiseg.report(tmp_path / "run", root=tmp_path / "moved").read_text()


def test_a_simulations_hidden_masks_are_not_reviewed(tmp_path):
    root = write_scenes(tmp_path / "data", labeled=10, unlabeled=0, val=2, test=0)
    options = [*tiny.config(tmp_path / "run", root=root), "--data.labeled_fraction=0.2", "--strategy=random"]
    tiny.run("rounds", *options, "--simulate", "--budget=2", "--rounds=2")
    last = list(RunFolder(tmp_path / "run").rounds().values())[-1]
    assert review_run(last).labels_checked == last.read_metrics()["images/labeled"] == 4
