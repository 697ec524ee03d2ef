"""The value range and the working scale keep what was labelled."""

import numpy as np
import pytest
import tifffile
from PIL import Image

from semiseg.batch import Views
from semiseg.datamodules import SegmentationData
from semiseg.inference.streaming import load
from semiseg.model import Model
from tests import tiny
from tests.datasets.trees import box
from tests.miniatures import save


def scanned(root, **settings):
    data = SegmentationData(root=str(root), val_fraction=0, **settings)
    data.scan()
    return data


def write_tiles(root, no_data, kind):
    mask = box(16, 6, 40, 30)
    (root / "images").mkdir(parents=True)
    for seed in range(4):
        image = (np.random.default_rng(seed).uniform(1, 150, (48, 64, 3)) + 250.0 * mask[..., None]).astype(
            kind
        )
        image[:, :6] = no_data
        tifffile.imwrite(
            root / f"images/{seed}.tif", image, photometric="rgb", extratags=[(42113, "s", 0, str(no_data))]
        )
        if seed < 3:
            save(root / f"masks/{seed}.png", mask)
    return root


@pytest.mark.parametrize(
    ("no_data", "kind"), [(-9999, "float32"), (-32768, "int16"), (65535, "uint16"), (np.nan, "float32")]
)
def test_no_data_is_left_out_of_the_range_and_the_losses(tmp_path, no_data, kind):
    data = scanned(
        write_tiles(tmp_path, no_data, kind), batch_size=2, crop_size=64, scale_range=(1, 1), flip=False
    )
    np.testing.assert_allclose(data.spec.value_range, [[1] * 3, [400] * 3], atol=4)
    labeled, pool = data.training_batches(Views())[0]
    assert (labeled.mask[:, :48, :6] == 255).all() and (labeled.mask[:, :48, 6:] != 255).all()
    assert not pool.valid[:, :48, :6].any() and pool.valid[:, :48, 6:].all()


def test_no_data_is_left_out_of_cached_crops_and_of_predictions(tmp_path):
    root = write_tiles(tmp_path / "data", -9999, "float32")
    method, batch = tiny.parts(tmp_path / "run", "Cached", root, data={"flip": False, "val_fraction": 0})
    assert method.feature_crops(batch).unlabeled.valid[0, 0].tolist() == [False] * 6 + [True] * 58
    tiny.fit(tmp_path / "run", "Cached", root)
    best = tmp_path / "run/checkpoints/best.ckpt"
    tiny.run("predict", "--ckpt_path", best, "--input", root / "images", "--output", tmp_path / "out")
    for mask in (Model(best)(root / "images/3.tif"), np.array(Image.open(tmp_path / "out/3.png"))):
        assert (mask[:, :6] == 255).all() and (mask[:, 6:] < 2).all()


def test_rare_bright_classes_stay_apart(tmp_path):
    mask = np.zeros((400, 400), np.uint8)
    mask[10:17, 10:17], mask[50:57, 50:57] = 1, 2
    noise = np.random.default_rng(0).integers(0, 300, mask.shape)
    save(tmp_path / "images/a.tif", (np.array([100, 6000, 40000])[mask] + noise).astype(np.uint16))
    save(tmp_path / "masks/a.png", mask)
    image = load(tmp_path / "images/a.tif", scanned(tmp_path).spec).image[0].numpy()
    assert [image[mask == index].mean() for index in range(3)] == pytest.approx([1, 38, 254], abs=2)


@pytest.mark.parametrize(
    ("width", "background", "scale"), [(3, 0, 1), (6, 0, 0.5), (60, 0, 0.25), (3, 255, 0.25)]
)
def test_the_scale_follows_thin_objects_but_not_scribbles(tmp_path, width, background, scale):
    mask = np.full((400, 400), background, np.uint8)
    mask[100 : 100 + width], mask[300:303] = 1, 0
    save(tmp_path / "images/a.png", np.zeros((400, 400, 3), np.uint8))
    save(tmp_path / "masks/a.png", mask)
    assert scanned(tmp_path, working_size=100, ignore_values=[255]).spec.scale == scale
    assert scanned(tmp_path, working_size=100, ignore_values=[255], min_width=0).spec.scale == 0.25
