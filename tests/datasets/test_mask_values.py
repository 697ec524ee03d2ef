import shutil

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import semiseg
from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.source import DataSource
from semiseg.errors import UserError
from semiseg.io.pictures import PALETTE
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from tests.datasets.trees import examine, load, ordinary, with_mask
from tests.miniatures import scene

MASK = scene(0)[1]
PLAIN = scene(0, (0, 1, 2, 0))[1]
VOC = np.zeros((256, 3), np.uint8)
VOC[[1, 2, 255]] = (128, 0, 0), (0, 128, 0), (224, 224, 192)
OWN = np.array([(0, 0, 0), (250, 10, 10), (10, 10, 250)], np.uint8)


def palette_image(indices, colours):
    picture = Image.fromarray(indices)
    picture.putpalette(colours.tobytes())
    return picture


def masks_of(root, **settings):
    return [sample.read_mask() for sample in load(root, val_fraction=0, **settings).labeled]


FORMS = {
    "grey": MASK,
    "deep": MASK.astype(np.uint16),
    "grey as RGB": np.dstack([MASK] * 3),
    "palette": palette_image(MASK, VOC),
    "grey palette": Image.fromarray(MASK).convert("P"),
    "VOC colours": VOC[MASK],
    "RGBA": Image.fromarray(VOC[MASK]).convert("RGBA"),
    "our colours": PALETTE[MASK],
}


@pytest.mark.parametrize("classes", [None, ["a", "b", "c"]])
@pytest.mark.parametrize("forms", [*([form] for form in FORMS), ["grey", "palette", "VOC colours"]], ids=str)
def test_a_mask_loads_the_same_however_it_was_saved(tmp_path, forms, classes):
    for number, form in enumerate(forms):
        with_mask(tmp_path, FORMS[form], str(number))
    np.testing.assert_array_equal(masks_of(tmp_path, classes=classes), [MASK] * len(forms))


def test_palettes_made_by_an_optimiser_are_read_by_colour(tmp_path):
    with_mask(tmp_path, palette_image(PLAIN, OWN))
    with_mask(tmp_path, palette_image(2 - PLAIN, OWN[::-1]), "1")
    first, second = masks_of(tmp_path)
    np.testing.assert_array_equal(first, second)
    assert len(np.unique(first)) == 3


@pytest.mark.parametrize("classes", [None, ["crack"], ["background", "crack"]])
@pytest.mark.parametrize("form", ["hard", "soft", "one bit"])
def test_black_and_white_masks_are_two_classes(tmp_path, form, classes):
    mask = (MASK == 1).astype(np.uint8) * 255
    mask = cv2.GaussianBlur(mask, (5, 5), 1) if form == "soft" else mask
    with_mask(tmp_path, mask > 0 if form == "one bit" else mask)
    np.testing.assert_array_equal(masks_of(tmp_path, classes=classes), [mask >= 128])
    assert load(tmp_path, classes=classes).classes == ["background", "crack" if classes else "foreground"]


def test_jpeg_noise_in_a_binary_mask(tmp_path):
    with_mask(tmp_path, mask := (MASK == 1).astype(np.uint8) * 255)
    (tmp_path / "masks/0.png").unlink()
    Image.fromarray(mask).save(tmp_path / "masks/0.jpg")
    np.testing.assert_array_equal(masks_of(tmp_path), [MASK == 1])


def test_an_unsettled_255_stops_and_either_setting_loads(tmp_path):
    with_mask(tmp_path, np.array([0, 128, 255], np.uint8)[PLAIN])
    with pytest.raises(UserError, match=r"--data.mask_values='\[0,128,255\]'"):
        load(tmp_path)
    np.testing.assert_array_equal(masks_of(tmp_path, mask_values=[0, 128, 255]), [PLAIN])
    np.testing.assert_array_equal(masks_of(tmp_path, classes=["a", "b", "c"]), [PLAIN])
    np.testing.assert_array_equal(masks_of(tmp_path, ignore_values=[255]), [np.where(PLAIN == 2, 255, PLAIN)])


@pytest.mark.parametrize(("values", "classes"), [((255, 0, 1, 1), None), ((0, 255, 0, 0), ["a", "b", "c"])])
def test_a_255_that_may_be_a_class_is_not_ignored(tmp_path, values, classes):
    ordinary(tmp_path, 1, values=values, classes=classes)
    with pytest.raises(UserError, match="what 255 means"):
        load(tmp_path)


