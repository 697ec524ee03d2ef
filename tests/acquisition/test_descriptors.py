import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from semiseg.acquisition import Descriptors, describe, embed
from semiseg.errors import UserError


def one_hot_logits(classes, count):
    return 200.0 * F.one_hot(classes, count).permute(2, 0, 1)


def test_confusion_matches_the_authors(golden):
    case = golden["cdal_features"]
    described = Descriptors.stack([describe(logits, logits) for logits in case.logits])
    for pool in described, Descriptors.from_probabilities(case.logits.softmax(1).numpy()):
        assert torch.equal(pool.confusion.shares > 0, case.present)
        assert_close(pool.confusion.rows.double(), case.confusion[case.present], atol=1e-6, rtol=0)


def test_uncertainty_is_the_mean_over_pixels(seeded):
    logits = torch.randn(4, 5, 6, generator=seeded())
    summary = describe(logits, logits)
    pixels = logits.softmax(0).flatten(1).T
    assert_close(summary["entropy"], torch.distributions.Categorical(pixels).entropy().mean())
    assert_close(summary["margin"], -pixels.topk(2).values.diff().mean())


def test_certain_predictions_give_finite_rows():
    logits = one_hot_logits(torch.tensor([[0, 2], [2, 2]]), 3)
    summary = describe(logits, logits)
    assert_close(summary["confusion"], torch.eye(3)[[0, 2]])
    assert summary["shares"].tolist() == [0.25, 0, 0.75]
    assert len(summary["regions"]) == 1


def test_summary_ignores_resolution_and_autocast(seeded):
    logits = torch.randn(3, 12, 12, generator=seeded())
    doubled = logits.repeat_interleave(2, 1).repeat_interleave(2, 2)
    with torch.autocast("cpu"):
        large = describe(doubled, doubled)
    small = describe(logits, logits)
    assert_close(large, small)


def test_regions_match_a_loop(seeded):
    predicted = torch.tensor([0] * 30 + [1] * 9 + [2] * 14 + [3] * 11).view(8, 8)
    features = torch.randn(6, 8, 8, generator=seeded())
    labels = torch.randint(4, (8, 8), generator=seeded()).byte()
    labels[0], labels[predicted == 3] = 255, 255
    mask = labels.repeat_interleave(3, 0).repeat_interleave(2, 1)
    summary = describe(features, one_hot_logits(predicted, 4), mask)
    # Class 1 is too small, and class 3 is wholly ignored.
    for kept, vector, histogram in zip([0, 2], summary["regions"], summary["histograms"], strict=True):
        assert_close(vector, F.normalize(features[:, predicted == kept].mean(1), dim=0))
        inside = labels[(predicted == kept) & (labels != 255)]
        assert_close(histogram, inside.bincount(minlength=4) / len(inside))


def test_an_image_has_at_most_16_regions():
    logits = one_hot_logits(torch.arange(20).expand(12, 20), 20)
    assert len(describe(logits, logits)["regions"]) == 16


def test_a_mask_of_other_classes_is_refused():
    with pytest.raises(UserError, match="class 7"):
        describe(torch.ones(2, 4, 4), torch.ones(3, 4, 4), torch.full((4, 4), 7).byte())


def test_embedding_keeps_layout_and_weighs_its_parts_equally(seeded):
    features = torch.randn(6, 4, 4, generator=seeded())
    whole, cells, token = embed(features, torch.ones(6)).split([6, 24, 6])
    assert_close(torch.stack([whole.norm(), cells.norm(), token.norm()]), torch.ones(3))
    flipped = embed(features.flip(1))
    assert_close(flipped[:6], whole)
    assert_close(flipped[6:], cells.roll(12))


def test_stack_puts_histograms_with_their_images(scenes):
    regions = scenes(3, 2, masked={1, 4}).regions
    assert torch.equal(regions.histograms.any(1), (regions.images == 1) | (regions.images == 4))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Descriptors.from_embeddings(np.ones(5)), r"\[N, E\]"),
        (lambda: Descriptors.from_embeddings([[0, np.nan]]), "NaN"),
        (lambda: Descriptors.from_confusion(np.ones((2, 3, 3))), "distribution"),
        (lambda: Descriptors.from_confusion(np.eye(2)[None], shares=[[1, 0]]), "shares"),
        (lambda: Descriptors.from_confusion(np.eye(2)[None], embeddings=np.eye(2)), "2 of 1"),
        (lambda: Descriptors.from_probabilities(np.ones((1, 3, 2, 2))), "softmax"),
        (lambda: Descriptors.stack([{"embedding": torch.ones(2)}, {}]), "1 of 2"),
        (lambda: Descriptors.stack([describe(*torch.full((2, 3, 4, 4), torch.nan))]), "diverged"),
    ],
)
def test_bad_arrays_are_refused(build, message):
    with pytest.raises(UserError, match=message):
        build()
