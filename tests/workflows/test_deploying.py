"""Using a model where the images are: other resolutions, maps, polygons, ONNX, students and later fits."""

import csv
import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
import rasterio
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pycocotools import mask as coco_mask

import semiseg
from semiseg.inference import mosaics, polygons
from semiseg.io.images import read_image
from semiseg.io.pictures import write_mask
from tests import tiny
from tests.datasets.trees import box, check
from tests.miniatures import save

GRID = {"crs": "EPSG:32633", "transform": rasterio.Affine(10, 0, 500_000, 0, -10, 4_600_000)}
# Those that the support tables of both TensorRT 10 and OpenVINO list.
PORTABLE = """Abs Add ArgMax Cast Clip Concat Conv Div Erf Gather Gelu Gemm LayerNormalization Less MatMul Mul
Neg Pad Pow ReduceSum Relu Reshape Resize Round Slice Softmax Split Squeeze Sub Transpose Unsqueeze Where"""


@pytest.fixture
def best(trained):
    return trained / "checkpoints/best.ckpt"


@pytest.fixture
def image(scenes):
    return read_image(scenes / "images/val/val_0001.png")


def test_a_photo_at_three_times_the_resolution_gives_the_same_mask(tmp_path, best, image):
    save(tmp_path / "in/large.png", image.repeat(3, 0).repeat(3, 1))
    expected, agreement = semiseg.Model(best)(image), {}
    for resolution in ("auto", "keep"):
        (mask,) = semiseg.predict(
            best, tmp_path / "in", tmp_path / resolution, resolution=resolution
        ).masks.values()
        agreement[resolution] = (np.array(Image.open(mask))[1::3, 1::3] == expected).mean()
    assert agreement["auto"] > 0.97 > agreement["keep"]


def test_a_large_image_of_another_shape_needs_the_flag(tmp_path, best, image, refused):
    save(tmp_path / "in/mosaic.png", np.tile(image, (4, 2, 1)))
    command = ["predict", "--ckpt_path", best, "--input", tmp_path / "in", "--output", tmp_path / "out"]
    assert "--resolution keep" in refused(*command) and not (tmp_path / "out").exists()
    tiny.run(*command, "--resolution=keep")
    assert Image.open(tmp_path / "out/mosaic.png").size == (256, 384)


def test_a_geotiff_past_the_pixel_limit_gives_a_geotiff_on_its_grid(tmp_path, best, image, monkeypatch):
    mosaic = np.tile(image, (2, 10, 1)).clip(1)
    mosaic[:, :9] = 0
    (tmp_path / "in").mkdir()
    with rasterio.open(
        tmp_path / "in/map.tif", "w", height=192, width=1280, count=3, dtype="uint8", nodata=0, **GRID
    ) as file:
        file.write(mosaic.transpose(2, 0, 1))
    whole = semiseg.Model(best, resolution="keep")(tmp_path / "in/map.tif")
    monkeypatch.setenv("SEMISEG_MAX_PIXELS", "100000")
    for _ in range(2):
        result = semiseg.predict(
            best, tmp_path / "in", tmp_path / "out", format="geojson", overlays=True, confidence=True
        )
    assert [*result.masks.values()] == [tmp_path / "out/map.tif"]
    with rasterio.open(tmp_path / "out/map.tif") as file:
        labels = file.read(1)
        assert (file.crs, file.transform, file.nodata) == (GRID["crs"], GRID["transform"], 255)
    assert (labels[:, :9] == 255).all() and (labels == whole).mean() > 0.95

    rows = list(csv.DictReader((tmp_path / "out/class_areas.csv").open(encoding="utf-8-sig")))
    assert [float(row["square_metres"]) for row in rows] == [
        100 * (labels == index).sum() for index in range(5)
    ]
    longitude, latitude = tiny.read(tmp_path / "out/map.predicted.geojson")["features"][0]["geometry"][
        "coordinates"
    ][0][0]
    assert (longitude, latitude) == pytest.approx((15.07, 41.54), abs=0.1)
    monkeypatch.delenv("SEMISEG_MAX_PIXELS")
    shutil.copytree(tmp_path / "out", tmp_path / "in/masks", ignore=shutil.ignore_patterns(".*"))
    assert (check(tmp_path / "in").labeled, check(tmp_path / "in").unlabeled) == (0, 1)


@given(st.tuples(st.integers(1, 3000), st.integers(1, 3000)), st.floats(200, 2000), st.floats(0, 150))
def test_a_mosaics_windows_have_one_shape_and_keep_each_pixel_once(size, side, margin):
    times_kept, shapes = np.zeros(size, np.uint8), set()
    for kept, read in mosaics._windows(size, side, margin):
        times_kept[kept.toslices()] += 1
        shapes.add((read.height, read.width))
        for (start, stop), (first, last), length in zip(kept.toranges(), read.toranges(), size, strict=True):
            assert 0 <= first <= max(0, start - round(margin))
            assert min(length, stop + round(margin)) <= last <= length
    assert (times_kept == 1).all() and len(shapes) == 1


