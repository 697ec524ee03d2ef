"""Images with more than one candidate label, and masks that hold something other than classes."""

import shlex
from itertools import pairwise

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from semiseg.errors import UserError
from tests.datasets.trees import box, check, load, masks_of, photo, write
from tests.miniatures import save

LEFT, RIGHT = box(4, 6, 20, 30), box(30, 6, 40, 16)


def suggested(message, flag):
    words = shlex.split(message[message.index(flag) :].replace("'.", "' ").replace("',", "' "))
    return [value for name, value in pairwise(words) if name == flag]


def test_two_folders_of_masks_stop_and_the_printed_flags_choose(tmp_path):
    save(tmp_path / "training/images/21_training.tif", photo(0))
    save(tmp_path / "training/1st_manual/21_manual1.gif", 255 * RIGHT)
    save(tmp_path / "training/mask/21_training_mask.gif", 255 * LEFT)
    (error,) = check(tmp_path).errors
    assert suggested(error, "--data.masks") == ["1st_manual", "mask"]
    result = check(tmp_path, masks="1st_manual")
    assert ([*result.pixels.values()], result.unlabeled, result.errors) == ([2972, 100], 0, [])
    assert [*result.unused.values()] == [["training/mask/21_training_mask.gif"]]


@pytest.mark.parametrize(
    ("image", "first", "second"),
    [
        ("kind/a (1).png", "kind/a (1)_mask.png", "kind/a (1)_mask_1.png"),
        ("a.jpg", "a_mask_1.png", "a_mask_2.png"),
        ("images/a.jpg", "masks/a_1.png", "masks/a_2.png"),
        ("images/a.jpg", "masks/a/first.png", "masks/a/second.png"),
        ("f00d/images/f00d.png", "f00d/masks/77ab.png", "f00d/masks/e391.png"),
    ],
)
def test_a_mask_for_each_object(tmp_path, image, first, second):
    for name, pixels in {image: photo(0), first: 255 * LEFT, second: 255 * RIGHT}.items():
        save(tmp_path / name, pixels)
    assert_array_equal(masks_of(tmp_path)[1][image], LEFT + RIGHT)
    assert (check(tmp_path).unlabeled, check(tmp_path).unused) == (0, {})


@pytest.mark.parametrize(
    "mask", ["masks/{kind}/{name}.png", "masks/{name}_{kind}.png", "{name}_mask_{kind}.png"]
)
def test_a_mask_for_each_class_with_the_smaller_on_top(tmp_path, mask):
    cup = box(8, 10, 14, 16)
    for name in "ab":
        save(tmp_path / f"{name}.jpg", photo(ord(name)))
        save(tmp_path / mask.format(name=name, kind="disc"), 255 * LEFT)
    save(tmp_path / mask.format(name="a", kind="cup"), 255 * cup)
    classes, masks = masks_of(tmp_path)
    assert classes == ["background", "cup", "disc"] and not load(tmp_path).unlabeled
    assert_array_equal([masks["a.jpg"], masks["b.jpg"]], [2 * LEFT - cup, 2 * LEFT])


def test_two_peoples_versions_are_not_merged(tmp_path):
    save(tmp_path / "images/a.jpg", photo(0))
    save(tmp_path / "masks/a_ann.png", 255 * LEFT)
    save(tmp_path / "masks/a_bob.png", 255 * np.roll(LEFT, 1, 0))
    (error,) = check(tmp_path).errors
    for pattern in suggested(error, "--data.masks"):
        assert check(tmp_path, masks=pattern).pixels["foreground"] == LEFT.sum()
    assert len(suggested(error, "--data.masks")) == 2


def test_patterns_name_each_classs_masks(tmp_path):
    save(tmp_path / "images/a.png", photo(0))
    for kind, pixels in {"x": 255 * LEFT, "y": 255 * RIGHT, "both": 255 * LEFT + 127 * RIGHT}.items():
        save(tmp_path / f"labels/a_seg-{kind}.png", pixels)
    assert "several classes" in check(tmp_path).errors[0]
    classes, masks = masks_of(tmp_path, masks={"road": "*-y.png", "car": "*-x.png"})
    assert classes == ["background", "road", "car"]
    assert_array_equal(masks["images/a.png"], RIGHT + 2 * LEFT)


