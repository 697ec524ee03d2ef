"""Annotation formats, class tables and image formats, as their tools and users write them."""

import base64
import io

import imagecodecs
import numpy as np
import pillow_heif
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image
from pycocotools import mask as coco_mask

from semiseg.datasets.classes import read_class_table
from semiseg.io.images import read_image
from semiseg.labeling import brush
from semiseg.labeling.coco import RunLengths
from tests.datasets.trees import box, check, examine, load, masks_of, photo, write
from tests.miniatures import save

WALL, WINDOW = (4, 4, 60, 44), (10, 10, 22, 22)
FACADE = box(*WALL) + box(*WINDOW)


def corners(left, top, right, bottom):
    return [left, top, right, top, right, bottom, left, bottom]


def write_coco(root, segmentations, file_name="a.jpg"):
    save(root / "a.jpg", photo(0))
    annotations = [{"image_id": 1, "category_id": kind, "segmentation": each} for kind, each in segmentations]
    images = [{"id": 1, "file_name": file_name, "width": 64, "height": 48}]
    categories = [{"id": 1, "name": "wall"}, {"id": 2, "name": "window"}]
    write(root / "annotations.json", {"images": images, "annotations": annotations, "categories": categories})


def write_cvat(root, shapes):
    save(root / "a.jpg", photo(0))
    write(
        root / "annotations.xml",
        f'<annotations><image name="a.jpg" width="64" height="48">{shapes}</image></annotations>',
    )


def test_in_coco_the_smaller_shape_is_on_top(tmp_path):
    write_coco(tmp_path, [(2, [corners(*WINDOW)]), (1, [corners(*WALL)])])
    assert_array_equal(masks_of(tmp_path)[1]["a.jpg"], FACADE)
    assert check(tmp_path).hidden == {"wall": round(144 / 2240, 4), "window": 0}


def test_cvat_keeps_its_order_and_check_says_what_that_hides(tmp_path):
    template = '<box label="{}" xtl="{}" ytl="{}" xbr="{}" ybr="{}"/>'
    write_cvat(tmp_path, template.format("window", *WINDOW) + template.format("wall", *WALL))
    result = check(tmp_path)
    assert (
        result.hidden == {"wall": 0, "window": 1}
        and "100% of what was drawn as 'window'" in result.problems[-1]
    )


def test_a_short_coco_rle_is_refused(tmp_path):
    counts = coco_mask.encode(np.asfortranarray(box(*WINDOW)[:24, :32]))["counts"].decode()
    write_coco(tmp_path, [(1, {"size": [48, 64], "counts": counts})])
    assert "add up to 768, not 3072" in check(tmp_path).errors[0]


@given(st.integers(0, 999), st.sampled_from([0.001, 0.1, 0.5, 0.999]))
def test_compressed_runs_read_as_pycocotools_wrote_them(seed, share):
    mask = np.random.default_rng(seed).random((90, 70)) < share
    counts = coco_mask.encode(np.asfortranarray(mask.astype(np.uint8)))["counts"].decode()
    assert_array_equal(RunLengths([90, 70], counts).rasterise(70, 90).inside, mask)


@pytest.mark.parametrize(
    ("folder", "names"), [("{kind}/{split}", "[wall, window]"), ("{split}/{kind}", "{1: window, 0: wall}")]
)
def test_yolo_polygons(tmp_path, folder, names):
    lines = [
        " ".join(map(str, [kind, *(np.array(corners(*shape)) / ([64, 48] * 4))]))
        for kind, shape in ((1, WINDOW), (0, WALL))
    ]
    files = [
        ("train", "a", "\r\n".join(lines)),
        ("train", "empty", ""),
        ("val", "a", lines[1] + "\n1 0.5 0.5 1 1"),
    ]
    for seed, (split, name, text) in enumerate(files):
        save(tmp_path / folder.format(kind="images", split=split) / f"{name}.jpg", photo(seed))
        write(tmp_path / folder.format(kind="labels", split=split) / f"{name}.txt", text)
    write(tmp_path / "data.yaml", f"names: {names}")
    classes, masks = masks_of(tmp_path)
    assert classes == ["background", "wall", "window"] and len(load(tmp_path).val) == 1
    assert_array_equal([*masks.values()], [FACADE, 0 * FACADE, np.where(box(*WALL), 1, 255)])
    assert check(tmp_path).unused == {}


