"""Each method's whole step, against its equations written out image by image."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from tests import tiny

RML = "RobustMutualLearning"
SIDE = 96
VIT = tiny.NO_BATCHNORM
PAIR = {"cnn": tiny.with_args(tiny.VIT), "transformer": VIT}


def parts(tmp_path, scenes, name, **model):
    """A method whose teachers differ from their students, and whose networks treat each image alone."""
    method, batch = tiny.parts(
        tmp_path / "run", name, scenes, model, data={"batch_size": 4, "crop_size": SIDE}
    )
    for key, weight in method.named_parameters():
        if key.endswith("classifier.weight"):
            weight.data.normal_(std=3)
    return method.eval(), batch


def full(logits):
    return F.interpolate(logits, (SIDE, SIDE), mode="bilinear")


def pasted(items, boxes):
    """CutMix: a cell is the partner's if its centre lies in the box."""
    mixed, (height, width) = items.clone(), items.shape[-2:]
    for index, (top, left, bottom, right) in enumerate(boxes.tolist()):
        rows = [row for row in range(height) if top <= (row + 0.5) / height < bottom]
        columns = [column for column in range(width) if left <= (column + 0.5) / width < right]
        for row in rows:
            mixed[index, ..., row, columns] = items[len(items) - 1 - index, ..., row, columns]
    return mixed


def labelled_loss(student, labeled):
    return F.cross_entropy(full(student(labeled.image).logits), labeled.mask.long(), ignore_index=255)


def pseudo_label_loss(logits, labels, confidence, pool, box, threshold):
    labels, confidence, valid = (pasted(each, box) for each in (labels, confidence, pool.valid))
    total = 0
    for index, image_logits in enumerate(full(logits)):
        pixels = F.cross_entropy(image_logits[None], labels[index][None], reduction="none")[0]
        total = total + pixels[valid[index] & (confidence[index] >= threshold)].sum()
    return total / valid.sum()


def median_threshold(method, confidence):
    method.threshold = float(confidence.median()) + 1e-4
    return method.threshold


def assert_same_step(method, ours, plain):
    ours = sum(ours.values())
    torch.testing.assert_close(ours, plain)
    trained = [weight for weight in method.parameters() if weight.requires_grad]
    gradients = [torch.autograd.grad(loss, trained) for loss in (ours, plain)]
    torch.testing.assert_close(*gradients, atol=2e-4, rtol=2e-3)


@pytest.mark.parametrize(
    ("name", "weight"), [("Supervised", 1), ("FixMatch", 0.5), ("UniMatchV2", 0.5), ("FixMatchCCSSL", 1)]
)
def test_the_control_weighs_the_labels_as_its_method_does(tmp_path, scenes, name, weight):
    method, batch = parts(tmp_path, scenes, name, network=VIT)
    expected = weight * labelled_loss(method.student, batch.labeled)
    torch.testing.assert_close(method.labeled_losses(batch.labeled), {"labeled": expected})
    torch.testing.assert_close(method.step_losses(batch)["labeled"], expected)


def test_fixmatch(tmp_path, scenes):
    method, batch = parts(tmp_path, scenes, "FixMatch", network=VIT)
    (labeled, pool), box = batch, batch.unlabeled.box[0]
    assert box.any() and not pool.valid.all()
    confidence, labels = full(method.teacher(pool.weak).logits).softmax(1).max(1)
    threshold = median_threshold(method, confidence)
    on_strong = method.student(pasted(pool.strong[0], box)).logits
    unlabelled = pseudo_label_loss(on_strong, labels, confidence, pool, box, threshold)
    assert_same_step(method, method.losses(batch), (labelled_loss(method.student, labeled) + unlabelled) / 2)


