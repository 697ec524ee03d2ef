import base64
import pickle
import shutil
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from pycocotools import mask as coco_mask

from semiseg.errors import UserError
from semiseg.io import archives
from semiseg.labeling import brush
from semiseg.labeling.reader import read_export

SQUARE = [2, 3, 12, 3, 12, 8, 2, 8]


def coco(segmentations, names=("a.jpg",), size=(30, 20)):
    return {
        "images": [
            {"id": i, "file_name": n, "width": size[0], "height": size[1]} for i, n in enumerate(names)
        ],
        "categories": [{"id": 7, "name": "cat"}],
        "annotations": [{"image_id": 0, "category_id": 7, "segmentation": s} for s in segmentations],
    }


def region(kind, label, **value):
    value[kind] = [label]
    return {"type": kind, "from_name": "x", "original_width": 30, "original_height": 20, "value": value}


def task(image, *results, **annotation):
    return {
        "data": {"image": image},
        "annotations": [{"result": results, "was_cancelled": False, **annotation}],
    }


def cvat_masks(folder, labelmap, masks):
    for name, mask in masks.items():
        (folder / "SegmentationClass" / name).parent.mkdir(parents=True, exist_ok=True)
        (Image.fromarray(mask) if isinstance(mask, np.ndarray) else mask).save(
            folder / "SegmentationClass" / name
        )
    (folder / "labelmap.txt").write_text("\r\n\r\n".join(labelmap), encoding="utf-8-sig")


def only_mask(path, **options):
    (image,) = read_export(path, **options).images
    return pickle.loads(pickle.dumps(image)).render()


@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_brush_round_trip(mask):
    assert (brush.decode_alpha(bytes(brush.encode(mask)), mask.shape[1], mask.shape[0]) == 255 * mask).all()


@pytest.mark.parametrize(
    ("mask", "rle"),  # as label-studio-sdk 2.1.2 encodes them
    [
        (np.zeros((3, 5)), [0, 0, 0, 60, 57, 27, 254, 59, 0, 0]),
        (np.ones((3, 5)), [0, 0, 0, 60, 57, 27, 254, 59, 255, 0]),
        (np.tri(3, 5), [0, 0, 0, 60, 57, 27, 252, 127, 247, 192, 39, 255, 182, 1, 111, 254, 112, 0]),
    ],
)
def test_brush_agrees_with_the_vendor(mask, rle):
    assert (brush.decode_alpha(bytes(rle), 5, 3) == 255 * mask).all()
    assert bytes(brush.encode(mask > 0)).rstrip(b"\0") == bytes(rle).rstrip(b"\0")


def test_coco_encodings_agree(project):
    project.image("images/a.jpg")
    expected = np.zeros((20, 30), np.uint8, order="F")
    expected[3:8, 2:12] = 1
    compressed = {"size": [20, 30], "counts": coco_mask.encode(expected)["counts"].decode()}
    plain = {"size": [20, 30], "counts": [43, *[5, 15] * 9, 5, 372]}
    for segmentation in ([SQUARE], compressed, plain):
        project.json("annotations/instances_val2017.json", coco([segmentation]))
        assert (only_mask(project.root) == expected).all()
    assert (only_mask(project.root, unpainted="ignore") == np.where(expected, 0, 255)).all()
    (image,) = read_export(project.root).images
    assert (image.split, image.image) == ("val", project.root / "images/a.jpg")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_polygons_match_pycocotools_over_the_edges(project):
    polygons = np.random.default_rng(0).uniform(-10, 40, (30, 8)).tolist()
    for polygon in polygons:
        expected = coco_mask.decode(coco_mask.frPyObjects([polygon], 20, 30))[..., 0]
        assert (only_mask(project.json("x.json", coco([[polygon]]))) != expected).sum() <= 2


def test_images_nobody_drew_on_are_unlabelled(project):
    path = project.json("x.json", coco([[SQUARE]], names=["a.jpg", "b.jpg"]))
    assert [image.name for image in read_export(path).images] == ["a.jpg"]
    assert len(read_export(path, keep_blank=True).images) == 2


@pytest.mark.parametrize("stored", [True, False])
def test_annotation_turns_with_a_sideways_photo(project, stored):
    project.image("a.jpg", orientation=6)
    mask = only_mask(project.json("x.json", coco([[SQUARE]], size=(20, 30) if stored else (30, 20))))
    assert mask.shape == (20, 30)
    assert (mask[2:12, 22:27] if stored else mask[3:8, 2:12]).sum() == mask.sum() == 50


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (coco([[SQUARE]], size=(60, 40)), "60x40"),
        (coco([[SQUARE]], size=(10**6, 10**6)), "limit"),
        (coco([[[0, 0, 1e12, 0, 5, 5]]]), "coordinate"),
        (coco([{"size": [20, 30], "counts": [5, 5]}]), "add up"),
        ({**coco([[SQUARE]]), "categories": []}, "category 7"),
        ([task("a.jpg", region("brushlabels", "cat", rle=[0, 0, 9, 96, 57]))], "cut short"),
    ],
)
def test_bad_annotations_name_their_file(project, content, message):
    project.image("a.jpg")
    with pytest.raises(UserError, match=rf"x\.json.*{message}"):
        only_mask(project.json("x.json", content))


