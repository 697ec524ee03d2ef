import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils._pytree import tree_leaves

from semiseg import DataSpec
from semiseg.batch import Views
from semiseg.datamodules.decoded import DecodedImages
from semiseg.datamodules.module import SegmentationData


@pytest.fixture
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SEMISEG_CACHE", str(tmp_path / "cache"))
    return lambda: sorted(tmp_path.glob("cache/pixels/*.npy"))


def write_image(path, value):
    Image.new("RGB", (64, 48), (value,) * 3).save(path)
    return path


def test_batches_are_the_same_without_the_cache_while_it_fills_and_from_it(scenes, entries, monkeypatch):
    def batches(cache_gb):
        data = SegmentationData(root=str(scenes), batch_size=4, crop_size=48, cache_gb=cache_gb)
        data.scan()
        steps = data.training_batches(Views(strong=2))
        return tree_leaves([steps[index] for index in range(4)])

    plain = batches(0)
    assert not entries()
    torch.testing.assert_close(batches(0.01), plain, rtol=0, atol=0)
    monkeypatch.setattr("semiseg.datamodules.decoded.load", None)
    torch.testing.assert_close(batches(0.01), plain, rtol=0, atol=0)


def test_a_replaced_file_another_scale_and_a_damaged_entry_are_decoded_again(tmp_path, entries):
    images, path = DecodedImages(DataSpec(["a"]), count=1, gigabytes=0.01), tmp_path / "a.bmp"
    images.read(write_image(path, 10))
    (entry,) = entries()
    entry.write_bytes(entry.read_bytes()[:500])
    assert np.array_equal(images.read(path)[0], np.full((48, 64, 3), 10))
    assert (images.read(write_image(path, 20))[0] == 20).all()
    halved = DecodedImages(DataSpec(["a"], scale=0.5), count=1, gigabytes=0.01)
    assert halved.read(path)[0].shape == (24, 32, 3)


def test_a_set_that_cannot_fit_is_not_written(tmp_path, entries):
    DecodedImages(DataSpec(["a"]), count=10_000, gigabytes=0.01).read(write_image(tmp_path / "a.png", 10))
    assert not entries()
