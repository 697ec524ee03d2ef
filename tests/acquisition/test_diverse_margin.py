"""Diverse margin spends its budget on rare classes too."""

import torch

from semiseg.acquisition import Descriptors, select


def test_mean_probabilities_weigh_each_class_row_by_its_share():
    rows = [[[0.8, 0.2, 0.0], [0.0, 0.0, 0.0], [0.0, 0.4, 0.6]], [[0.0] * 3, [0.1, 0.9, 0.0], [0.0] * 3]]
    pool = Descriptors.from_confusion(rows, shares=[[0.75, 0.0, 0.25], [0.0, 1.0, 0.0]])
    expected = torch.tensor([[0.6, 0.25, 0.15], [0.1, 0.9, 0.0]])
    torch.testing.assert_close(pool.confusion.mean_probabilities(), expected)


def test_doubt_about_a_rare_class_comes_before_a_little_more_about_two_large_ones(seeded):
    large = [[0.52, 0.48, 0.0], [0.48, 0.52, 0.0]] * 100
    rare = [[0.55, 0.0, 0.45], [0.45, 0.0, 0.55]] * 2
    maps = torch.tensor([*large, *rare])[:, :, None, None]
    pool = Descriptors.from_probabilities(maps, embeddings=torch.randn(len(maps), 8, generator=seeded()))

    assert min(select("diverse_margin", pool, [], 2, seeded(), shortlist=2).indices) >= len(large)
    assert max(select("diverse_margin", pool, [], 2, seeded(), shortlist=2, rarity=0).indices) < len(large)
