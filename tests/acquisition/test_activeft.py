import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from semiseg.acquisition import Descriptors, clustering
from semiseg.acquisition.clustering import nearest, representatives
from semiseg.acquisition.strategies.activeft import ActiveFT, loss_and_gradient


def none_frozen(features):
    return features[:0], nearest(features, features[:0])[0]


def test_loss_and_gradient_match_the_authors(golden):
    case = golden["activeft_loss"]
    raw = case.centres.clone().requires_grad_()
    centres = F.normalize(raw, dim=1)
    loss, gradient = loss_and_gradient(
        case.features, centres.detach(), *none_frozen(case.features), case.temperature, case.balance
    )
    centres.backward(gradient)
    assert float(loss) == pytest.approx(case.loss, abs=1e-6)
    assert_close(raw.grad, case.grad_centres, atol=1e-6, rtol=0)


def test_a_whole_selection_matches_the_authors(golden):
    case = golden["activeft_select"]
    frozen, covered = none_frozen(case.features)
    options = {name: getattr(case, name) for name in ["steps", "lr", "temperature", "balance"]}
    centres = ActiveFT(**options).fit_centres(
        case.features, case.features[case.init_indices], frozen, covered
    )
    assert_close(centres, case.final_centres, atol=1e-4, rtol=0)
    assert sorted(representatives(case.features, covered, centres)[0].tolist()) == case.selected.tolist()


def test_chunked_gradient_with_frozen_centres_matches_autograd(seeded, monkeypatch):
    monkeypatch.setattr(clustering, "TABLE_SIZE", 1)
    vectors = F.normalize(torch.randn(400, 5, generator=seeded()).double())
    features, frozen, centres = vectors[:300], vectors[300:330], vectors[330:].clone().requires_grad_()
    everyone = torch.cat([centres, frozen])
    similarity, owners = (features @ everyone.T).max(1)
    partition = (everyone @ everyone.detach().T / 0.2).exp().sum(1)
    (1 + 0.5 * partition[owners] * (-similarity / 0.2).exp()).log().mean().backward()
    _, gradient = loss_and_gradient(
        features, centres.detach(), frozen, nearest(features, frozen)[0], 0.2, 0.5
    )
    assert_close(gradient, centres.grad)


def test_the_papers_random_start_can_miss_a_small_scene(seeded):
    scenes = torch.eye(8)[[0] * 50 + [1] * 47 + [2] * 3]
    pool = Descriptors.from_embeddings(scenes + 0.01 * torch.randn(100, 8, generator=seeded()))
    assert max(ActiveFT(steps=5)(pool, [], 3, seeded()).indices) >= 97
    assert max(ActiveFT(steps=5, start="random")(pool, [], 3, seeded()).indices) < 97
