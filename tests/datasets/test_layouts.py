import json
import unicodedata
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from semiseg.datasets.classes import read_class_table
from semiseg.datasets.pairing import scan
from semiseg.errors import UserError
from tests.datasets.trees import add, examine, load, ordinary, paths
from tests.miniatures import save


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Images/{}.JPG", "Labels/{}.PNG"),
        ("train/images/{}.png", "train/masks/{}.png"),
        ("img_dir/train/{}.jpg", "ann_dir/train/{}.png"),
        ("train_images/{}.jpg", "train_masks/{}_mask.gif"),
        ("train/{}.png", "train_labels/{}_L.png"),
        ("images/{}/1.jpg", "masks/{}/1.png"),
        ("{}/images/1.jpg", "{}/masks/1.png"),
        ("{}/image.png", "{}/mask.png"),
        ("scans/{}.tif", "Ground Truth/{}.tif"),
        ("images/img_{}.png", "masks/mask_{}.png"),
        ("images/seg_{}.png", "masks/seg_{}.png"),
        ("images/{}.jpg", "masks/{}.jpg.png"),
        ("{}.jpg", "masks/{}.png"),
        ("{}.jpg", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("{}_sat.jpg", "{}_mask.png"),
        ("face_masks/{}.jpg", "face_masks/{}.png"),
        ("segmentation/{}.png", "segmentation/{}_mask.png"),
        ("segmentation/images/{}.png", "segmentation/masks/{}.png"),
        ("사진 모음/{}.jpg", "사진 모음/{}.png"),
    ],
)
def test_images_pair_with_their_masks(tmp_path, image, mask):
    pairs = {image.format(name): mask.format(name) for name in "12"}
    for name in (*pairs, *pairs.values(), image.format("3"), ".DS_Store"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    layout = scan(tmp_path)
    assert (layout.masks, layout.images - pairs.keys()) == (pairs, {image.format("3")})
    assert not layout.ambiguous and not layout.orphans


def test_a_namesake_elsewhere_takes_no_mask(tmp_path):
    ordinary(tmp_path, 1)
    add(tmp_path, "more/0.png", seed=5)
    catalog = load(tmp_path)
    assert (paths(catalog.labeled), catalog.unlabeled) == (["images/0.png"], ["more/0.png"])


def test_a_mask_that_fits_two_images_stops(tmp_path):
    add(tmp_path, "day/1.jpg", "masks/1.png")
    add(tmp_path, "night/1.jpg")
    with pytest.raises(UserError, match="which mask belongs"):
        load(tmp_path)


def test_split_folders(tmp_path):
    for seed, split in enumerate(("train", "valid", "test")):
        add(tmp_path, f"{split}/1.jpg", f"{split}/1_mask.png", seed)
        add(tmp_path, f"{split}/2.jpg", seed=seed + 5)
    catalog = load(tmp_path)
    assert paths(catalog.labeled + catalog.val + catalog.test) == ["train/1.jpg", "valid/1.jpg", "test/1.jpg"]
    assert catalog.unlabeled == ["train/2.jpg"]


def test_folders_as_settings_inside_and_outside_the_root(tmp_path):
    ordinary(tmp_path / "root", 2)
    add(tmp_path, "elsewhere/images/a.jpg", "elsewhere/masks/a.png", 7)
    add(tmp_path, "pool/b.jpg", seed=8)
    catalog = load(tmp_path / "root", labeled="masks", val=str(tmp_path / "elsewhere"), unlabeled="../pool")
    assert paths(catalog.labeled + catalog.val) == [
        "images/0.png",
        "images/1.png",
        "../elsewhere/images/a.jpg",
    ]
    assert catalog.unlabeled == ["../pool/b.jpg"]


@pytest.fixture(scope="module")
def awkward(tmp_path_factory):
    root = tmp_path_factory.mktemp("awkward")
    for seed, name in enumerate(("a b", "사진, 1", "c")):
        add(root, f"my photos/{name}.JPG", f"drawn/{name}.png", seed)
    return root


@given(
    gap=st.sampled_from([" ", "\t", ",", ";", "  ", " , "]),
    end=st.sampled_from(["\n", "\r\n", "\r", " \n\n"]),
    top=st.sampled_from(["", "\ufeff", "image,mask\n", "# a note\n"]),
    quote=st.sampled_from(["", '"']),
    start=st.sampled_from(["", "./", "/home/me/data/", "C:/data/"]),
    respell=st.sampled_from(
        [str, str.lower, lambda p: p.replace("/", "\\"), lambda p: unicodedata.normalize("NFD", p)]
    ),
)
def test_list_files_however_they_are_saved(awkward, gap, end, top, quote, start, respell):
    pairs = [(f"my photos/{name}.JPG", f"drawn/{name}.png") for name in ("a b", "사진, 1")]
    lines = [gap.join(quote + respell(start + path) + quote for path in pair) + end for pair in pairs]
    (awkward / "list.txt").write_bytes((top + "".join(lines)).encode())
    catalog = load(awkward, labeled="list.txt", val_fraction=0)
    assert [(s.path, s.label) for s in catalog.labeled] == [(image, awkward / mask) for image, mask in pairs]
    assert catalog.unlabeled == ["my photos/c.JPG"]


def test_every_mistake_in_lists_is_named(tmp_path):
    ordinary(tmp_path, 3)
    (tmp_path / "l.txt").write_text("0\nimages/gone.png\nimages/1.png masks/gone.png\n2\n")
    (tmp_path / "v.txt").write_text("2\n")
    with pytest.raises(UserError) as error:
        load(tmp_path, labeled="l.txt", val="v.txt")
    for part in ("images/gone.png (line 2)", "masks/gone.png is missing", "val set: images/2.png"):
        assert part in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffsky\r\n\r\n하늘 2b \r\n",
        "__ignore__\nsky\n하늘 2b",
        '"sky",\n"하늘 2b",\n,\n',
        "Pixel Value, Class\n1, 하늘 2b\n0, sky",
        "0\tsky\n1\t하늘 2b",
        "sky;0\n하늘 2b;1",
        "name,r,g,b\nsky,0,0,0\n하늘 2b,9,8,7",
        "# label:color_rgb:parts:actions\nsky:0,0,0::\n하늘 2b:9,8,7::",
    ],
)
def test_class_files_however_they_are_saved(tmp_path, text):
    (tmp_path / "classes.txt").write_bytes(text.encode())
    assert read_class_table(tmp_path / "classes.txt").names == ["sky", "하늘 2b"]


