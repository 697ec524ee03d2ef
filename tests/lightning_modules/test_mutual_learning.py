"""Mutual learning's schedule, its safeguards, and the model that it leaves for use."""

import pytest
import torch

from semiseg.errors import UserError
from semiseg.lightning_modules import RobustMutualLearning
from semiseg.model import Model
from semiseg.training.joint_labels import ClassDamping
from semiseg.training.prototypes import Prototypes
from tests import tiny

RML = "RobustMutualLearning"
JOINT = {"joint": {}, "rectify": False, "warmup": 0.5}


def test_damping_stops_a_lean_from_adding_up():
    """A student that adds a little to its teacher's logit of a rare class, turn after turn."""
    start = torch.stack([torch.zeros(1, 1, 400), torch.linspace(-18, 2, 400).view(1, 1, -1)], dim=1)
    valid, lean = torch.ones(1, 1, 400, dtype=torch.bool), torch.tensor([0, 0.5]).view(2, 1, 1)

    def share_after_training(strength):
        damping, logits = ClassDamping(2, strength), start
        for _ in range(1000):
            bias = damping(start.softmax(1), (2 * logits).softmax(1), valid)
            logits = logits + 0.02 * (lean + bias)
        return float(logits.argmax(1).float().mean())

    assert share_after_training(0) > 0.5
    assert share_after_training(12) == pytest.approx(0.1, abs=0.015)


def test_the_first_batch_does_not_outweigh_the_next_in_a_prototype():
    prototypes, labels = Prototypes(1, 2), torch.zeros(1, 4, 4, dtype=torch.long)
    for direction in torch.eye(2):
        prototypes.update(direction.view(1, 2, 1, 1).expand(1, 2, 4, 4), labels)
    assert float(prototypes.means[0, 1] / prototypes.means[0, 0]) == pytest.approx(1, abs=0.02)


def test_prototypes_learn_from_the_labels_during_the_warm_up(tmp_path, scenes):
    tiny.fit(tmp_path / "run", RML, scenes, {"warmup": 1.0})
    assert tiny.weights(tmp_path / "run")["prototypes.cnn.known"].sum() >= 2


def test_the_reference_is_frozen_when_the_warm_up_ends_and_the_cnn_ramps_up(tmp_path, scenes, monkeypatch):
    seen, joint_labels = [], RobustMutualLearning.joint_labels

    def watching(self, *args):
        reference, live = self.warmup_teachers["transformer"], self.teachers["transformer"]
        seen.append(
            (self.teacher_weights()["cnn"], reference.classifier.weight.equal(live.classifier.weight))
        )
        return joint_labels(self, *args)

    monkeypatch.setattr(RobustMutualLearning, "joint_labels", watching)
    model = JOINT | {"cnn_weight": 0.4, "cnn_ramp": 0.5}
    tiny.fit(tmp_path / "run", RML, scenes, model, trainer={"max_steps": 8})
    assert seen == [(0, True), (0.2, False), (0.4, False), (0.4, False)]


def test_the_model_for_use_carries_only_its_predictor(tmp_path, scenes):
    run = tmp_path / "run"
    metrics = tiny.fit(run, RML, scenes, JOINT | {"predictor": "transformer"})
    assert metrics["network"] == "transformer" and "val/miou/cnn" not in metrics
    assert all(key.startswith("teachers.transformer.") for key in tiny.weights(run, "best"))
    best, last, image = (
        run / "checkpoints/best.ckpt",
        run / "checkpoints/last.ckpt",
        "images/val/val_0000.png",
    )
    assert (Model(best)(scenes / image) == Model(last)(scenes / image)).all()
    assert list(Model(last, "cnn").networks) == ["cnn"]
    assert list(RobustMutualLearning.load_from_checkpoint(last).students) == ["cnn", "transformer"]
    for load in (lambda: Model(best, "cnn"), lambda: RobustMutualLearning.load_from_checkpoint(best)):
        with pytest.raises(UserError, match=r"last\.ckpt"):
            load()


def test_a_warm_start_takes_both_learners_from_the_round_before(tmp_path, scenes):
    options = tiny.config(tmp_path / "run", RML, scenes, JOINT | {"predictor": "transformer", "lr": 0})
    tiny.run("rounds", *options, "--data.labeled_fraction=0.5", "--simulate", "--rounds=1", "--budget=1")
    last = tmp_path / "run/round_00/checkpoints/last.ckpt"
    content = torch.load(last)
    content["state_dict"]["teachers.cnn.classifier.weight"].fill_(0.25)
    torch.save(content, last)
    settings = tmp_path / "run/rounds.yaml"
    settings.write_text(settings.read_text().replace("warm_start: false", "warm_start: true"))
    tiny.run("rounds", "--config", settings, "--rounds=2")
    assert (tiny.weights(tmp_path / "run/round_01")["students.cnn.classifier.weight"] == 0.25).all()


def test_without_a_cnn_the_transformer_teaches_itself(tmp_path, scenes):
    tiny.fit(tmp_path / "run", RML, scenes, JOINT | {"cnn": None})
    assert [*tiny.history(tmp_path / "run")["loss/unlabeled"]] == [3, 4]


def test_the_last_step_is_tested_too(tmp_path, scenes, monkeypatch):
    falling = iter(range(100, 0, -1))
    monkeypatch.setattr(RobustMutualLearning, "val_miou", property(lambda _: next(falling)))
    metrics = tiny.fit(tmp_path / "run", RML, scenes, {"lr": 0.03}, trainer={"val_check_interval": 1})
    tiny.run(
        "test", "--ckpt_path", tmp_path / "run/checkpoints/last.ckpt", "--output", tmp_path / "last.json"
    )
    assert metrics["best_step"] == 1 and metrics["test/miou_last"] != metrics["test/miou"]
    assert metrics["test/miou_last"] == pytest.approx(
        tiny.read(tmp_path / "last.json")["test/miou"], abs=0.01
    )


def test_the_contrastive_weight_is_not_multiplied_by_the_unlabelled_one(tmp_path, scenes):
    tiny.fit(tmp_path / "run", "FixMatchCCSSL", scenes, {"unlabeled_weight": 0.3})
    loss = {key.removeprefix("loss/"): values[4] for key, values in tiny.history(tmp_path / "run").items()}
    assert loss["total"] == pytest.approx(loss["labeled"] + 0.3 * loss["unlabeled"] + loss["contrast"])


def test_a_lone_unlabelled_image_is_reported(tmp_path, scenes, capsys):
    tiny.fit(tmp_path / "run", "FixMatch", scenes, data={"unlabeled_batch_size": 1})
    assert "data.unlabeled_batch_size=2" in capsys.readouterr().err