def test_named_classes_need_their_colours(tmp_path):
    with_mask(tmp_path, OWN[PLAIN])
    assert load(tmp_path).classes == ["class_0", "colour_0a0afa", "colour_fa0a0a"]
    with pytest.raises(UserError, match="which colour"):
        load(tmp_path, classes=["a", "b", "c"])
    given = masks_of(tmp_path, classes=["a", "b", "c"], mask_values=["black", "#fa0a0a", "#0a0afa"])
    (tmp_path / "class_dict.csv").write_text("name,r,g,b\na,0,0,0\nb,250,10,10\nc,10,10,250\n")
    np.testing.assert_array_equal(given + masks_of(tmp_path), [PLAIN] * 2)


@given(values=st.permutations([0, 3, 40, 77, 200, 255]), count=st.integers(3, 6))
def test_mask_values_are_taken_in_class_order(tmp_path_factory, values, count):
    indices = np.arange(60, dtype=np.uint8).reshape(6, 10) % count
    with_mask(root := tmp_path_factory.mktemp("levels"), np.array(values, np.uint8)[indices])
    np.testing.assert_array_equal(masks_of(root, mask_values=values[:count]), [indices])


@pytest.mark.parametrize(("strays", "fatal"), [(3, False), (5, True)])
def test_undeclared_values_are_specks_only_under_a_ten_thousandth(tmp_path, strays, fatal):
    mask = np.zeros((200, 200), np.uint8)
    mask[100:], mask[0, :strays] = 1, 7
    with_mask(tmp_path, mask)
    findings = examine(tmp_path, classes=["a", "b"])
    assert len(findings.problems) == 1 and "masks/0.png" in findings.problems[0]
    assert bool(findings.errors) == fatal
    assert (masks_of(tmp_path, classes=["a", "b"])[0] == 255).sum() == strays


def test_classes_are_merged_renamed_and_ignored(tmp_path):
    ordinary(tmp_path, 1, values=(0, 1, 2, 3), classes=["sky", "car", "bus", "road"])
    class_map = {"sky": "ignore", "car": "vehicle", "Bus": "vehicle"}
    assert examine(tmp_path, class_map=class_map).pixels == {"vehicle": 320, "road": 128}
    assert masks_of(tmp_path, class_map=class_map)[0][0, 0] == 255


@pytest.mark.parametrize(
    ("values", "classes", "known", "expected"),
    [
        ((0, 1, 1, 0), ["a", "b"], ["c", "b", "a"], (2, 1, 1, 2)),
        ((0, 1, 1, 255), None, ["a", "b", "c"], (0, 1, 1, 255)),
        ((0, 255, 0, 0), None, ["class_0", "class_128", "class_255"], (0, 2, 0, 0)),
    ],
)
def test_masks_follow_a_checkpoints_classes(tmp_path, values, classes, known, expected):
    ordinary(tmp_path, 1, values=values, classes=classes)
    catalog = build_catalog(DataSource(root=str(tmp_path)), model_classes=known)
    assert catalog.classes == known
    np.testing.assert_array_equal(catalog.labeled[0].read_mask(), scene(0, expected)[1])


def test_a_class_the_checkpoint_lacks_stops(tmp_path):
    ordinary(tmp_path, 1, classes=["a", "b", "c"])
    with pytest.raises(UserError, match="c: ignore"):
        build_catalog(DataSource(root=str(tmp_path)), model_classes=["a", "b"])


@pytest.mark.parametrize("form", FORMS)
def test_import_reads_a_mask_as_the_root_does(tmp_path, form):
    with_mask(tmp_path / "labelled", FORMS[form])
    shutil.copytree(tmp_path / "labelled/images", tmp_path / "bare")
    pool = Pool(RunFolder(tmp_path / "run"), classes=["a", "b", "c"])
    pool.ask(tmp_path / "bare", ["0.png"], round=0)
    pool.save()
    semiseg.import_labels(tmp_path / "labelled/masks", tmp_path / "run")
    np.testing.assert_array_equal(Image.open(Pool.load(pool.run).imported_masks()["0.png"]), MASK)
