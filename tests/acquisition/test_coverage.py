import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from semiseg.acquisition import Descriptors, group_patches, select
from semiseg.acquisition.descriptors import Patches

THINGS = torch.eye(16)


def picture(*areas):
    """A 16 x 16 map with this many cells of things 1, 2 and so on, on a background of thing 0."""
    cells = torch.arange(1, len(areas) + 1).repeat_interleave(torch.tensor(areas))
    return THINGS[torch.cat([cells, cells.new_zeros(256 - len(cells))])].T.reshape(16, 16, 16)


def test_a_small_object_gets_a_group_of_its_own(seeded):
    noisy = picture(100, 2) + 0.05 * torch.randn(16, 16, 16, generator=seeded())
    summary, target = group_patches(noisy), group_patches(THINGS[2][:, None, None])["patches"][0]
    assert summary["patches"].shape == (32, 128) and summary["areas"].sum() == 1
    assert summary["areas"][summary["patches"].float() @ target.float() > 0.9].sum() == 2 / 256


@pytest.mark.parametrize("seed", range(3))
def test_a_rare_thing_is_chosen_until_one_like_it_has_a_label(seeded, seed):
    maps = [picture(60 + n % 9, 40, 40 * (n in (3, 6)), 30 * (n == 5)) for n in range(8)]
    pool = Descriptors.stack([group_patches(each) for each in maps])
    assert select("coverage", pool, [0], 1, seeded(seed)).indices[0] in (3, 6)
    assert select("coverage", pool, [3], 1, seeded(seed)).indices == [5]


@given(st.integers(0, 999), st.sets(st.integers(0, 11), max_size=4))
def test_picks_and_scores_equal_a_naive_greedy_loop(seeded, seed, labeled):
    kinds = torch.randint(8, (12, 4), generator=seeded(seed))
    areas = torch.rand(12, 4, generator=seeded(seed + 1)).softmax(1)

    def value(images):
        totals = (sum(float(areas[n][kinds[n] == kind].sum()) for n in images) for kind in range(8))
        return sum(math.log(1 + total / 0.002) for total in totals) / 256

    found = select(
        "coverage", Descriptors(12, patches=Patches(THINGS[kinds], areas)), [*labeled], 4, seeded()
    )
    chosen = {*labeled}
    for pick, score in zip(*found, strict=True):
        assert value(chosen | {pick}) == pytest.approx(max(value(chosen | {n}) for n in range(12)), abs=1e-6)
        assert score == pytest.approx(value(chosen | {pick}) - value(chosen), abs=1e-6)
        chosen.add(pick)


def test_a_pool_larger_than_the_candidates_gives_distinct_new_images(scenes, seeded):
    picks = select("coverage", scenes(4, 5), [0, 1], 18, seeded(), candidates=3).indices
    assert sorted(picks) == [*range(2, 20)]
