"""Unlabelled images must pay: mutual learning against its control, on generated scenes."""

from semiseg.datasets.scenes import write_scenes
from tests import tiny

# The first learner learns three scenes by heart. The second is too small to, and so has much to teach it.
RECIPE = {
    "cnn": tiny.NO_BATCHNORM,
    "transformer": tiny.with_args(tiny.VIT, frozen=True),
    "predictor": "cnn",
    "lr": 0.008,
    "ema_decay": 0.8,
    "labeled_loss": {"balance": 0.3},
    "warmup": 0.3,
    "joint": {},
    "rectify": False,
    "photometric": False,
    "cnn_weight": 0.4,
    "cnn_ramp": 0.5,
}


def test_the_weaker_learner_beats_its_control_and_only_through_the_unlabelled_loss(tmp_path, monkeypatch):
    root = write_scenes(tmp_path / "scenes", labeled=3, unlabeled=40, val=1, test=24, size=(64, 64))

    def miou(name, **changes):
        data, trainer = {"batch_size": 4, "scale_range": [1, 1]}, {"max_steps": 120, "log_every_n_steps": 50}
        metrics = tiny.fit(tmp_path / name, "RobustMutualLearning", root, RECIPE | changes, data, trainer)
        return metrics["test/miou_last"]

    mutual, control = miou("mutual"), miou("control", unlabeled_weight=0)
    monkeypatch.setattr(
        "semiseg.lightning_modules.rml.soft_consistency_loss", lambda logits, *_: 0 * logits.sum()
    )
    assert mutual > max(control, miou("without_loss")) + 0.05