def test_the_strips_of_a_row_of_windows_stay_decoded(tmp_path):
    tifffile.imwrite(tmp_path / "strips.tif", np.zeros((8, 8, 3), np.uint8))
    with mosaics.open_raster(tmp_path / "strips.tif"):
        assert rasterio.env.get_gdal_config("GDAL_CACHEMAX") >= 1024 * 50_000 * 3


def test_coco_polygons_fill_to_the_mask_and_are_no_labels(tmp_path):
    mask = box(4, 4, 60, 44) - box(10, 10, 20, 20) + box(30, 12, 41, 31) - box(50, 30, 51, 31)
    write_mask(tmp_path / "mask.png", mask)
    save(tmp_path / "data/a.jpg", np.zeros((48, 64, 3), np.uint8))
    polygons.write_coco(
        path := tmp_path / "data/out.json", {"a.jpg": tmp_path / "mask.png"}, ["background", "wall", "door"]
    )
    for annotation in tiny.read(path)["annotations"]:
        (rle,) = coco_mask.frPyObjects(annotation["segmentation"], 48, 64)
        expected = mask == annotation["category_id"]
        assert (coco_mask.decode(rle) == expected).all() and annotation["area"] == expected.sum()
    assert len(tiny.read(path)["annotations"]) == 2 and check(tmp_path / "data").labeled == 0


def test_a_fixed_size_export_is_portable_and_agrees_with_predict_on_nan(tmp_path, scenes, image):
    root = shutil.copytree(scenes, tmp_path / "data")
    for path in [*root.glob("images/*/*.png")]:
        tifffile.imwrite(path.with_suffix(".tif"), read_image(path) / np.float32(255), photometric="rgb")
        path.unlink()
    tiny.fit(
        tmp_path / "run",
        "Cached",
        root,
        {"ema_decay": 0.5, "lr": 1e-2},
        {"working_size": 80},
        {"max_steps": 30},
    )
    best, deep = tmp_path / "run/checkpoints/best.ckpt", image / np.float32(255)
    deep[40, 40] = np.nan
    path = semiseg.export(best, tmp_path / "model.onnx", size=(96, 128))
    labels, probabilities = onnxruntime.InferenceSession(path).run(None, {"image": deep[None]})
    assert (labels[0] == semiseg.Model(best)(deep)).mean() > 0.98 and np.isfinite(probabilities).all()
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    assert {node.op_type for node in graph.node} - set(PORTABLE.split()) == set()
    assert not any(each.name == "antialias" and each.i for node in graph.node for each in node.attribute)
    full_size = {
        each.name
        for each in (*graph.value_info, *graph.output)
        if [d.dim_value for d in each.type.tensor_type.shape.dim][-2:] == [96, 128]
    }
    assert full_size and not full_size & {node.output[0] for node in graph.node if node.op_type == "Softmax"}


def test_a_fit_starts_from_a_model_whose_classes_are_fewer_and_in_another_order(
    tmp_path, scenes, best, refused
):
    classes = ["house", "Sky", "boat", "pond", "field"]
    options = tiny.config(
        tmp_path / "run", "FixMatch", scenes, {"lr": 0}, {"classes": classes}, {"max_steps": 1}
    )
    tiny.run("fit", *options, "--init_from", best)
    before = torch.load(best)["state_dict"]["teachers.transformer.classifier.weight"]
    after = tiny.weights(tmp_path / "run")["teachers.model.classifier.weight"]
    assert torch.equal(after[[0, 1, 3, 4]], before[[4, 0, 2, 1]]) and not torch.equal(after[2], before[3])
    assert "fits no network" in refused(
        "fit", *tiny.config(tmp_path / "other", "UniMatchV2", scenes), "--init_from", best
    )


def test_a_student_learns_the_teachers_labels_of_the_pool_and_resumes(
    tmp_path, scenes, best, capsys, refused
):
    student = [
        "--model.network.encoder=test_convnext",
        "--model.network.weights=false",
        "--data.working_size=null",
        "--model.ema_decay=0.5",
    ]
    small = [
        "--data.crop_size=64",
        "--data.batch_size=4",
        "--trainer.max_steps=40",
        "--trainer.val_check_interval=1.0",
    ]
    command = ["distill", "--ckpt_path", best, "--run_dir", tmp_path / "run", *student, *small]
    tiny.run(*command, "--trainer.max_time={microseconds: 1}")
    assert "student's run" in refused("fit", "--config", tmp_path / "run/config.yaml")
    labels = [*tmp_path.glob("run/teacher_labels/*/*.png")]
    for path in labels:  # Only a student that learns from these can come to see nothing but houses.
        write_mask(path, np.full((96, 128), 4, np.uint8))
    tiny.run(*command)
    assert len(labels) == 12 == tiny.read(tmp_path / "run/metrics.json")["images/unlabeled_used"]
    model = semiseg.Model(tmp_path / "run/checkpoints/last.ckpt")
    assert (model(scenes / "images/train/train_0009.png") == 4).mean() > 0.5
    comparison = tiny.read(tmp_path / "run/distillation.json")
    assert comparison["teacher"]["miou"] == pytest.approx(
        tiny.read(best.parents[1] / "metrics.json")["test/miou"], abs=0.01
    )
    assert "ms an image" in capsys.readouterr().out