def test_yolo_boxes_are_named_and_not_passed(tmp_path):
    save(tmp_path / "images/a.jpg", photo(0))
    write(tmp_path / "labels/a.txt", "0 0.5 0.5 0.2 0.2")
    assert "labels/a.txt" in check(tmp_path).problems[0]


@pytest.mark.parametrize("version", [1, 2, "project"])
def test_via(tmp_path, version):
    save(tmp_path / "a b.jpg", photo(0))
    window = {"name": "rect", "x": 10, "y": 10, "width": 12, "height": 12}
    wall = {"name": "polygon", "all_points_x": corners(*WALL)[::2], "all_points_y": corners(*WALL)[1::2]}
    shapes = [(window, {"window": True}), (wall, "wall"), ({"name": "point", "cx": 1, "cy": 1}, "wall")]
    regions = [
        {"shape_attributes": each, "region_attributes": {"Class": name, "by": "me"}} for each, name in shapes
    ]
    entries = {
        "a b.jpg9": {"filename": "a b.jpg", "regions": dict(enumerate(regions)) if version == 1 else regions}
    }
    write(tmp_path / "via.json", {"_via_img_metadata": entries} if version == "project" else entries)
    assert_array_equal(masks_of(tmp_path)[1]["a b.jpg"], FACADE)
    assert "1 points" in check(tmp_path).problems[0]


@pytest.mark.parametrize("channels", [1, 2])
def test_nnunet(tmp_path, channels):
    for seed, case in enumerate(["imagesTr/case_001", "imagesTs/case_002"]):
        for channel in range(channels):
            save(tmp_path / f"{case}_{channel:04d}.png", photo(seed)[..., channel])
    save(tmp_path / "labelsTr/case_001.png", FACADE + 3 * box(0, 0, 2, 2))
    write(tmp_path / "dataset.json", {"labels": {"background": 0, "wall": 1, "window": 2, "ignore": 3}})
    catalog = load(tmp_path)
    assert (catalog.classes, len(catalog.unlabeled), catalog.unused) == (
        ["background", "wall", "window"],
        1,
        {},
    )
    assert_array_equal(catalog.labeled[0].read_mask(), FACADE + 255 * box(0, 0, 2, 2))
    assert_array_equal(read_image(catalog.labeled[0].file)[..., :channels], photo(0)[..., :channels])


def test_cvat_polylines_are_drawn_and_points_are_named(tmp_path):
    write_cvat(tmp_path, '<polyline label="crack" points="8,20;56,20"/><points label="pit" points="3,3"/>')
    assert_array_equal(masks_of(tmp_path)[1]["a.jpg"], box(8, 19, 57, 22))
    assert "1 points" in check(tmp_path).problems[0]
    classes, masks = masks_of(tmp_path, unpainted="ignore")
    assert [classes[masks["a.jpg"][y, x]] for x, y in ((3, 3), (30, 20))] == ["pit", "crack"]
    assert (masks["a.jpg"] == 255).mean() > 0.9


@pytest.mark.parametrize("kind", ["choices", "keypointlabels"])
def test_a_label_studio_task_without_an_area_is_not_background(tmp_path, kind):
    save(tmp_path / "a.jpg", photo(0))
    result = [{"from_name": "tool", "type": kind, "value": {kind: ["cracked"], "x": 5, "y": 5}}]
    write(tmp_path / "export.json", [{"data": {"image": "a.jpg"}, "annotations": [{"result": result}]}])
    found = check(tmp_path)
    assert (found.labeled, found.unlabeled) == (0, 1) and "without an area" in found.problems[0]
    if kind == "keypointlabels":
        assert masks_of(tmp_path, unpainted="ignore")[1]["a.jpg"][2, 3] == 0