def test_cvat_xml_offsets_and_layers(project):
    project.image("a.jpg")
    (project.root / "annotations.xml").write_text(
        """<annotations><meta><task><labels><label><name>dog</name></label><label><name>cat</name></label>
        </labels></task></meta><image name="a.jpg" width="30" height="20" subset="Train">
        <mask label="cat" rle="1, 3, 2" left="10" top="5" width="3" height="2" z_order="1"/>
        <polygon label="dog" points="8,4;14,4;14,8;8,8" z_order="0"/><tag label="dog"/>
        <box label="dog" xtl="20" ytl="10" xbr="26" ybr="12" rotation="90"/></image></annotations>"""
    )
    expected = np.zeros((20, 30))
    expected[4:8, 8:14] = expected[8:14, 22:24] = 1
    expected[5, 11:13] = expected[6, 10] = 2
    assert (only_mask(project.root) == expected).all()


@pytest.mark.parametrize("mode", ["RGB", "P", "L"])
def test_cvat_masks_in_any_mode_and_zipped(project, ring, mode):
    colours = Image.fromarray(np.array([[0, 0, 0], [9, 80, 7]], np.uint8)[ring])
    picture = {"RGB": colours, "P": colours.quantize(2), "L": ring}[mode]
    export = project.folder / "export"
    masks = {"a/1.png": picture, "1.png": picture, "b/1.png": 0 * ring}
    cvat_masks(export, ["# comment", "background:0,0,0::", "고양이 1:9,80,7::"], masks)
    files = [project.image(name) for name in ("x/1.JPG", "x/a/1.jpg", "x/b/1.jpg")]
    read = read_export(project.folder / shutil.make_archive(export, "zip", export), project.root)
    assert read.classes == ["background", "고양이 1"]
    assert [image.image for image in read.images] == files[:2]
    assert all((image.render() == ring).all() for image in read.images)


def test_cvat_backgrounds_and_unknown_colours(project):
    labelmap = ["Background:5,5,200::", "background:0,0,0::", "cat:200,0,0::"]
    mask = np.array([[[0, 0, 0], [5, 5, 200], [200, 0, 0]]], np.uint8)
    cvat_masks(project.root, labelmap, {"a.png": mask})
    assert only_mask(project.root).tolist() == [[0, 0, 1]]
    assert only_mask(project.root, unpainted="ignore").tolist() == [[255, 0, 1]]
    mask[0, :2] = 1, 2, 3
    cvat_masks(project.root, labelmap, {"a.png": mask})
    with pytest.raises(UserError, match=r'a\.png.*"#010203" on 2 pixels'):
        only_mask(project.root)


def test_white_in_cvat_masks_must_be_declared(project):
    masks = {"a.png": np.array([[0, 1, 255]], np.uint8)}
    cvat_masks(project.root, ["background:0,0,0::", "cat:200,0,0::"], masks)
    with pytest.raises(UserError, match="255 on 1 pixels"):
        only_mask(project.root)
    cvat_masks(project.root, ["background:0,0,0::", "cat:200,0,0::", "__ignore__:255,255,255::"], masks)
    assert only_mask(project.root).tolist() == [[0, 1, 255]]


def test_images_inside_exports(project):
    original = project.image("own/a.jpg")
    with zipfile.ZipFile(project.folder / "x.zip", "w") as archive:
        archive.write(original, "train/a.jpg")
        archive.write(project.json("x.json", coco([[SQUARE]])), "train/_annotations.coco.json")
    assert read_export(project.folder / "x.zip", project.root).images[0].image == original
    data = base64.b64encode(original.read_bytes()).decode()
    alone = {"shapes": [], "imagePath": "b.jpg", "imageData": data, "imageHeight": 20, "imageWidth": 30}
    assert read_export(project.json("b.json", alone)).images[0].image.read_bytes() == original.read_bytes()


