import os
import pickle
import shutil

import numpy as np
import pytest

from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.checks import inspect_files
from semiseg.datasets.source import DataSource
from semiseg.io.pictures import write_mask
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from tests.datasets.trees import add, load, ordinary, paths
from tests.miniatures import save, scene


def test_held_out_images_stay_as_labels_are_added(tmp_path):
    ordinary(tmp_path, 20)
    before = load(tmp_path, val_fraction=0.3)
    ordinary(tmp_path, 40)
    after = load(tmp_path, val_fraction=0.3)
    assert {*paths(before.val)} < {*paths(after.val)}
    assert {*paths(before.labeled)} < {*paths(after.labeled)}
    assert paths(load(tmp_path, val_fraction=0.3, split_seed=1).val) != paths(after.val)


@pytest.mark.parametrize("fraction", [0.001, 0.999])
def test_two_labels_fill_both_sides(tmp_path, fraction):
    ordinary(tmp_path, 2)
    catalog = load(tmp_path, val_fraction=fraction)
    assert (len(catalog.labeled), len(catalog.val)) == (1, 1)


def test_fractions_are_nested_and_leave_the_rest_in_the_pool(tmp_path):
    ordinary(tmp_path, 12)
    tiny, half = (load(tmp_path, labeled_fraction=share, val_fraction=0) for share in (0.001, 0.5))
    assert [(len(c.labeled), len(c.unlabeled)) for c in (tiny, half)] == [(1, 11), (6, 6)]
    assert {*paths(tiny.labeled)} < {*paths(half.labeled)}


def test_the_pools_masks_are_never_read(tmp_path):
    ordinary(tmp_path, 6)
    for name, numbers in {"l": "01", "u": "234", "v": "5"}.items():
        (tmp_path / f"{name}.txt").write_text("".join(f"images/{n}.png masks/{n}.png\n" for n in numbers))
    settings = {"labeled": "l.txt", "unlabeled": "u.txt", "val": "v.txt"}
    before = load(tmp_path, **settings)
    expected = before.classes, before.hashes()
    (tmp_path / "masks/2.png").write_bytes(b"broken")
    (tmp_path / "masks/3.png").unlink()
    add(tmp_path, "images/4.png", "masks/4.png", 4, values=(4, 5, 6, 7))
    after = load(tmp_path, **settings)
    assert (after.classes, after.hashes()) == expected
    assert len(after.unlabeled) == 3 and not inspect_files(after, with_pool=True).errors


def test_held_out_images_and_their_copies_stay_out_of_the_pool(tmp_path):
    ordinary(tmp_path, 2, pool=1)
    add(tmp_path, "images/val/a.png", "masks/val/a.png", 9)
    shutil.copy(tmp_path / "images/val/a.png", tmp_path / "images/copy.png")
    assert load(tmp_path).unlabeled == load(tmp_path, unlabeled="images").unlabeled == ["images/2.png"]


def test_a_smaller_test_list_does_not_free_the_other_test_images(tmp_path):
    ordinary(tmp_path, 2)
    for seed in (7, 8):
        add(tmp_path, f"images/test/{seed}.png", f"masks/test/{seed}.png", seed)
    (tmp_path / "few.txt").write_text("test/7")
    catalog = load(tmp_path, test="few.txt", val_fraction=0)
    assert (len(catalog.labeled), catalog.unlabeled, paths(catalog.test)) == (2, [], ["images/test/7.png"])


def test_simulation_reveals_only_what_was_paid_for(tmp_path):
    ordinary(tmp_path, 10, pool=1)
    source = DataSource(root=str(tmp_path))
    start = build_catalog(source, revealed=[])
    assert not start.labeled and len(start.unlabeled) + len(start.val) == 10
    later = build_catalog(source, revealed=start.unlabeled[:2])
    assert (paths(later.labeled), later.unlabeled) == (start.unlabeled[:2], start.unlabeled[2:])
    assert paths(later.val) == paths(start.val) == paths(load(tmp_path).val)


def test_a_released_record_sends_every_answer_to_training(tmp_path):
    ordinary(root := tmp_path / "data", 3, pool=9)
    (tmp_path / "pool.json").write_text(
        '{"version": 1, "root": null, "classes": [], "entries": {}, "lost": []}'
    )
    Pool.load(RunFolder(tmp_path)).save()
    source, pool = DataSource(root=str(root), val_fraction=0.5), Pool.load(RunFolder(tmp_path))
    before = build_catalog(source, pool)
    pool.ask(root, before.unlabeled, 0)
    ordinary(root, 11)
    after = build_catalog(source, pool)
    assert paths(after.val) == paths(before.val)
    assert (len(after.labeled) - len(before.labeled), after.unlabeled) == (8, ["images/11.png"])


def returned(pool, root, numbers, round):
    pool.ask(root, [f"images/{number}.png" for number in numbers], round)
    for number in numbers:
        write_mask(pool.run.path / f"{number}.png", scene(number)[1])
        pool.entries[f"images/{number}.png"].mask = f"{number}.png"


def test_imported_masks_are_matched_by_name(tmp_path):
    ordinary(root := tmp_path / "data", 1, pool=1, classes=["a", "b", "c"])
    returned(pool := Pool(RunFolder(tmp_path / "run"), classes=["c", "A", "new"]), root, [1], 0)
    catalog = build_catalog(DataSource(root=str(root), val_fraction=0), pool)
    assert catalog.classes == ["a", "b", "c", "new"]
    np.testing.assert_array_equal(catalog.labeled[1].read_mask(), scene(1, (2, 0, 3, 255))[1])


def test_validation_grows_with_imported_labels_and_no_image_changes_sides(tmp_path):
    ordinary(root := tmp_path / "data", 0, pool=12)
    source, pool = (
        DataSource(root=str(root), val_fraction=0.5),
        Pool(RunFolder(tmp_path / "run"), classes=["a", "b", "c"]),
    )
    assert build_catalog(source).classes == []
    returned(pool, root, range(3), 0)
    first = build_catalog(source, pool)
    returned(pool, root, range(3, 11), 1)
    second = build_catalog(source, pool, earlier=first.holdout)
    assert first.val and {*paths(first.val)} < {*paths(second.val)}
    assert {*paths(first.labeled)} < {*paths(second.labeled)}
    assert (second.classes, second.unlabeled) == (["a", "b", "c"], ["images/11.png"])


def test_fingerprints_follow_content_not_place_or_time(tmp_path):
    ordinary(tmp_path / "a", 4, pool=1)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b/masks/0.png", (0, 0))
    original, moved = load(tmp_path / "a").hashes(), pickle.loads(pickle.dumps(load(tmp_path / "b")))
    assert moved.hashes() == original
    save(moved.labeled[0].label, scene(9)[1])
    changed = load(tmp_path / "b").hashes()
    assert [name for name in original if changed[name] != original[name]] == ["labeled"]