@pytest.mark.parametrize(("image", "mask"), [("shots/{}.png", "drawn/{}.png"), ("{}.png", "{}_painted.png")])
def test_masks_with_no_telling_name_stay_out_of_the_pool(tmp_path, image, mask):
    for number in range(3):
        save(tmp_path / image.format(number), photo(number))
        save(tmp_path / mask.format(number), 255 * LEFT)
    result = check(tmp_path)
    assert (result.labeled, result.unlabeled) == (0, 3)
    (pattern,) = suggested(result.problems[0], "--data.masks")
    assert check(tmp_path, masks=pattern).pixels["foreground"] == 3 * LEFT.sum()


@pytest.mark.parametrize(("counts", "first"), [((30, 33, 36), 1), ((2, 5, 3), 1), ((30, 31, 32), 300)])
def test_numbered_objects_stop_and_one_setting_reads_them(tmp_path, counts, first):
    for number, count in enumerate(counts):
        labels = np.zeros((48, 64), np.uint16)
        for cell in range(count):
            top, left = 8 * (cell // 8), 8 * (cell % 8)
            labels[top + 1 : top + 6, left + 1 : left + 6] = first + cell
        save(tmp_path / f"images/{number}.png", photo(number))
        save(tmp_path / f"masks/{number}.tif", labels)
    assert "--data.objects true" in check(tmp_path).errors[0]
    result = check(tmp_path, objects=True)
    assert (result.pixels["foreground"], len(result.pixels), result.errors) == (25 * sum(counts), 2, [])


@pytest.mark.parametrize("colour", ["cut out", "black", "white", "red"])
def test_a_label_in_the_alpha_band(tmp_path, colour):
    image, inside = photo(0), LEFT[..., None]
    colours = {"cut out": image * inside, "black": 0 * image, "white": image | 255}
    save(tmp_path / "images/a.jpg", image)
    rgb = colours.get(colour, inside * np.array([200, 0, 0], np.uint8))
    save(tmp_path / "masks/a.png", np.dstack([rgb, 255 * LEFT]))
    assert_array_equal(masks_of(tmp_path)[1]["images/a.jpg"], LEFT)


def test_old_masks_and_a_newer_export_stop_unless_they_agree(tmp_path):
    def export(right):
        shape = f'<box label="rust" xtl="4" ytl="6" xbr="{right}" ybr="30"/>'
        write(
            tmp_path / "annotations.xml",
            f'<annotations><image name="a.png" width="64" height="48">{shape}</image></annotations>',
        )

    save(tmp_path / "images/a.png", photo(0))
    save(tmp_path / "masks/a.png", LEFT)
    write(tmp_path / "classes.txt", "background\nrust\n")
    export(right=20)
    assert check(tmp_path).problems == []
    export(right=30)
    (error,) = check(tmp_path).errors
    ((labeled,), (masks,)) = suggested(error, "--data.labeled"), suggested(error, "--data.masks")
    for settings, pixels in (({"labeled": labeled}, 26 * 24), ({"masks": masks}, 16 * 24)):
        result = check(tmp_path, **settings)
        assert (result.pixels["rust"], result.errors) == (pixels, [])


@pytest.mark.parametrize("appended", [False, True])
def test_each_page_of_a_stack_is_an_image(tmp_path, appended):
    pages = {
        "images": [photo(n)[..., 0] for n in range(5)],
        "masks": [255 * np.roll(LEFT, n, 1) for n in range(5)],
    }
    for folder, stack in pages.items():
        (tmp_path / folder).mkdir()
        for part in stack if appended else [np.stack(stack)]:
            tifffile.imwrite(tmp_path / folder / "volume.tif", part, photometric="minisblack", append=True)
    _, masks = masks_of(tmp_path)
    assert_array_equal(255 * np.stack([*masks.values()]), pages["masks"])
    assert check(tmp_path).unused == {}
    (tmp_path / "masks/volume.tif").unlink()
    with pytest.raises(UserError, match=r"5 pages.*--data.pages images"):
        load(tmp_path)
    assert len(load(tmp_path, pages="images").unlabeled) == 5


def test_labels_of_one_class_do_not_train(tmp_path, refused):
    save(tmp_path / "images/a.png", photo(0))
    save(tmp_path / "masks/a.png", 0 * LEFT)
    assert "only the class 'background'" in check(tmp_path).errors[0]
    assert "only the class" in refused(
        "fit", "--config=quickstart", "--data.root", tmp_path, "--run_dir", tmp_path / "run"
    )
