"""`points.csv`, and training on points."""

import csv
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import semiseg
from semiseg.batch import Views
from semiseg.datamodules import SegmentationData
from semiseg.datasets.points import Point, read_points, write_points
from semiseg.datasets.scenes import write_scenes
from semiseg.errors import UserError
from semiseg.networks import LightViT
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.training.kernel_probe import KernelProbe
from semiseg.training.label_spreading import LabelSpreading
from semiseg.training.linear_probe import LinearProbe
from tests import tiny
from tests.datasets.trees import check, masks_of, ordinary, write

TINY = {"encoder": "test_vit", "weights": False}
names = st.text("=+-@',;\" aé사1", min_size=1).filter(lambda name: name == name.strip() != "")


@given(st.lists(st.tuples(names, names), max_size=5))
def test_any_name_comes_back_and_none_is_a_formula(tmp_path_factory, pairs):
    points = [Point(path, x, 2, name) for x, (path, name) in enumerate(pairs)]
    write_points(file := tmp_path_factory.mktemp("points") / "points.csv", points)
    assert read_points(file) == points
    rows = csv.reader(file.read_text().splitlines())
    assert not any(cell.startswith(tuple("=+-@")) for row in rows for cell in row)


@pytest.mark.parametrize(
    "text",
    [
        "path,x,y,class\nimages/0.png,5,7,rust\nimages/1.png,9,9,__ignore__\nimages/0.png,30,30,paint",
        '\ufeffClass;Y;X;Path;Note\r\n;;;;\r\n"rust";7,0;5,4;Images\\0.PNG;sure\r\npaint;30;30;0\r\n',
        "sep=\t\npath\tx\ty\tclass\n0.png\t5\t7\tpaint\n0.png\t30\t30\tpaint\n0.png\t5\t7\trust",
    ],
)
def test_points_in_the_root_however_they_are_saved(tmp_path, text):
    ordinary(tmp_path, 0, pool=3)
    write(tmp_path / "points.csv", text)
    classes, masks = masks_of(tmp_path)
    mask = masks["images/0.png"]
    assert (classes, mask[7, 5], mask[30, 30], len(masks)) == (["paint", "rust"], 1, 0, 1)
    assert (mask == 255).mean() > 0.99 and check(tmp_path).unused == {}


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ("images/0.png,1,,rust", "line 3"),
        ("images/0.png,64,1,rust", "64 x 48"),
        ("gone.png,1,1,rust", "gone.png"),
    ],
)
def test_a_bad_point_is_named(tmp_path, row, named):
    ordinary(tmp_path, 0, pool=1)
    write(tmp_path / "points.csv", f"path,x,y,class\nimages/0.png,2,2,paint\n{row}")
    with pytest.raises(UserError, match=named):
        SegmentationData(root=str(tmp_path)).scan()


def test_points_mix_with_masks_and_their_images_are_in_the_pool_too(tmp_path):
    ordinary(tmp_path, 1, pool=1, classes=["a", "b", "c"])
    write(tmp_path / "points.csv", "path,x,y,class\nimages/0.png,60,2,c\nimages/1.png,2,2,B")
    data = SegmentationData(root=str(tmp_path), val_fraction=0)
    data.scan()
    with_mask, with_points = (sample.read_mask() for sample in data.catalog.labeled)
    assert (data.spec.classes, with_mask[2, 60], with_mask[40, 2], with_points[2, 2]) == (
        ["a", "b", "c"],
        2,
        0,
        1,
    )
    assert data.training_batches(Views()).pool == ["images/1.png"]


@pytest.fixture(scope="module")
def answered(tmp_path_factory):
    """Forty scenes whose masks only the simulated annotator sees, and a run with 150 of its answers."""
    folder = tmp_path_factory.mktemp("answered")
    root = write_scenes(folder / "data", labeled=40, unlabeled=0, val=0, test=6)
    data = {"root": root, "val_fraction": 0, "working_size": None}
    return root, semiseg.label(data=data, run_dir=folder / "run", simulate=True, clicks=150, **TINY)


