import os
import re
import shutil
import signal
import statistics
import struct

import pytest
import pytorch_lightning as pl
from wandb.proto.wandb_internal_pb2 import Record

from semiseg.callbacks.health import check_classes, check_collapse, check_merging
from tests import tiny


def records(path):
    """The records of an offline run, which is a LevelDB log after a 7-byte header."""
    data, place, pending = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if (left := 32768 - place % 32768) < 7:
            place += left
            continue
        _, length, kind = struct.unpack_from("<IHB", data, place)
        pending += data[place + 7 : place + 7 + length]
        place += 7 + length
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def test_a_restarted_job_goes_on_in_one_offline_wandb_run(tmp_path, scenes, monkeypatch, capsys):
    def stop_at_two(self, trainer, *_):
        if trainer.global_step == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    monkeypatch.setenv("NETRC", str(tmp_path / "no netrc"))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    config = tiny.config(tmp_path / "run", "RobustMutualLearning", scenes, data={"labeled_fraction": 0.5})
    options = ["rounds", *config, "--config", "wandb", "--budget=1", "--rounds=2", "--simulate"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(pl.Callback, "on_train_batch_start", stop_at_two)
        tiny.run(*options)
    tiny.run(*options)
    assert "wandb sync" in capsys.readouterr().err

    files = sorted((tmp_path / "run").glob("round_*/wandb/offline-run-*/*.wandb"))
    logs = [[*records(path)] for path in files]
    runs = [next(record.run for record in log if record.HasField("run")) for log in logs]
    assert runs[0].run_id == runs[-2].run_id != runs[-1].run_id and len(runs) > 2
    assert len({run.run_group for run in runs}) == 1 and runs[0].run_group
    items = [item for record in logs[-1] for item in record.history.item]
    keys = {item.key or item.nested_key[0] for item in items}
    assert keys >= {
        *("loss/total", "lr/heads", "speed/images_per_second", "speed/data_wait", "speed/memory_gb"),
        *(
            "val/miou",
            "val/iou/sky",
            "val/confusion",
            "test/miou",
            "images/labeled",
            "rounds/miou_against_labels_table",
        ),
        *(
            "pseudo/accepted/sky",
            "pseudo/total_variation",
            "pictures/validation",
            "pictures/pseudo_labels",
            "query/images",
        ),
    }
    media = files[-1].parent / "files/media"
    assert len([*media.rglob("*.mask.png")]) >= 3
    assert tiny.queries(tmp_path / "run")[1][0] in next(media.rglob("query/images*.json")).read_text()


def test_without_the_overlay_there_are_csv_logs_and_no_wandb(trained):
    assert (trained / "logs/version_0/metrics.csv").exists() and not [*trained.glob("wandb*")]


def test_health_rules():
    assert check_collapse(0.3, 0.6) and not check_collapse(0.55, 0.6)
    assert check_merging(0.0001) and not check_merging(0.1) and not check_merging(None)
    assert [*check_classes(["road", "crack", "absent"], [990, 10, 0], [100_000, 3, 0])] == ["class crack"]
    assert not check_classes(["road", "crack"], [990, 10], [1000, 4])
    assert not check_classes(["road", "crack"], None, [100_000, 3])


def test_report_pools_seeds_only_and_keeps_text_as_text(tmp_path, scenes):
    root = shutil.copytree(scenes, tmp_path / "data")
    (root / "classes.txt").write_text("<script>x</script>\n$\\frac$\npond\ntree\nhouse\n")
    variants = {
        "a": [],
        "b": ["--seed_everything=1"],
        "c": ["--model.threshold=1"],
        "d": ["--model.inference.window=64"],
    }
    for name, options in variants.items():
        tiny.run("fit", *tiny.config(tmp_path / name, root=root), *options)
    tiny.run("report", *(tmp_path / name for name in variants), "--output", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    tables = re.findall(r"<thead>.*?</thead>", page, re.S)
    assert [re.findall(r'"col">(.*?)<', table) for table in tables] == [["a, b", "c"], ["d"]]
    scores = [tiny.read(tmp_path / name / "metrics.json")["test/miou"] for name in "ab"]
    assert f"{statistics.mean(scores):.3f} ± {statistics.stdev(scores):.3f}" in page
    assert "no pseudo-label was confident enough" in page
    assert (
        "<script>" not in page and "&lt;script&gt;" in page and not re.search(r'(src|href)="(?!data:)', page)
    )
