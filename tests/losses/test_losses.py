import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from semiseg.losses import LabeledCriterion, LabeledLoss, class_aware_contrast, consistency_loss
from semiseg.losses.contrastive import balanced_cells
from semiseg.losses.labeled import dice_loss
from semiseg.networks import upsampling
from semiseg.noise import complementary_masks, cutmix
from semiseg.pseudo_labels import PseudoLabels
from semiseg.training.metrics import ConfusionMatrix, class_ious, mean_iou
from semiseg.training.prototypes import Prototypes

sides = st.integers(1, 50)


def enlarge(logits, size):
    return F.interpolate(logits, size, mode="bilinear")


def assert_same_loss(ours, plain, logits):
    torch.testing.assert_close(ours, plain, rtol=1e-4, atol=1e-4)
    gradients = [torch.autograd.grad(loss, logits, retain_graph=True)[0] for loss in (ours, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True, scope="module")
def many_small_tiles():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(upsampling, "CPU_TILE_ELEMENTS", 1)
        yield


@given(st.tuples(sides, sides), st.tuples(sides, sides), st.integers(1, 7), st.integers(1, 2))
def test_tiled_upsampling_equals_the_plain_one(cells, size, classes, label_sets):
    torch.manual_seed(0)
    logits = torch.randn(2, classes, *cells, requires_grad=True)
    labels, weights = torch.randint(classes, (2, label_sets, *size)), torch.rand(2, label_sets, *size)
    full = enlarge(logits, size)
    plain = sum(
        (F.cross_entropy(full, labels[:, k], reduction="none") * weights[:, k]).sum()
        for k in range(label_sets)
    )
    assert_same_loss(upsampling.upsampled_cross_entropy(logits, labels, weights), plain, logits)
    guess, confidence = upsampling.upsampled_argmax(logits, size)
    torch.testing.assert_close(confidence, full.softmax(1).amax(1))
    torch.testing.assert_close(full.gather(1, guess[:, None].long())[:, 0], full.amax(1))


@pytest.fixture
def example():
    torch.manual_seed(0)
    mask = torch.randint(3, (2, 20, 24), dtype=torch.uint8)
    mask[:, :5] = 255
    return (3 * torch.randn(2, 3, 5, 6)).requires_grad_(), mask


@pytest.mark.parametrize("balance", [0, 0.5])
def test_class_weights(example, balance):
    logits, mask = example
    weight = torch.tensor([0.7, 0.2, 0.1]) ** -balance
    plain = F.cross_entropy(enlarge(logits, (20, 24)), mask.long(), weight, ignore_index=255)
    assert_same_loss(LabeledCriterion(LabeledLoss(balance), [70, 20, 10])(logits, mask), plain, logits)


@pytest.mark.parametrize("keep", [1, 650, 10**6])
def test_ohem(example, keep):
    logits, mask = example
    losses = F.cross_entropy(enlarge(logits, (20, 24)), mask.long(), reduction="none", ignore_index=255)
    hardest = losses[mask != 255].sort(descending=True).values
    plain = hardest[: max(keep, int((hardest >= -math.log(0.7)).sum()))].mean()
    ours = LabeledCriterion(LabeledLoss(ohem_threshold=0.7, ohem_keep=keep), [1, 1, 1])(logits, mask)
    assert_same_loss(ours, plain, logits)


def test_dice_skips_absent_classes_and_ignored_pixels():
    probabilities = torch.tensor([[0.8, 0.1, 0.1], [0.3, 0.6, 0.1], [0.1, 0.1, 0.8]])
    loss = dice_loss(probabilities.T.log()[None, :, None], torch.tensor([[[0, 1, 255]]], dtype=torch.uint8))
    assert loss == pytest.approx(1 - (1.6 / 2.1 + 1.2 / 1.7) / 2)


def test_consistency_divides_by_valid_pixels_not_confident_ones(example):
    logits, mask = example
    targets = PseudoLabels(mask % 3, torch.rand(mask.shape), mask != 255)
    losses = F.cross_entropy(enlarge(logits, (20, 24)), targets.labels.long(), reduction="none")
    plain = losses[targets.valid & (targets.confidence >= 0.8)].sum() / targets.valid.sum()
    assert_same_loss(consistency_loss(logits, targets, threshold=0.8), plain, logits)


def test_contrast_matches_the_authors_numbers():
    golden = json.loads(Path(__file__).with_name("ccssl_golden.json").read_text())
    golden = {
        key: torch.tensor(value, dtype=torch.float64) for key, value in golden.items() if key != "source"
    }
    views = golden["z1"].requires_grad_(), golden["z2"].requires_grad_()
    targets = PseudoLabels(golden["pseudo_labels"], golden["confidence"], torch.ones(8, dtype=torch.bool))
    loss = class_aware_contrast(*views, targets, 0.0, float(golden["temperature"]))
    expected = golden["loss_contrastive"], golden["grad_z1"], golden["grad_z2"]
    torch.testing.assert_close((loss, *torch.autograd.grad(loss, views)), expected, atol=1e-6, rtol=0)


@given(st.integers(2, 9), st.floats(0, 1), st.integers(0, 99))
def test_contrast_matches_a_loop_with_the_gate_on(count, gate, seed):
    torch.manual_seed(seed)
    views = F.normalize(torch.randn(2, count, 5), dim=-1).requires_grad_()
    labels, confidence, valid = torch.randint(2, (count,)), torch.rand(count), torch.rand(count) < 0.8
    valid[0] = True
    members = [(view, i) for view in (0, 1) for i in range(count) if valid[i]]
    terms = []
    for anchor in members:
        i, others = anchor[1], [member for member in members if member != anchor]
        log_shares = torch.stack([views[anchor] @ views[other] / 0.07 for other in others]).log_softmax(0)
        alike = [labels[i] == labels[j] and min(confidence[i], confidence[j]) >= gate for _, j in others]
        weights = torch.tensor(
            [
                1 if i == j else confidence[i] * confidence[j] * a
                for (_, j), a in zip(others, alike, strict=True)
            ]
        )
        terms.append(-(weights * log_shares).sum() / weights.sum())
    ours = class_aware_contrast(*views, PseudoLabels(labels, confidence, valid), gate, 0.07)
    assert_same_loss(ours, torch.stack(terms).mean(), views)


def test_cells_are_drawn_in_equal_quotas_and_unused_quota_is_passed_on():
    labels = torch.tensor([0] * 900 + [1] * 90 + [2] * 4 + [3] * 50)
    drawn = balanced_cells(labels, labels != 3, 64)
    assert len(set(drawn.tolist())) == 64
    assert labels[drawn].bincount().tolist() == [30, 30, 4]


def test_rectification_corrects_planted_label_noise():
    torch.manual_seed(0)
    truth = torch.randint(4, (2, 30, 30))
    features = (torch.randn(4, 16)[truth] + 0.3 * torch.randn(2, 30, 30, 16)).permute(0, 3, 1, 2)
    noisy = torch.where(torch.rand(truth.shape) < 0.3, (truth + 1) % 4, truth)
    logits = 2.0 * F.one_hot(noisy, 5).permute(0, 3, 1, 2)
    prototypes = Prototypes(5, 16)
    assert torch.equal(prototypes.rectify(features, logits).argmax(1), noisy)
    prototypes.update(features, noisy)
    assert (noisy == truth).float().mean() < 0.75
    assert (prototypes.rectify(features, logits).argmax(1) == truth).float().mean() > 0.98


def test_cutmix_takes_the_box_from_the_reversed_batch():
    items = torch.arange(2)[:, None, None].expand(2, 4, 4)
    mixed = cutmix(items, torch.tensor([[0, 0.5, 0.5, 1], [0, 0, 0, 0]]))
    assert mixed[0].tolist() == [[0, 0, 1, 1], [0, 0, 1, 1], [0] * 4, [0] * 4] and mixed[1].all()


@given(st.integers(1, 9))
def test_dropout_masks_are_complementary_and_spare_half(images):
    masks = complementary_masks(images, 40, torch.Generator().manual_seed(images))
    assert (masks.sum(0) == 2).all() and (masks[0] == 1).all(1).sum() == images // 2


@pytest.mark.parametrize("deterministic", [False, True])
def test_miou_comes_from_one_matrix_and_skips_absent_classes(deterministic):
    confusion = ConfusionMatrix(3, torch.device("cpu"))
    torch.use_deterministic_algorithms(deterministic)
    try:
        confusion.add(torch.tensor([0, 0, 1, 2]).byte(), torch.tensor([0, 1, 1, 255]).byte())
        confusion.add(torch.tensor([1, 1]).byte(), torch.tensor([1, 1]).byte())
    finally:
        torch.use_deterministic_algorithms(False)
    assert class_ious(confusion.total()) == [0.5, 0.75, None]
    assert mean_iou(confusion.total()) == 0.625