def test_unimatch_v2(tmp_path, scenes):
    method, batch = parts(tmp_path, scenes, "UniMatchV2")
    (labeled, pool), student = batch, method.student
    confidence, labels = full(method.teacher(pool.weak).logits).softmax(1).max(1)
    threshold = median_threshold(method, confidence)
    factors = method.channel_factors(pool, 64).view(2, 4, 64, 1, 1)
    plain = labelled_loss(student, labeled) / 2
    for strong, box, factor in zip(pool.strong, pool.box, factors, strict=True):
        encoding = student.encode(pasted(strong, box))
        logits = student.decode(encoding._replace(maps=[level * factor for level in encoding.maps])).logits
        plain = plain + pseudo_label_loss(logits, labels, confidence, pool, box, threshold) / 4
    assert_same_step(method, method.losses(batch), plain)


def test_fixmatch_with_ccssl(tmp_path, scenes, monkeypatch):
    method, batch = parts(tmp_path, scenes, "FixMatchCCSSL", contrast={"gate": 0.6, "weight": 0.3})
    drawn = torch.arange(5, 4 * (SIDE // 4) ** 2, 113)
    monkeypatch.setattr("semiseg.losses.contrastive.balanced_cells", lambda *_: drawn)
    (labeled, pool), box = batch, batch.unlabeled.box[0]
    confidence, labels = full(method.teacher(pool.weak).logits).softmax(1).max(1)
    threshold = median_threshold(method, confidence)
    first, second = (method.student(pasted(view, box)) for view in pool.strong)
    plain = labelled_loss(method.student, labeled)
    plain = plain + pseudo_label_loss(first.logits, labels, confidence, pool, box, threshold)

    q, y, valid = (pasted(each, box)[:, 2::4, 2::4].flatten() for each in (confidence, labels, pool.valid))
    embedded = {}
    for view, output in enumerate((first, second)):
        cells = output.features.movedim(1, -1).flatten(0, 2)
        for cell in drawn[valid[drawn]].tolist():
            embedded[cell, view] = F.normalize(method.heads["contrast"].project(cells[cell]), dim=0)
    terms = []
    for (i, view), anchor in embedded.items():
        others = [(j, other) for (j, other_view), other in embedded.items() if (j, other_view) != (i, view)]
        similarities = torch.stack([anchor @ other / 0.07 for _, other in others])
        weights = torch.tensor(
            [1 if i == j else q[i] * q[j] * (y[i] == y[j] and min(q[i], q[j]) >= 0.6) for j, _ in others]
        )
        terms.append(similarities.logsumexp(0) - weights @ similarities / weights.sum())
    assert_same_step(method, method.losses(batch), plain + 0.3 * torch.stack(terms).mean())


def test_cached(tmp_path, scenes):
    method, whole = parts(tmp_path, scenes, "Cached", threshold=0.7)
    labeled, pool = batch = method.feature_crops(whole)
    teacher_logits = method.teacher(pool.weak).logits
    soft = (teacher_logits / 0.5).softmax(1) * (teacher_logits.softmax(1).amax(1, keepdim=True) >= 0.7)
    on_strong = method.student(pool.strong[0].apply(lambda maps: pasted(maps, pool.box[0]))).logits
    unlabelled = -(pasted(soft, pool.box[0]) * on_strong.log_softmax(1)).sum(1).mean()
    assert_same_step(method, method.losses(batch), labelled_loss(method.student, labeled) + unlabelled)


def prototypes_of(features, labels):
    """Each class's mean unit feature over some batches, or None if it has fewer than ten cells."""
    cells = F.normalize(torch.cat([each.movedim(1, -1).flatten(0, 2) for each in features]), dim=1)
    labels = torch.cat([each.flatten() for each in labels])
    members = [cells[labels == index] for index in range(5)]
    return [F.normalize(each.sum(0), dim=0) if len(each) >= 10 else None for each in members]


def at_cells(maps, like):
    return F.interpolate(maps[:, None].float(), like.shape[-2:], mode="nearest-exact")[:, 0].to(maps.dtype)


@pytest.mark.parametrize("cnn_weight", [0.5, 0.2])
def test_robust_mutual_learning_as_published(tmp_path, scenes, cnn_weight):
    method, batch = parts(tmp_path, scenes, RML, **PAIR, threshold=0.6, cnn_weight=cnn_weight)
    (labeled, pool), box = batch, batch.unlabeled.box[0]
    targets = {}
    for name, teacher in method.teachers.items():
        on_labeled, (features, logits) = teacher(labeled.image).features, teacher(pool.weak)
        predicted = logits.argmax(1).masked_fill(~at_cells(pool.valid, logits), 255)
        prototypes = prototypes_of([on_labeled, features], [at_cells(labeled.mask, logits), predicted])
        unit = F.normalize(features, dim=1)
        known = {c: (unit - p[:, None, None]).norm(dim=1) for c, p in enumerate(prototypes) if p is not None}
        distances = torch.stack([known.get(c, sum(known.values()) / len(known)) for c in range(5)], dim=1)
        frozen = method.stage_teachers[name](pool.weak).logits
        confidence, labels = full(frozen - distances / 0.1).softmax(1).max(1)
        before = full(frozen).softmax(1).amax(1)
        assert ((confidence >= 0.6) & (before < 0.6)).any()  # These must not count.
        targets[name] = labels, confidence.minimum(before)

    plain = 0
    for student in method.students.values():
        on_strong = student(pasted(pool.strong[0], box)).logits
        plain = plain + labelled_loss(student, labeled)
        for name, weight in (("cnn", cnn_weight), ("transformer", 1 - cnn_weight)):
            plain = plain + 2 * weight * pseudo_label_loss(on_strong, *targets[name], pool, box, 0.6)
    assert_same_step(method, method.losses(batch), plain)


def test_direct_mutual_learning_keeps_the_average_and_the_weight(tmp_path, scenes):
    method, batch = parts(tmp_path, scenes, RML, **PAIR, indirect=False, rectify=False)
    (labeled, pool), box = batch, batch.unlabeled.box[0]
    assert method.ema_decay == 0.996
    plain = 0
    for student, other in itertools.permutations(method.students.values()):
        confidence, labels = full(other(pool.weak).logits.detach()).softmax(1).max(1)
        on_strong = student(pasted(pool.strong[0], box)).logits
        plain = plain + labelled_loss(student, labeled)
        plain = plain + 2 * pseudo_label_loss(on_strong, labels, confidence, pool, box, 0)
    assert_same_step(method, method.losses(batch), plain)


def test_mutual_learning_with_joint_labels(tmp_path, scenes):
    joint = {"temperature": 0.5, "damping": 0.4, "dice": 0.7}
    method, batch = parts(tmp_path, scenes, RML, **PAIR, rectify=False, joint=joint, cnn_weight=0.3)
    (labeled, pool), box = batch, batch.unlabeled.box[0]
    vit = method.teachers["transformer"](pool.weak).logits

    def on_grid(logits):
        return F.interpolate(logits, vit.shape[-2:], mode="bilinear").log_softmax(1)

    valid = at_cells(pool.valid, vit)
    log_joint = (
        0.3 * on_grid(method.teachers["cnn"](pool.weak).logits).exp() + 0.7 * on_grid(vit).exp()
    ).log()
    reference = method.warmup_teachers["transformer"](pool.weak).logits.softmax(1)
    bias = torch.zeros(5, 1, 1)
    for index in range(5):
        was, now = (
            0.02 * (p[:, index] * valid).mean() + 1e-5 for p in (reference, (2 * log_joint).softmax(1))
        )
        bias[index] = min(0, max(-1.5, 0.4 * (was / now).log()))
    assert bias.min() < 0 == bias.max()
    soft = pasted(((log_joint + bias) / 0.5).softmax(1) * valid[:, None], box)

    plain = 0
    for student in method.students.values():
        on_strong = on_grid(student(pasted(pool.strong[0], box)).logits)
        plain = plain + labelled_loss(student, labeled) - (soft * on_strong).sum() / pasted(valid, box).sum()
        p = on_strong.exp() * pasted(valid, box)[:, None]
        present = [(p[:, c], soft[:, c]) for c in range(5) if soft[:, c].sum() >= 8]
        plain = plain + 0.7 * sum(1 - 2 * (a * b).sum() / (a + b).sum() for a, b in present) / len(present)
    assert_same_step(method, method.losses(batch), plain)
