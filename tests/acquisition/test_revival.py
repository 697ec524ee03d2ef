from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from semiseg.acquisition import Descriptors, activeft, revival
from semiseg.acquisition.descriptors import Regions
from semiseg.acquisition.strategies import graph
from semiseg.acquisition.strategies import revival as revival_module


@pytest.fixture
def vectors(seeded):
    return F.normalize(torch.randn(24, 5, generator=seeded()).double())


def naive_adjacency(vectors, k):
    weights = torch.eye(len(vectors)).double()
    for i, vector in enumerate(vectors):
        others = sorted(
            ((float(vector @ other), j) for j, other in enumerate(vectors) if j != i), reverse=True
        )
        for cosine, j in others[:k]:
            weights[i, j] = weights[j, i] = max(cosine, 0)
    scale = weights.sum(1).rsqrt().diag()
    return scale @ weights @ scale


def sparse_adjacency(vectors, k, generator):
    return graph.normalised_adjacency(*graph.nearest_neighbours(vectors, k, generator))


@pytest.mark.parametrize("k", [0, 3, 23])
def test_adjacency_matches_a_loop(vectors, seeded, k):
    assert_close(sparse_adjacency(vectors, k, seeded()).to_dense(), naive_adjacency(vectors, k))


def test_approximate_search_finds_most_neighbours(seeded, monkeypatch):
    vectors = F.normalize(torch.randn(2000, 8, generator=seeded()))
    _, exact = graph.nearest_neighbours(vectors, 10, seeded())
    monkeypatch.setattr(graph, "EXACT_NODES", 0)
    monkeypatch.setattr(graph, "NODES_PER_CELL", 40)
    _, found = graph.nearest_neighbours(vectors, 10, seeded())
    assert (exact[:, :, None] == found[:, None]).any(2).float().mean() > 0.95


def test_training_and_scores_match_dense_algebra(vectors, seeded):
    dense, nodes = naive_adjacency(vectors, 3), torch.tensor([2, 5, 11])
    targets = torch.randn(3, 4, generator=seeded()).double().softmax(1)
    network = graph.GraphNetwork(sparse_adjacency(vectors, 3, seeded()), 5, 8, 4, seeded())
    first, second = network.first.clone().requires_grad_(), network.second.clone().requires_grad_()

    def predict(inputs):
        return (dense @ (dense @ inputs @ first).relu() @ second).softmax(1)

    optimiser = torch.optim.Adam([first, second], lr=0.05, weight_decay=5e-4)
    for _ in range(20):
        optimiser.zero_grad()
        (-(targets * predict(vectors)[nodes].log()).sum(1).mean()).backward()
        optimiser.step()
    network.fit(vectors, nodes, targets, steps=20, lr=0.05, weight_decay=5e-4)
    clean = predict(vectors).detach()
    assert_close(network(vectors).softmax(1), clean)

    movable = ~torch.isin(torch.arange(24), nodes)

    def divergences(step):
        moved = predict(torch.where(movable[:, None], vectors + step, vectors))
        return torch.stack([(p * (p / q).log()).sum() for p, q in zip(clean, moved, strict=True)])

    probe = 0.01 * F.normalize(torch.randn(24, 5, generator=seeded(), dtype=torch.float64))
    divergences(probe.requires_grad_())[movable].sum().backward()
    scores = revival_module.adversarial_scores(network, vectors, movable, seeded(), epsilon=0.1, xi=0.01)
    assert_close(scores, divergences(0.1 * F.normalize(probe.grad)))
    assert scores[movable].mean() > divergences(10 * probe)[movable].mean()


@pytest.fixture
def arc():
    """One region per image along a quarter circle, with the ends labelled as two classes."""
    angles = torch.linspace(0, torch.pi / 2, 61)
    histograms = torch.zeros(61, 2)
    histograms[:10, 0] = histograms[-10:, 1] = 1
    regions = Regions(torch.stack([angles.cos(), angles.sin()], 1), torch.arange(61), histograms)
    return Descriptors(61, regions=regions), [*range(10), *range(51, 61)]


def test_picks_lie_on_the_class_boundary(arc, seeded):
    assert set(revival(*arc, 3, seeded(), neighbours=4).indices) <= set(range(27, 34))


def test_entropy_ranks_only_the_least_stable_images(arc, seeded, monkeypatch):
    monkeypatch.setattr(revival_module, "adversarial_scores", lambda *_, **__: torch.arange(61.0))
    # Images 43 to 50 make the shortlist, and the first of them are nearest to the boundary.
    assert revival(*arc, 2, seeded(), neighbours=4, steps=30).indices == [43, 44]


def test_masks_of_unlabelled_images_are_never_read(scenes, seeded):
    pool, leaky = scenes(6, 3, masked={0, 4}), scenes(6, 3, masked=range(18))
    assert revival(pool, [0, 4], 3, seeded(), steps=9) == revival(leaky, [0, 4], 3, seeded(), steps=9)


def test_with_no_mask_activeft_chooses(scenes, seeded, caplog):
    pool = scenes(4, 3)
    assert revival(pool, [0], 2, seeded()) == activeft(replace(pool, regions=None), [0], 2, seeded())
    assert "ActiveFT" in caplog.text
