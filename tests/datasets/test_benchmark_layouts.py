import logging
import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
from PIL import Image

from semiseg.datasets import download
from semiseg.errors import UserError
from tests.datasets.trees import examine, load, ordinary, paths
from tests.miniatures import make_miniature, save, scene


@pytest.mark.parametrize(
    ("dataset", "count", "indices"),
    [
        ("voc", 21, (0, 15, 20, 255)),
        ("cityscapes", 19, (0, 13, 18, 255)),
        ("ade20k", 150, (0, 2, 149, 255)),
        ("coco", 81, (0, 1, 80, 0)),
        ("camvid", 11, (3, 0, 10, 255)),
    ],
)
def test_official_layouts_are_recognised_and_mapped(tmp_path, dataset, count, indices):
    make_miniature(dataset, tmp_path)
    catalog = load(tmp_path)
    assert (len(catalog.classes), len(catalog.labeled), len(catalog.val)) == (count, 8, 2)
    assert (len(catalog.test), catalog.unlabeled) == (2 if dataset == "camvid" else 0, [])
    np.testing.assert_array_equal(catalog.val[0].read_mask(), scene(8, indices)[1])
    assert not examine(tmp_path).errors
    few = load(tmp_path, dataset=dataset, labeled_fraction=1 / 512)
    assert (len(few.labeled), len(few.unlabeled)) == (1, 7)


@pytest.mark.parametrize(
    ("dataset", "folder", "line"),
    [
        ("voc", "VOCdevkit/VOC2012", "JPEGImages/2008_000005.jpg SegmentationClass/2008_000005.png"),
        ("voc", "", "JPEGImages/2008_000005.jpg SegmentationClass/2008_000005.png"),
        ("voc", "", "2008_000005"),
        ("cityscapes", "", "leftImg8bit/train/{0}_leftImg8bit.png gtFine/train/{0}_gtFine_labelTrainIds.png"),
        ("cityscapes", "", "/images/train/traintown_000005_000019.png\t/labels/traintown_000005_000019.png"),
        ("coco", "", "train2017/000000000005.jpg masks/000000000005.png"),
        ("camvid", "", "/SegNet/CamVid/train/0001TP_000005.png /SegNet/CamVid/trainannot/0001TP_000005.png"),
    ],
)
def test_published_split_files_are_read_as_they_are(tmp_path, dataset, folder, line):
    make_miniature(dataset, tmp_path)
    (tmp_path / "split.txt").write_text(line.format("traintown/traintown_000005_000019"))
    catalog = load(tmp_path / folder, dataset=dataset, labeled=str(tmp_path / "split.txt"))
    (sample,) = catalog.labeled
    assert "000005" in sample.path and len(catalog.unlabeled) == 7
    assert (sample.read_mask() == sample.read_mask()[4, 5]).sum() == 192


def test_ready_made_coco_masks_are_preferred(tmp_path):
    make_miniature("coco", tmp_path)
    for number in range(10):
        save(tmp_path / f"masks/{number:012d}.png", scene(number, (0, 3, 3, 255))[1])
    assert examine(tmp_path).pixels["car"] == 3200


def test_ade20k_is_shifted_exactly_once(tmp_path):
    make_miniature("ade20k", tmp_path)
    expected, files = examine(tmp_path).pixels, sorted(tmp_path.glob("annotations/*/*.png"))

    def shift(files):
        for file in files:
            save(file, np.array(Image.open(file)) - 1)

    shift(files[:3])
    with pytest.raises(UserError, match="official ids"):
        load(tmp_path)
    shift(files[3:])
    assert examine(tmp_path).pixels == expected
    shift(files)
    with pytest.raises(UserError, match="shifted twice"):
        load(tmp_path)


def test_a_missing_shift_in_other_data_is_caught(tmp_path):
    ordinary(tmp_path, 2, values=(1, 2, 3, 0), classes=["a", "b", "c"])
    assert "--data.mask_values='[1,2,3]'" in examine(tmp_path).errors[0]
    assert not examine(tmp_path, mask_values=[1, 2, 3], ignore_values=[0]).problems


@pytest.fixture
def archive(tmp_path, monkeypatch):
    """A zip of CamVid on a local server."""
    make_miniature("camvid", site := tmp_path / "site")
    with zipfile.ZipFile(site / "camvid.zip", "w") as file:
        for path in site.glob("*/*.png"):
            file.write(path, f"Tutorial-master/CamVid/{path.relative_to(site)}")
        file.writestr("CamVid/train/../../../escaped.png", "")
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("SEMISEG_CAMVID_URL", f"http://127.0.0.1:{server.server_port}/camvid.zip")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield site / "camvid.zip"
        server.shutdown()


def test_camvid_is_downloaded_once_with_its_licence(tmp_path, archive, caplog, capsys):
    with caplog.at_level(logging.INFO):
        catalog = load(tmp_path / "camvid", download=True)
    assert "CC BY-NC 4.0" in caplog.text and "100%" in capsys.readouterr().err
    assert catalog.hashes() == load(archive.parent).hashes()
    assert not list(tmp_path.rglob("escaped.png"))
    archive.unlink()
    assert paths(load(tmp_path / "camvid", download=True).val) == paths(catalog.val)


@pytest.mark.parametrize("fault", ["missing", "cut", "large"])
def test_a_failed_download_leaves_no_data(tmp_path, archive, monkeypatch, fault):
    if fault == "missing":
        archive.unlink()
    elif fault == "cut":
        archive.write_bytes(archive.read_bytes()[:5000])
    else:
        monkeypatch.setattr(download, "MAX_BYTES", 5000)
    with pytest.raises(UserError, match="Cannot download"):
        load(tmp_path / "camvid", download=True)
    assert not [path for path in (tmp_path / "camvid").iterdir() if path.is_dir()]


def test_a_download_never_mixes_with_other_files(tmp_path, archive):
    ordinary(tmp_path / "mine", 1)
    with pytest.raises(UserError, match="empty folder"):
        load(tmp_path / "mine", download=True)
