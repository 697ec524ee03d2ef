import itertools
import math
from unittest.mock import patch

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from semiseg.acquisition import Descriptors, cdal_cs, cdal_rl, coreset, k_centre
from semiseg.acquisition.strategies.cdal_cs import contextual_distance
from semiseg.acquisition.strategies.cdal_rl import (
    CDALReinforce,
    balance_reward,
    coverage_reward,
    diversity_reward,
    draw_sets,
    policy_inputs,
)
from semiseg.errors import UserError


def all_distances(pool, average=False, unshared=0.0):
    everyone = torch.arange(len(pool))
    return contextual_distance(pool.confusion, everyone, everyone, average, unshared)


@pytest.mark.parametrize("average", [False, True])
def test_distances_match_the_authors(golden, average):
    case = golden["cdal_distance"]
    expected = case.distance_mean if average else case.distance_sum
    found = all_distances(Descriptors.from_confusion(case.confusion), average)
    assert_close(found, expected.masked_fill(case.shared_classes == 0, math.inf), atol=1e-6, rtol=0)


def test_picks_match_the_authors(golden, seeded):
    case = golden["cdal_coreset"]
    pool, start = Descriptors.from_confusion(case.confusion), [*case.labeled.tolist(), case.first_pick]
    picks = cdal_cs(pool, start, case.budget - 1, seeded(), average=True, unshared=0).indices
    assert picks == case.greedy_picks.tolist()
    assert_close(all_distances(pool, True)[start + picks].amin(0), case.min_distance, atol=1e-6, rtol=0)


@given(st.integers(0, 99), st.integers(1, 9), st.integers(1, 31), st.booleans())
def test_lazy_picks_equal_the_plain_loop(random_confusion, seeded, seed, labels, budget, contextual):
    confusion = random_confusion(40, 6, seed)
    confusion[:, 0] = confusion.flatten(1)[:, 6:12].add(torch.rand(40, 6, generator=seeded())).softmax(1)
    pool = Descriptors.from_confusion(confusion, embeddings=confusion.flatten(1))
    distances = (
        all_distances(pool, unshared=1.0) if contextual else torch.cdist(pool.embeddings, pool.embeddings)
    )
    centres, scores = list(range(labels)), []
    for _ in range(budget):
        gaps = distances[centres].amin(0)
        gaps[centres] = -1
        centres.append(int(gaps.argmax()))
        scores.append(float(gaps.max()))
    with patch.multiple(k_centre, BLOCK=8, SHORTLIST=3, CENTRES_AT_ONCE=4):
        found = (cdal_cs if contextual else coreset)(pool, range(labels), budget, seeded())
    assert found.indices == centres[labels:]
    assert found.scores == pytest.approx(scores)


def test_an_image_of_unseen_classes_comes_first(seeded):
    confusion = torch.zeros(3, 2, 2)
    confusion[0, 0, 0] = confusion[1, 0, 1] = confusion[2, 1, 1] = 1
    picks, scores = cdal_cs(Descriptors.from_confusion(confusion), [0], 2, seeded())
    assert picks == [2, 1]
    assert all(map(math.isfinite, scores))


def test_a_stray_cell_is_no_novelty_and_a_new_class_is(seeded):
    confusion = torch.zeros(3, 3, 3)
    confusion[:, 0] = torch.tensor([0.9, 0.05, 0.05])
    confusion[0, 1], confusion[1, 1] = torch.tensor([[0.05, 0.9, 0.05], [0.45, 0.5, 0.05]])
    confusion[2, 2] = torch.tensor([0.05, 0.05, 0.9])
    pool = Descriptors.from_confusion(confusion, [[0.9999, 0.0001, 0], [0.9999, 0.0001, 0], [0.7, 0, 0.3]])
    assert cdal_cs(pool, [0], 2, seeded()) == ([2, 1], pytest.approx([0.3**0.5, 0], abs=1e-5))
    assert cdal_cs(pool, [0], 1, seeded(), min_share=0, unshared=0).indices == [1]


def test_equalised_rewards_let_coverage_count(seeded):
    confusion = torch.zeros(16, 2, 2)
    confusion[:, 0] = torch.tensor([0.999999, 0.000001])
    confusion[0, 0] = torch.tensor([0.000001, 0.999999])  # An outlier, in a cluster that is easy to cover.
    pool = Descriptors.from_confusion(confusion, embeddings=torch.eye(3)[[0] + [1] * 8 + [2] * 7])
    options = {"alpha": 0.1, "steps": 8, "hidden": 4}
    assert 0 in cdal_rl(pool, [], 2, seeded(), equalise=False, **options).indices
    first, second = sorted(cdal_rl(pool, [], 2, seeded(), **options).indices)
    assert 1 <= first <= 8 < second