def test_later_label_studio_regions_cover_earlier_ones(project, ring):
    painted = region("brushlabels", "cat", rle=brush.encode(ring > 0))
    left = region("polygonlabels", "dog", points=[[0, 0], [50, 0], [50, 100], [0, 100]])
    dog = 2 * (np.arange(30) < 15)
    assert (only_mask(project.json("x.json", [task("a.jpg", left, painted)])) == np.where(ring, 1, dog)).all()
    assert (only_mask(project.json("x.json", [task("a.jpg", painted, left)])) == np.where(dog, 2, ring)).all()
    minimal = [{"image": "a.jpg", "annotation_id": 1, "tag": [{**painted, **painted["value"]}]}]
    assert (only_mask(project.json("x.json", minimal)) == ring).all()


def test_label_studio_addresses(project):
    addresses = {
        "/data/local-files/?d=set/a/1.jpg": "a/1.jpg",
        "s3://bucket/b/1.jpg": "b/1.jpg",
        "/data/upload/3/0a1b2c3d-my_photo_1.jpg": "b/my photo (1).jpg",
        "/data/local-files/?d=a/c%2B%2B%20%C3%A9.jpg": "a/c++ é.jpg",
        "/data/local-files/?d=c/2.jpg": None,
    }
    expected = [name and project.image(name) for name in addresses.values()]
    project.image("a/2.jpg")
    project.json("x.json", [*map(task, addresses), task("skipped.jpg", was_cancelled=True)])
    export = read_export(project.root)
    assert [image.image for image in export.images] == expected
    assert export.skipped == ["skipped.jpg"]
    assert export.images[0].render().shape == (20, 30)
    with pytest.raises(UserError, match=r"could be .*a/1\.jpg or .*b/1\.jpg"):
        read_export(project.json("x.json", [task("/data/upload/3/0a1b2c3d-1.jpg")]))


def test_labelme_pairs_in_split_folders(project):
    shapes = [{"label": "cat", "shape_type": "rectangle", "points": [[11, 7], [2, 3]]}]
    for split in ("train", "valid"):
        project.image(f"{split}/test 1.jpg")
        project.json(f"{split}/test 1.json", {"shapes": shapes, "imagePath": "..\\old\\name.jpg"})
    images = read_export(project.root).images
    assert [(image.split, image.render().sum()) for image in images] == [("train", 50), ("val", 50)]


def test_two_annotations_of_one_image_must_agree(project):
    project.image("a.jpg")
    project.json("1.json", coco([[SQUARE]]))
    project.json("2.json", coco([[SQUARE]]))
    (image,) = read_export(project.root).images
    changed = project.json("2.json", coco([[SQUARE[2:]]]))
    assert read_export(changed).images[0].name_and_version() != image.name_and_version()
    with pytest.raises(UserError, match="two different annotations"):
        read_export(project.root)


def test_other_files_are_no_export(project):
    project.json("meta.json", {"annotations": []})
    project.json("boxes.json", coco([[]]))
    project.json(".hidden/x.json", coco([[SQUARE]]))
    project.json("run/x.json", coco([[SQUARE]]))
    (project.root / "run/.semiseg-run").touch()
    (project.root / "broken.zip").touch()
    assert read_export(project.root) is None


@pytest.mark.parametrize("member", ["../x", "a/../../x", "..\\x", "/x", "C:\\x", "large"])
def test_archive_limits(tmp_path, monkeypatch, member):
    monkeypatch.setattr(archives, "MAX_BYTES", 100)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(member, "x" * (101 if member == "large" else 1))
    with pytest.raises(UserError, match="limit" if member == "large" else "outside"):
        read_export(tmp_path / "a.zip")


@pytest.mark.real_data
@pytest.mark.parametrize(
    ("folder", "count", "expected"),
    [
        ("cvat_mask_fox", 6, {"background": 1135541, "fox": 437323}),
        ("labelstudio_brush_tendon", 10, {"fascicle": 417427}),
        (
            "coco_rle_panopticapi",
            2,
            {"person": 85111, "horse": 31728, "sports ball": 175, "background": 9901},
        ),
        ("coco_poly_roboflow_nano", 4, {"Cube": 90871, "Octahedron": 55788, "Sphere": 64196}),
        ("labelme_primitives", 1, {"rectangle": 25857, "circle": 8144, "octagon": 7275, "line": 514}),
    ],
)
def test_real_exports(shared, folder, count, expected):
    export = read_export(shared / "data/formats" / folder)
    assert len({image.image for image in export.images} - {None}) == count
    pixels = sum(np.bincount(image.render().ravel(), minlength=256) for image in export.images)
    assert {name: pixels[export.classes.index(name)] for name in expected} == expected


@pytest.mark.real_data
def test_real_labelme_matches_its_own_masks(shared):
    images = read_export(shared / "data/formats/labelme_semantic").images
    assert len(images) == 3
    for image in images:
        reference = Image.open(shared / f"data/formats/voc_labelme/SegmentationClass/{image.image.stem}.png")
        assert (image.render() != np.array(reference)).mean() < 1e-4
