"""Every file under the root is used, or named with a reason."""

import json
import tempfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import semiseg
from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.source import DataSource
from semiseg.io.images import is_image
from semiseg.io.pictures import PALETTE
from tests import tiny
from tests.datasets.trees import add, box, check, ordinary, photo, write
from tests.miniatures import save

FOLDERS = [
    "",
    "images/",
    "masks/",
    "val/",
    "val/masks/",
    "overlays/",
    "misc/é/",
    ".git/",
    "__MACOSX/",
    "labels/",
]
STEMS = ["0", "1", "7", "0_mask", "9_mask", "notes", "export", ".hidden", "a b"]
SUFFIXES = [".png", ".jpg", ".tif", ".txt", ".json", ".xml", ".csv", ".mp4", ".npy", ".zip", ".dcm", ""]


@given(st.lists(st.tuples(*map(st.sampled_from, (FOLDERS, STEMS, SUFFIXES))), min_size=8, max_size=30))
def test_scattered_files_are_each_used_or_named(parts):
    with tempfile.TemporaryDirectory() as folder:
        ordinary(root := Path(folder), 3, pool=1)
        for seed, name in enumerate(sorted({"".join(each) for each in parts})):
            if is_image(name):
                save(root / name, box(4, 4, 20, 20) if "mask" in name else photo(seed))
            else:
                write(root / name, "some words")
        catalog = build_catalog(DataSource(root=folder), strict=False)
        samples = (*catalog.labeled, *catalog.val, *catalog.test)
        used = {*catalog.unlabeled, *(sample.path for sample in samples)}
        for label in (sample.label for sample in samples):
            files = [label] if isinstance(label, Path) else getattr(label, "paths", None) or label.class_of
            used |= {file.relative_to(root).as_posix() for file in files}
        named = [path for paths in catalog.unused.values() for path in paths]
        folders = tuple(path for path in named if path.endswith("/"))
        on_disk = {path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file()}
        assert {path for path in on_disk - used if not path.startswith(folders)} == set(named) - set(folders)
        assert len(named) == len(set(named))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("classes.json", '["a", "b", "c"]'),
        ("label_names.txt", "a\nb\nc"),
        ("annotations.xml", "<annotations></annotations>"),
        ("train.csv", "ImageId,EncodedPixels\n0.png,1 5"),
        ("images/3.npy", "?"),
        ("fields.geojson", "{}"),
    ],
)
def test_what_looks_like_labels_never_passes_unmentioned(tmp_path, name, text, capsys):
    ordinary(tmp_path, 3, pool=1)
    write(tmp_path / name, text)
    tiny.run("check", "--data.root", tmp_path)
    printed = capsys.readouterr().out
    assert "No problems found" not in printed and f"but are not used: {name}" in printed


def test_check_and_fit_name_what_is_left_out(tmp_path, capsys):
    ordinary(root := tmp_path / "data", 3, pool=1)
    add(root, "images/val/a.png", "masks/val/a.png", seed=8)
    add(root, "images/val/b.png", seed=9)
    write(root / "images/clip.mp4", "?")
    write(root / "images/cut.heic", "?")
    tiny.run("check", "--data.root", root, "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["unlabeled"], report["errors"]) == (1, [])
    assert report["unused"] == {
        "validation and test images without a label": ["images/val/b.png"],
        "videos, whose frames must be saved as images": ["images/clip.mp4"],
        "pool images that cannot be read": ["images/cut.heic"],
    }
    tiny.fit(tmp_path / "run", "Supervised", root)
    assert "Not used: 1 validation and test images without a label; 1 videos" in capsys.readouterr().err


def test_pictures_show_every_class_at_the_working_scale(tmp_path, refused):
    ordinary(tmp_path, 30, values=(0, 1, 1, 255), classes=["ground", "box", "rare"])
    add(tmp_path, "images/17.png", "masks/17.png", 17)
    before = check(tmp_path)
    result = semiseg.check(data={"root": tmp_path, "working_size": 111}, pictures=tmp_path / "look")
    first = np.array(Image.open(result.pictures[0])).astype(int)
    image, overlay, legend = first[:96, :128], first[:96, 128:256], first[96:]
    assert (np.abs(overlay - image // 2 - PALETTE[2] // 2).max(2) == 0).sum() == 4 * 128
    assert all((legend == PALETTE[index]).all(2).any() for index in (1, 2))
    assert len(result.pictures) == 12 and check(tmp_path).unlabeled == before.unlabeled
    assert "holds other files" in refused("check", "--data.root", tmp_path, "--pictures", tmp_path / "images")