def test_simulated_answers_are_true_and_a_tenth_are_held_out(answered):
    root, result = answered
    classes, masks = masks_of(root)
    points, held_out = (
        read_points(result.run_dir / "points.csv"),
        tiny.read(result.run_dir / "pool.json")["held_out"],
    )
    assert len(points) == 150 and all(classes[masks[path][y, x]] == name for path, x, y, name in points)
    assert [number for number, point in enumerate(points, 1) if point.path in held_out] == [
        *range(10, 151, 10)
    ]
    answers, miou, low, high = result.scores[-1]
    assert answers == 150 and low <= miou <= high and low < high


@pytest.mark.parametrize("method", ["Cached", "FixMatch"])
def test_a_fit_on_points_opens_no_training_mask_and_is_scored_on_the_random_points(
    tmp_path, answered, method
):
    root = shutil.copytree(answered[0], tmp_path / "data")
    for path in root.glob("masks/train/*"):
        path.write_bytes(b"junk")
    options = tiny.config(tmp_path / "run", method, root, data={"val_fraction": 0})
    tiny.run("fit", *options, "--labels_from", answered[1].run_dir)
    metrics = tiny.read(tmp_path / "run/metrics.json")
    assert np.sum(tiny.read(tmp_path / "run/confusion.json")["counts"]) == 15
    assert metrics["val/miou_low"] <= metrics["val/miou_high"] and "loss/unlabeled" in tiny.history(
        tmp_path / "run"
    )


def test_spreading_fills_a_mask_from_the_points_and_keeps_them(tmp_path, answered):
    root, result = answered
    data = SegmentationData(root=str(root), val_fraction=0)
    data.scan(Pool.load(RunFolder(result.run_dir)))
    network = LightViT(**TINY, frozen=True, cache_gb=0.1).build(5)
    tiles = [*data.training_batches(Views(whole=1024)).labeled_tiles()]
    spreading, (_, truth) = LabelSpreading(network, tiles, classes=5), masks_of(root)
    filled = [spreading.fill(tile) for tile in tiles]
    assert all((mask == tile.mask)[tile.mask != 255].all() for mask, tile in zip(filled, tiles, strict=True))
    pairs = zip(filled, data.catalog.labeled, strict=True)
    assert np.mean([mask[0].numpy() == truth[sample.path] for mask, sample in pairs]) > 0.7


def test_the_kernel_probe_learns_what_no_line_separates_and_keeps_a_rare_class(monkeypatch):
    monkeypatch.setattr("semiseg.training.kernel_probe.MOST_FITTED", 800)
    features = F.normalize(torch.randn(3000, 3, generator=torch.Generator().manual_seed(0)), dim=1)
    truth = (features[:, 0] * features[:, 1] > 0).long().masked_fill(features[:, 2] > 0.98, 2)
    line, kernel = (kind.fit(features[:2000], truth[:2000], classes=4) for kind in (LinearProbe, KernelProbe))
    features, truth = features[2000:], truth[2000:]
    by_line, by_kernel = line(features).argmax(1), kernel(features).argmax(1)
    assert (by_line == truth).float().mean() < 0.65 and (by_kernel == truth).float().mean() > 0.85
    assert (by_kernel[truth == 2] == 2).all() and 3 not in by_kernel


@pytest.mark.parametrize("strategy", ["revival", "cdal_cs", "random"])
def test_image_strategies_choose_points_too_and_a_simulation_goes_on(tmp_path, answered, strategy):
    root, result = answered
    run = shutil.copytree(result.run_dir, tmp_path / "run")
    data, options = (
        {"root": root, "val_fraction": 0, "working_size": None},
        {"steps": 5} if strategy == "revival" else {},
    )
    semiseg.label(
        data=data,
        run_dir=run,
        simulate=True,
        clicks=170,
        error_rate=1,
        strategy=strategy,
        options=options,
        **TINY,
    )
    (classes, masks), points = masks_of(root), read_points(run / "points.csv")
    assert points[:150] == read_points(result.run_dir / "points.csv") and len(points) == 170
    assert all(classes[masks[path][y, x]] != name for path, x, y, name in points[150:])