def test_diversity_reward_matches_the_authors(golden):
    case = golden["cdal_reward"]
    confusion = Descriptors.from_confusion(case.confusion).confusion
    assert diversity_reward(confusion, case.selected) == pytest.approx(case.r_cd, abs=1e-6)


def test_coverage_reward_matches_a_loop(seeded):
    features, chosen = torch.randn(12, 4, generator=seeded()).double(), [3, 7, 8]
    gaps = [min(math.dist(each, features[j]) for j in chosen) for each in features]
    assert coverage_reward(features, torch.tensor(chosen)) == pytest.approx(math.exp(-sum(gaps) / 12))


def test_balance_reward_matches_a_loop():
    shares = torch.tensor([[0.99, 0.01, 0], [0.98, 0.02, 0], [0, 0, 1]])
    confusion = Descriptors.from_confusion(shares.sign().diag_embed(), shares).confusion
    terms = [min(0, math.log((1 + 10_000 * (shares[0, c] + shares[1, c])) / 500)) for c in range(3)]
    assert balance_reward(confusion, torch.tensor([0, 1])) == pytest.approx(sum(terms) / 3)


def test_sets_are_drawn_as_often_as_their_probability_says(seeded):
    logits = torch.tensor([1.0, 0.0, -0.5, 0.5])
    sets, log_probabilities = draw_sets(logits, 2, 20_000, seeded())
    p = logits.softmax(0)
    for first, second in itertools.permutations(range(4), 2):
        drawn = (sets == torch.tensor([first, second])).all(1)
        expected = float(p[first] * p[second] / (1 - p[first]))
        assert log_probabilities[drawn][0].exp() == pytest.approx(expected, abs=1e-6)
        assert drawn.float().mean() == pytest.approx(expected, abs=0.01)


def test_the_policy_learns_and_beats_as_many_random_sets(random_confusion, seeded):
    confusion, generator = Descriptors.from_confusion(random_confusion(128, 6)).confusion, seeded()
    inputs = policy_inputs(confusion, torch.arange(128), generator)

    def reward(images):
        return diversity_reward(confusion, images)

    strategy = CDALReinforce(steps=60, episodes=8, lr=1e-3, hidden=128)
    best, _, history = strategy.train_policy(inputs, reward, 10, generator)
    chance = torch.tensor([reward(torch.randperm(128, generator=generator)[:10]) for _ in range(480)])
    assert history[-5:].mean() > history[:5].mean() + 2 * chance.std()
    assert reward(best) == history.max() > chance.max()


@pytest.mark.parametrize("switch", ["diversity", "coverage", "balance"])
def test_each_reward_alone_steers_the_choice(seeded, switch):
    confusion = torch.zeros(8, 2, 2)
    confusion[:, 0] = torch.tensor([0.9, 0.1])
    confusion[0, 0] = torch.tensor([0.5, 0.5])
    confusion[1, 1] = torch.tensor([0.1, 0.9])
    embeddings = torch.eye(2)[[0, 0, 1, 0, 0, 0, 0, 0]]
    pool = Descriptors.from_confusion(confusion, embeddings=embeddings)
    options = {name: name == switch for name in ["diversity", "coverage", "balance"]}
    picks = cdal_rl(pool, [], 2, seeded(), steps=4, hidden=4, **options).indices
    assert {"diversity": 0, "balance": 1, "coverage": 2}[switch] in picks


def test_no_reward_at_all_is_refused(random_confusion, seeded):
    with pytest.raises(UserError, match="no reward"):
        cdal_rl(Descriptors.from_confusion(random_confusion(5, 3)), [], 2, seeded(), diversity=False, alpha=1)


def test_many_classes_and_a_sampled_pool(random_confusion, seeded, caplog):
    pool = Descriptors.from_confusion(random_confusion(30, 40))
    assert policy_inputs(pool.confusion, torch.arange(30), seeded()).shape == (30, 512)
    picks = cdal_rl(pool, range(10), 4, seeded(), steps=2, hidden=4, max_pool=8).indices
    assert len(set(picks) - set(range(10))) == 4
    assert "8 of 20" in caplog.text
