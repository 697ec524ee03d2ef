import re

import pytest

from tests import tiny


def test_the_control_is_the_run_on_labels_alone_and_the_report_takes_differences_from_it(
    tmp_path, scenes, capsys
):
    run, options = (
        tmp_path / "run",
        [*tiny.config(tmp_path / "run", "Cached", scenes), "--config=acquire/activeft"],
    )
    tiny.run("fit", *options)
    before = (run / "checkpoints/best.ckpt").read_bytes()
    capsys.readouterr()
    tiny.run("fit", *options, "--control")
    printed = capsys.readouterr().out
    alone = tiny.fit(tmp_path / "alone", "Cached", scenes, {"unlabeled_weight": 0})
    assert tiny.same_weights(tiny.weights(run / "control"), tiny.weights(tmp_path / "alone"))
    assert not tiny.same_weights(tiny.weights(run / "control"), tiny.weights(run))
    assert (run / "checkpoints/best.ckpt").read_bytes() == before and not (
        run / "control/query.json"
    ).exists()

    tiny.run("report", run)
    page, ours = (run / "report.html").read_text(), tiny.read(run / "metrics.json")
    for name, key in (("sky", "test/iou/sky"), ("field", "test/iou/field"), ("mIoU", "test/miou")):
        assert f"{ours[key] - alone[key]:+.4f}" in printed
        assert f"{ours[key] - alone[key]:+.3f}" in re.search(f"{name}</th>.*?</tr>", page, re.DOTALL)[0]
    tiny.run("fit", *options, "--control")
    assert capsys.readouterr().err.count("has finished") == 2


def test_the_control_waits_for_a_run_that_is_out_of_time(tmp_path, scenes):
    tiny.run(
        "fit",
        *tiny.config(tmp_path / "run", root=scenes),
        "--control",
        "--trainer.max_time={microseconds: 1}",
    )
    assert (tmp_path / "run/metrics.json").exists() and not (tmp_path / "run/control").exists()


def test_two_ranks_train_the_control_together(tmp_path, scenes):
    options = tiny.config(tmp_path / "run", "Cached", scenes)
    output = tiny.finish(tiny.start("fit", *options, "--control", "--trainer.devices=2"))
    assert (
        output.count("with unlabelled") == 1 and tiny.read(tmp_path / "run/control/metrics.json")["finished"]
    )


@pytest.mark.parametrize(("method", "model"), [("Supervised", {}), ("FixMatch", {"unlabeled_weight": 0})])
def test_a_run_on_labels_alone_has_no_control(tmp_path, scenes, refused, method, model):
    assert "--control" in refused("fit", *tiny.config(tmp_path / "run", method, scenes, model), "--control")
    assert not (tmp_path / "run/checkpoints").exists()