def test_the_magic_wand_in_json_min(tmp_path):
    save(tmp_path / "a.jpg", photo(0))
    region = {"rle": list(brush.encode(box(*WINDOW) > 0)), "original_width": 64, "original_height": 48}
    task = {"image": "a.jpg", "annotation_id": 1, "wand": [region], "labels": [region | {"labels": ["Rust"]}]}
    write(tmp_path / "export.json", [task])
    assert examine(tmp_path).pixels == {"background": 2928, "Rust": 144}


def test_labelme_whose_image_path_names_itself(tmp_path):
    Image.fromarray(photo(0)).save(stream := io.BytesIO(), "JPEG")
    shape = {"label": "crate", "points": [[10, 10], [21, 21]], "shape_type": "rectangle"}
    image = {"imageData": base64.b64encode(stream.getvalue()).decode(), "imageHeight": 48, "imageWidth": 64}
    write(tmp_path / "a.json", {"shapes": [shape], "imagePath": "a.json"} | image)
    assert examine(tmp_path).pixels == {"background": 2928, "crate": 144}


@pytest.mark.parametrize(
    ("name", "text", "values"),
    [
        ("a.csv", "name,b,g,r\nsoil,0,0,0\nroof,0,0,255", [0, -0xFF0000]),
        (
            "a.csv",
            "ID;Class Name;Red;Green;Blue;Note\n1;roof;255;0;0;any, 2 kinds\n0;soil;0;0;0;",
            [0, -0xFF0000],
        ),
        ("a.csv", ",name,r,g,b\n0,soil,0,0,0\n1,roof,255,0,0", [0, -0xFF0000]),
        ("a.csv", 'label,color\nsoil,"(0, 0, 0)"\nroof,#FF0000', [0, -0xFF0000]),
        ("a.txt", "soil,#000000\nroof,#ff0000", [0, -0xFF0000]),
        ("a.txt", "#000000,soil\n#ff0000,roof", [0, -0xFF0000]),
        ("a.txt", "soil,0,0,0,bare\nroof,255,0,0,tiled", [0, -0xFF0000]),
        ("a.csv", "Class,Description\nsoil,bare\nroof,of 2 kinds", []),
        ("a.csv", "label,name\n5,roof\n0,soil", [0, 5]),
        ("a.csv", 'sep=;\nOur classes\n\nClass;Note\nsoil;"two\nlines"\nroof;', []),
        ("a.csv", "id,name\n0.0,soil\n1.0E+00,roof", [0, 1]),
        ("a.txt", "name\nsoil\nroof", []),
        ("a.json", '{"roof": 1, "soil": 0}', [0, 1]),
        ("a.json", '{"classes": ["soil", "roof"]}', []),
    ],
)
def test_class_tables_with_headers_and_more_columns(tmp_path, name, text, values):
    write(tmp_path / name, text)
    table = read_class_table(tmp_path / name)
    assert (table.names, table.values) == (["soil", "roof"], values)


def test_heic_avif_and_jpeg_2000_are_read(tmp_path):
    image = np.dstack([FACADE * 100, FACADE * 50, 200 - FACADE * 80]).astype(np.uint8)
    pillow_heif.from_pillow(Image.fromarray(image)).save(tmp_path / "a.HEIC", quality=95)
    for name in ("b.avif", "c.jp2"):
        save(tmp_path / name, image)
    for name in load(tmp_path).unlabeled:
        assert np.abs(read_image(tmp_path / name) - image.astype(int)).mean() < 4
    assert len(load(tmp_path).unlabeled) == 3
    deep = image.astype(np.uint16) * 257 + 1
    (tmp_path / "d.jp2").write_bytes(imagecodecs.jpeg2k_encode(deep, codecformat="jp2"))
    assert_array_equal(read_image(tmp_path / "d.jp2"), deep)


@pytest.mark.parametrize("fault", ["null name", "deep"])
def test_a_malformed_export_is_one_message(tmp_path, refused, fault):
    write_coco(tmp_path, [(1, [corners(*WALL)])], file_name=None)
    if fault == "deep":
        write(tmp_path / "annotations.json", "[" * 100_000 + '"segmentation","image_id","category_id"')
    assert "annotations.json" in refused("check", "--data.root", tmp_path)
