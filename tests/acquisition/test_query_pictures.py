import itertools

import matplotlib
import numpy as np
import pytest
import torch
from PIL import Image

from semiseg.acquisition.pictures import contact_sheet, pool_map, principal_plane


def colours(path):
    with Image.open(path) as picture:
        return {colour for _, colour in picture.convert("RGB").getcolors(2**24)}


def test_contact_sheet_shows_images_of_any_shape(tmp_path):
    fills = {(255, 0, 0): (30, 40), (0, 255, 0): (1, 900), (0, 0, 255): (900, 1)}
    images = (np.full((*size, 3), fill, np.uint8) for fill, size in fills.items())
    contact_sheet(images, ["1. Straße é.png", "$\\frac$\n", "long/" * 500], tmp_path / "sheet.png")
    assert set(fills) <= colours(tmp_path / "sheet.png")


@pytest.mark.parametrize("count", [0, 5000])
def test_contact_sheet_has_a_bounded_size(tmp_path, count):
    contact_sheet(itertools.repeat(np.zeros((4, 4, 3), np.uint8)), ["a"] * count, tmp_path / "sheet.jpg")
    with Image.open(tmp_path / "sheet.jpg") as sheet:
        assert max(sheet.size) < 2400


def test_the_plane_keeps_the_distances_of_flat_data(seeded):
    flat = torch.randn(20, 2, generator=seeded()) @ torch.randn(2, 9, generator=seeded()) + 3
    torch.testing.assert_close(torch.pdist(principal_plane(flat)), torch.pdist(flat), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("size", "labeled", "picks"), [(30, [0, 1], [5, 9]), (1, [], [0]), (0, [], [])])
def test_pool_map_is_drawn_for_any_pool(tmp_path, seeded, size, labeled, picks):
    pool_map(torch.randn(size, 6, generator=seeded()), labeled, picks, tmp_path / "map.png")
    assert (0xD5, 0x5E, 0x00) in colours(tmp_path / "map.png")


def test_pool_map_does_not_count_labelled_images_as_pool(tmp_path, seeded):
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        pool_map(torch.randn(30, 6, generator=seeded()), [0, 1], [5], tmp_path / "map.svg")
    assert "pool (28)" in (tmp_path / "map.svg").read_text()
