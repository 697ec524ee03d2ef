"""The contract that every strategy keeps."""

import json
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from semiseg.acquisition import STRATEGIES, Descriptors, Strategy, select
from semiseg.acquisition.registry import make_strategy
from semiseg.errors import UserError

QUICK = {"cdal_rl": {"steps": 2, "hidden": 4}, "activeft": {"steps": 3}, "revival": {"steps": 3}}
every_strategy = pytest.mark.parametrize("name", STRATEGIES)


@pytest.fixture(scope="module")
def pools(scenes):
    return {"varied": scenes(4, 3, masked={0}), "identical": scenes(1, 12, masked={0}, noise=0)}


@every_strategy
@settings(max_examples=12)
@given(st.sampled_from(["varied", "identical"]), st.lists(st.integers(1, 11)), st.integers(0, 14))
def test_picks_are_new_distinct_ordered_and_repeatable(pools, seeded, name, kind, pending, budget):
    labeled, state = [0, *pending], torch.get_rng_state()
    found = select(name, pools[kind], labeled, budget, seeded(), **QUICK.get(name, {}))
    free = set(range(12)) - set(labeled)
    assert len(found.indices) == len(found.scores) == len(free & set(found.indices)) == min(budget, len(free))
    assert found.scores == sorted(found.scores, reverse=True)
    assert json.loads(json.dumps(found, allow_nan=False)) == list(found)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert select(name, pools[kind], labeled, budget, seeded(), **QUICK.get(name, {})) == found
    assert torch.equal(state, torch.get_rng_state())


@every_strategy
def test_empty_and_single_image_pools(scenes, seeded, name):
    assert select(name, Descriptors.stack([]), [], 3, seeded()) == ([], [])
    assert select(name, scenes(1, 1), [], 3, seeded()).indices == [0]


@every_strategy
def test_descriptors_made_in_inference_mode(scenes, seeded, name):
    with torch.inference_mode():
        pool = scenes(3, 2, masked={0})
    assert len(select(name, pool, [0], 2, seeded(), **QUICK.get(name, {})).indices) == 2


@pytest.fixture(scope="module")
def near_copies(scenes):
    return scenes(10, 50)


@pytest.mark.parametrize("name", ["coverage", "activeft", "cdal_cs", "coreset", "kmeans"])
@pytest.mark.parametrize("seed", range(3))
def test_ten_picks_cover_ten_scenes(near_copies, seeded, name, seed):
    picks = select(name, near_copies, [], 10, seeded(seed)).indices
    assert {pick // 50 for pick in picks} == set(range(10))


@pytest.mark.parametrize("name", ["coverage", "activeft", "cdal_cs", "coreset", "kmeans"])
def test_later_rounds_go_to_scenes_with_no_label(near_copies, seeded, name):
    picks = select(name, near_copies, range(0, 300, 50), 4, seeded()).indices
    assert {pick // 50 for pick in picks} == {6, 7, 8, 9}


def test_entropy_and_margin_rank_by_their_own_uncertainty(seeded):
    pixels = torch.tensor([[0.98, 0.01, 0.01], [0.5, 0.5, 0], [0.5, 0.25, 0.25]])
    pool = Descriptors.from_probabilities(pixels[:, :, None, None])
    assert select("entropy", pool, [], 3, seeded()).indices == [2, 1, 0]
    assert select("margin", pool, [], 3, seeded()).indices == [1, 2, 0]


def test_auto_follows_the_descriptors(pools, seeded):
    full = pools["varied"]
    bare = Descriptors.stack([{"embedding": each} for each in full.embeddings])
    assert select("auto", full, [], 3, seeded()) == select("coverage", full, [], 3, seeded())
    assert select("auto", replace(full, patches=None), [], 3, seeded()) == select(
        "cdal_cs", full, [], 3, seeded()
    )
    assert select("auto", bare, [], 3, seeded()) == select("kmeans", full, [], 3, seeded())
    with pytest.raises(UserError, match="class confusion"):
        select("cdal_cs", bare, [], 3, seeded())


def test_names_that_cannot_be_used():
    with pytest.raises(UserError, match=r"'cdal'.*cdal_cs, cdal_rl"):
        make_strategy("cdal", None, has_model=True)
    with pytest.raises(UserError, match="--ckpt_path"):
        make_strategy("entropy", None, has_model=False)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("activeft", {"step": 3}, "options are: steps"),
        ("random", {"steps": 3}, "takes none"),
        ("activeft", {"steps": 2.5}, "whole number"),
        ("activeft", {"temperature": 0}, "above 0"),
        ("cdal_rl", {"alpha": 2}, "from 0 to 1"),
        ("cdal_rl", {"episodes": 1}, "at least 2"),
        ("cdal_cs", {"average": "maybe"}, "true or false"),
    ],
)
def test_bad_options_are_refused(name, options, message):
    with pytest.raises(UserError, match=message):
        make_strategy(name, options, has_model=True)


@pytest.mark.parametrize(("labeled", "budget", "message"), [([12], 1, "index 12"), ([], -1, "budget is -1")])
def test_bad_requests_are_refused(pools, seeded, labeled, budget, message):
    with pytest.raises(UserError, match=message):
        select("random", pools["varied"], labeled, budget, seeded())


@pytest.mark.parametrize(
    "returned", [([1, 1], [2, 1]), ([0, 1], [2, 1]), ([1], [1]), ([1, 2], [1, torch.nan])]
)
def test_a_users_strategy_is_held_to_the_contract(pools, seeded, returned):
    class Careless(Strategy):
        def choose(self, descriptors, labeled, budget, generator):
            return returned

    with pytest.raises(UserError, match="Careless"):
        Careless()(pools["varied"], [0], 2, seeded())
