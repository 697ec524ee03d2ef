import pytest

from semiseg.errors import UserError
from tests.datasets.trees import examine, load

pytestmark = pytest.mark.real_data


@pytest.mark.parametrize(
    ("folder", "pixels"),
    [
        ("formats/voc_labelme", {"_background_": 281281, "person": 67691, "sofa": 14002}),
        ("formats/voc_datumaro", {"bicycle": 200}),
        ("formats/cityscapes_mmseg", {"road": 9740, "car": 1802, "traffic sign": 188}),
        ("formats/ade20k_challenge150", {"wall": 25748, "sky": 248238, "van": 1616}),
        ("formats/cvat_mask_fox", {"background": 1135541, "fox": 437323}),
        ("formats/coco_rle_panopticapi", {"person": 56327 + 28784, "horse": 31728}),
        ("formats/labelstudio_brush_tendon", {"fascicle": 417427}),
        ("formats/labelme_semantic", {"bus": 118222, "bottle": 873}),
        ("formats/roboflow_mask_indoor", {"background": 129941, "road": 2624314, "wall": 763445}),
        ("formats/tiff16_spacenet", {"background": 776182, "foreground": 33818}),
        ("magnetic_tile", {"foreground": 3539881}),
    ],
)
def test_the_root_alone_gives_the_right_pixel_counts(shared, folder, pixels):
    findings = examine(shared / "data" / folder)
    assert not findings.errors
    assert {name: findings.pixels[name] for name in pixels} == pixels


def test_blood_cells_load_with_the_suggested_setting(shared):
    with pytest.raises(UserError, match=r"mask_values='\[0,128,255\]'"):
        load(shared / "data/wbc")
    findings = examine(shared / "data/wbc", mask_values=[0, 128, 255])
    assert list(findings.pixels.values()) == [9836657, 1929050, 1426549]
    assert not findings.errors and any("304 pixels" in each for each in findings.warnings)


def test_camvid_with_23_labels(shared):
    catalog = load(shared / "data/camvid", labeled="splits/23/seed0/labeled.txt")
    sets = catalog.labeled, catalog.unlabeled, catalog.val, catalog.test, catalog.classes
    assert [len(members) for members in sets] == [23, 344, 101, 233, 11]
