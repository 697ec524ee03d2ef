import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from semiseg.errors import UserError
from semiseg.io import folders, images, pictures
from tests.datasets.trees import add, examine, load
from tests.miniatures import save, scene

PHOTO = scene(0)[0]


def turned(path, pixels, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    Image.fromarray(pixels).save(path, exif=exif)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation_agrees_with_pillow(tmp_path, suffix, orientation):
    turned(path := tmp_path / f"a.{suffix}", PHOTO, orientation)
    with Image.open(path) as file:
        expected = np.array(ImageOps.exif_transpose(file))
    np.testing.assert_array_equal(images.read_image(path), expected)
    assert images.read_header(path).size == expected.shape[:2]


@pytest.mark.parametrize("drawn_upright", [True, False])
def test_mask_stays_aligned_with_a_turned_photo(tmp_path, drawn_upright):
    photo, mask = scene(0)
    turned(tmp_path / "a.jpg", photo, 6)
    save(tmp_path / "a_mask.png", np.rot90(mask, -1) if drawn_upright else mask)
    np.testing.assert_array_equal(load(tmp_path).labeled[0].read_mask(), np.rot90(mask, -1))
    assert not examine(tmp_path).errors


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "RGBA"])
def test_every_mode_gives_three_bands(tmp_path, mode, suffix):
    picture = Image.fromarray(PHOTO).convert(mode)
    picture.save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_array_equal(images.read_image(path), np.array(picture.convert("RGB")))


@pytest.mark.parametrize("suffix", ["jpg", "tif"])
def test_cmyk_becomes_rgb(tmp_path, suffix):
    Image.new("RGB", (8, 8), (200, 30, 90)).convert("CMYK").save(path := tmp_path / f"a.{suffix}")
    np.testing.assert_allclose(images.read_image(path)[0, 0], (200, 30, 90), atol=3)


def test_deep_images_keep_their_values(tmp_path):
    deep = np.random.default_rng(0).integers(0, 65535, (20, 30, 5), np.uint16)
    (tmp_path / "rgb.png").write_bytes(imagecodecs.png_encode(deep[..., :3].copy()))
    save(tmp_path / "grey.png", deep[..., 0])
    tifffile.imwrite(tmp_path / "last.tif", deep, photometric="minisblack", planarconfig="contig")
    tifffile.imwrite(tmp_path / "first.tif", np.moveaxis(deep, 2, 0))
    expected = {
        "rgb.png": deep[..., :3],
        "grey.png": deep[..., [0, 0, 0]],
        "last.tif": deep,
        "first.tif": deep,
    }
    for name, pixels in expected.items():
        np.testing.assert_array_equal(images.read_image(tmp_path / name), pixels, strict=True)
        assert images.read_header(tmp_path / name).size == (20, 30)
    shown = pictures.to_rgb(deep)
    assert (shown.shape, shown.min(), shown.max()) == ((20, 30, 3), 0, 255)


def test_missing_data_in_floats_becomes_zero(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.array([[np.nan, np.inf, -3.4e38, -2.5]]))
    assert images.read_image(tmp_path / "a.tif")[0, :, 0].tolist() == [0, 0, 0, -2.5]


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_truncated_file_is_refused(tmp_path, suffix):
    save(path := tmp_path / f"a.{suffix}", PHOTO)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(UserError, match=path.name):
        images.read_image(path)


def test_pixel_limit_is_read_from_the_header(tmp_path, monkeypatch):
    save(path := tmp_path / "a.png", PHOTO)
    path.write_bytes(path.read_bytes()[:100])
    monkeypatch.setenv("SEMISEG_MAX_PIXELS", "1000")
    with pytest.raises(UserError, match="limit of 1,000"):
        images.read_image(path)


def test_search_skips_strays_runs_and_link_loops(tmp_path):
    for name in ("b/X.JPG", "a.png", "._a.png", ".cache/c.png", "__MACOSX/d.png", "run/e.png"):
        add(tmp_path, name)
    (tmp_path / "run/.semiseg-run").touch()
    (tmp_path / "Thumbs.db").touch()
    (tmp_path / "b/loop").symlink_to(tmp_path)
    assert folders.find_images(tmp_path) == ["a.png", "b/X.JPG"]


def test_written_mask_keeps_every_index(tmp_path):
    mask = np.arange(256, dtype=np.uint8).reshape(16, 16)
    pictures.write_mask(tmp_path / "new/m.png", mask)
    np.testing.assert_array_equal(np.array(Image.open(tmp_path / "new/m.png")), mask)
    assert len(np.unique(pictures.PALETTE, axis=0)) == 256


def test_overlay_tints_all_but_ignored_pixels():
    photo, mask = scene(0)
    blend = pictures.overlay(photo, mask)
    np.testing.assert_array_equal(blend[mask == 255], photo[mask == 255])
    np.testing.assert_allclose(blend[mask == 1], photo[mask == 1] / 2 + pictures.PALETTE[1] / 2, atol=1)
