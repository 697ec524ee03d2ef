"""Near-copies stay on one side of the automatic split, which also covers the classes."""

import cv2
import numpy as np
import pytest
from PIL import Image

from semiseg.datasets import near_copies
from tests.datasets.trees import add, check, load, ordinary, paths
from tests.miniatures import save


def landscape(seed, width=96):
    noise = np.random.default_rng(seed).random((16, width // 6, 3))
    return (255 * cv2.resize(noise, (width, 96), interpolation=cv2.INTER_CUBIC).clip(0, 1)).astype(np.uint8)


def add_image(root, name, image):
    save(root / f"images/{name}.jpg", image)
    save(root / f"masks/{name}.png", (image[..., 0] > 128).astype(np.uint8))


@pytest.mark.parametrize("seed", range(4))
def test_saved_again_and_overlapping_images_stay_together(tmp_path, seed):
    for scene in range(12):
        wide = landscape(scene, width=144)
        smaller = np.array(Image.fromarray(wide[:, :96]).resize((80, 80)))
        for kind, image in {"left": wide[:, :96], "right": wide[:, 48:], "small": smaller}.items():
            add_image(tmp_path, f"{kind}{scene * 7 % 12}-{scene}", image)
    catalog = load(tmp_path, split_seed=seed)
    trained, held_out = (
        {path.split("-")[1] for path in paths(each)} for each in (catalog.labeled, catalog.val)
    )
    assert held_out and not trained & held_out and len(trained | held_out) == 12


def test_one_video_is_cut_with_a_gap(tmp_path):
    drive = landscape(0, width=96 + 39 * 24)
    for frame in range(40):
        add_image(tmp_path, f"frame_{frame}", drive[:, 24 * frame : 24 * frame + 96])
    catalog = load(tmp_path)
    trained, held_out = (
        [int(path[13:-4]) for path in paths(each)] for each in (catalog.labeled, catalog.val)
    )
    assert min(held_out) - max(trained) >= 3 and len(held_out) >= 8
    assert (
        sum(map(len, catalog.unused.values())) == 2 * (40 - len(trained) - len(held_out))
        and not catalog.unlabeled
    )


def test_a_leak_across_the_users_split_is_reported(tmp_path):
    for scene in range(4):
        add_image(tmp_path, f"train/{scene}", landscape(scene, width=120)[:, :96])
    add_image(tmp_path, "val/next", landscape(2, width=120)[:, 12:108])
    add_image(tmp_path, "val/other", landscape(9))
    (warning,) = check(tmp_path).problems
    assert "1 of 2 validation images" in warning and "val/next.jpg and images/train/2.jpg" in warning


def test_the_comparisons_grow_with_the_images_and_not_with_their_pairs(monkeypatch):
    correlate, calls = near_copies._correlation, []
    monkeypatch.setattr(near_copies, "_correlation", lambda *args: calls.append(1) or correlate(*args))
    signatures, everyone = [near_copies.signature_of(landscape(0))] * 600, np.ones(600, bool)
    pairs = near_copies.match_signatures(signatures, everyone, everyone)
    assert {(index, index + 1) for index in range(599)} <= set(pairs) and len(calls) <= 600 * 4


@pytest.mark.parametrize("seed", range(8))
def test_the_split_covers_the_classes_where_it_can(tmp_path, seed):
    ordinary(tmp_path, 10, values=(0, 0, 0, 255), classes=["good", "dent", "crack"])
    for number, defect in ((0, 1), (1, 1), (2, 2)):
        add(tmp_path, f"images/{number}.png", f"masks/{number}.png", number, (0, defect, 0, 255))
    catalog = load(tmp_path, split_seed=seed)
    trained, held_out = ({int(path[7:-4]) for path in paths(each)} for each in (catalog.labeled, catalog.val))
    assert len({0, 1} & held_out) == 1 and 2 in trained
    assert "validation images show no crack" in check(tmp_path, split_seed=seed).problems[0]