def test_a_damaged_class_table_is_not_taken_for_names(tmp_path):
    (tmp_path / "classes.txt").write_text("0,sky\nn/a,road\n2,car\n")
    with pytest.raises(UserError, match="line 2: 'n/a,road'"):
        read_class_table(tmp_path / "classes.txt")
    (tmp_path / "classes.txt").write_text("person, rider\n2 wheeler\n3 wheeler\ncar\n")
    assert read_class_table(tmp_path / "classes.txt").names == [
        "person, rider",
        "2 wheeler",
        "3 wheeler",
        "car",
    ]


def test_names_without_folders_and_a_lost_validation_mask(tmp_path):
    ordinary(tmp_path, 3)
    add(tmp_path, "images/deeper/1.png", seed=9)
    (tmp_path / "train.txt").write_text("0.png 0.png\n1\n")
    (tmp_path / "val.txt").write_text("images/2.png masks/2.png\n")
    assert paths(load(tmp_path).labeled) == ["images/0.png", "images/1.png"]
    (tmp_path / "masks/2.png").unlink()
    with pytest.raises(UserError, match=r"masks/2\.png is missing"):
        load(tmp_path)


def test_a_header_gives_the_order_of_columns(tmp_path):
    ordinary(tmp_path, 2)
    (tmp_path / "list.csv").write_text("mask_path,image_path,note\nmasks/1.png,images/1.png,good\n")
    assert paths(load(tmp_path, labeled="list.csv").labeled) == ["images/1.png"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"labeled": "nowhere.txt"}, "--data.labeled: there is no"),
        ({"classes": "nowhere.txt"}, "--data.classes: there is no"),
        ({"classes": ["a", "A"]}, "repeats a class"),
        ({"labeled_fraction": 8}, "labeled_fraction is 8"),
        ({"val_fraction": 1}, "val_fraction is 1"),
        ({"class_map": {"cat": "pet"}}, "class_map names cat"),
        ({"mask_values": ["reddish"]}, "reddish"),
        ({"dataset": "voc"}, "no JPEGImages"),
    ],
)
def test_bad_settings_are_named(tmp_path, settings, message):
    ordinary(tmp_path, 2)
    with pytest.raises(UserError, match=message):
        load(tmp_path, **settings)


def coco_file(path, image):
    shape = {"id": 1, "image_id": 1, "category_id": 4, "segmentation": [[0, 0, 10, 0, 10, 10, 0, 10]]}
    images = [{"id": 1, "file_name": image, "height": 48, "width": 64}]
    path.write_text(
        json.dumps({"images": images, "annotations": [shape], "categories": [{"id": 4, "name": "Cat"}]})
    )


def test_masks_and_an_export_are_joined_by_class_name(tmp_path):
    ordinary(tmp_path, 1, pool=2)
    coco_file(tmp_path / "more.json", "1.png")
    with pytest.raises(UserError, match="both mask files"):
        load(tmp_path)
    assert paths(load(tmp_path, labeled="more.json").labeled) == ["images/1.png"]
    catalog = load(tmp_path, classes=["background", "dog", "cat"], val_fraction=0)
    assert [(sample.read_mask() == 2).sum() for sample in catalog.labeled] == [128, 100]
    assert catalog.unlabeled == ["images/2.png"]


def test_a_cvat_zip_can_be_the_root(tmp_path):
    task = tmp_path / "task"
    for seed in range(2):
        mask = add(task, f"JPEGImages/{seed}.jpg", seed=seed)
        colours = np.array([[0, 0, 0], [9, 8, 7]], np.uint8)
        save(task / f"SegmentationClass/{seed}.png", colours[(mask == 1) * seed])
    (task / "labelmap.txt").write_text("background:0,0,0::\ncat:9,8,7::\n")
    (tmp_path / "downloads").mkdir()
    with zipfile.ZipFile(archive := tmp_path / "downloads/task.zip", "w") as file:
        for path in task.rglob("*.*"):
            file.write(path, path.relative_to(task))
    for root in (task, archive):
        assert examine(root).pixels == {"background": 2880, "cat": 192}
        assert len(load(root).unlabeled) == 1
        assert examine(root, keep_blank=True).pixels == {"background": 2880 + 3072, "cat": 192}
        assert examine(root, unpainted="ignore").pixels == {"cat": 192}
