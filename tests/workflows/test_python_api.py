import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image

import semiseg
from semiseg.acquisition.strategies import ActiveFT
from semiseg.lightning_modules import FixMatch
from semiseg.networks import LightViT
from tests import tiny

QUICK = {"max_steps": 3, "enable_progress_bar": False, "accelerator": "cpu"}


def process_state():
    loggers = ("", "semiseg", "pytorch_lightning", "lightning_fabric", "timm")
    return {
        "environment": dict(os.environ),
        "path": [*sys.path],
        "arguments": [*sys.argv],
        "folder": os.getcwd(),
        "warnings": [*warnings.filters],
        "loggers": [
            (each.level, [*each.handlers], each.propagate) for each in map(logging.getLogger, loggers)
        ],
        "signals": [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)],
        "random": (random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()),
        "torch": (
            torch.get_num_threads(),
            torch.is_grad_enabled(),
            torch.are_deterministic_algorithms_enabled(),
            torch.backends.cudnn.benchmark,
        ),
    }


def test_a_whole_job_returns_its_results_and_leaves_the_process_alone(tmp_path, scenes, capsys):
    fit, check, select, import_labels = semiseg.fit, semiseg.check, semiseg.select, semiseg.import_labels
    before, data, run = process_state(), {"root": scenes}, tmp_path / "run"
    assert check(data).unlabeled == 12

    first = fit(config="quickstart", data=data, run_dir=run, trainer=QUICK | {"deterministic": True})
    assert first.finished and first.metrics == tiny.read(run / "metrics.json")
    assert len(first.query.images) == 8
    query = select(data=data, run_dir=run, budget=2, ckpt_path=first.checkpoint, format="folder")
    imported = import_labels(query.export, query.run_dir, accept_unchanged=True)
    assert imported.new == query.images and imported.pending == first.query.images

    second = fit("quickstart", data=data, run_dir=tmp_path / "second", labels_from=run, trainer=QUICK)
    assert second.metrics["images/labeled"] == 6
    for split, score in (("val", semiseg.validate), ("test", semiseg.test)):
        scores = score(second.checkpoint, trainer={"enable_progress_bar": False, "accelerator": "cpu"})
        assert scores[f"{split}/miou"] == pytest.approx(second.metrics[f"{split}/miou"])
    predicted = semiseg.predict(second.checkpoint, scenes / "images/test", tmp_path / "masks")
    assert len(predicted.masks) == 3 and all(mask.is_file() for mask in predicted.masks.values())
    assert "mIoU" in semiseg.report([run, second.run_dir], output=tmp_path / "page.html").read_text()
    assert process_state() == before and not capsys.readouterr().out


def test_python_and_the_shell_train_the_same_run(tmp_path, scenes):
    options = tiny.config(tmp_path / "shell", root=scenes)
    tiny.run("fit", *options, "--model.lr=0.01", "--model.network.width=16", "--seed_everything=3")
    model = {"lr": 0.01, "network": {"width": 16}}
    semiseg.fit(options[1], run_dir=tmp_path / "python", model=model, seed_everything=3)
    assert tiny.same_weights(tiny.weights(tmp_path / "shell"), tiny.weights(tmp_path / "python"))
    assert semiseg.fit(tmp_path / "shell/config.yaml").run_dir == tmp_path / "shell"


def test_classes_and_objects_stand_for_their_class_paths(tmp_path, scenes):
    network = LightViT(encoder="test_vit", weights=False, width=8)
    result = semiseg.rounds(
        model={"class_path": FixMatch, "init_args": {"network": network, "lr": np.float32(0.5)}},
        data={"root": scenes, "crop_size": 64, "labeled_fraction": 0.5},
        trainer=QUICK,
        strategy=ActiveFT(steps=2),
        budget=1,
        rounds=2,
        simulate=True,
        run_dir=tmp_path,
    )
    assert result.status == "finished" and [fit.metrics["images/labeled"] for fit in result.fits] == [2, 3]
    assert tiny.read(tmp_path / "round_00/query.json")["strategy"] == "activeft"
    assert semiseg.rounds(tmp_path / "rounds.yaml") == result


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"rundir": "x"}, "Did you mean run_dir"),
        ({"data": {"batchsize": 2}}, "Did you mean --data.batch_size"),
        ({"model": {"treshold": 0.5}}, "Did you mean threshold"),
        ({"trainer": {"max_steps": "many"}}, "max_steps.*many"),
        ({"trainer": {"callbacks": [pl.callbacks.Timer()]}}, "class_path"),
        ({"data": {"root": "nowhere"}}, "nowhere"),
    ],
)
def test_a_mistake_raises_and_does_not_exit(tmp_path, arguments, message):
    fit = semiseg.fit
    before = process_state()
    with pytest.raises(semiseg.UserError, match=message):
        fit("quickstart", **{"run_dir": tmp_path} | arguments)
    assert process_state() == before


def test_ctrl_c_saves_and_raises_and_the_same_call_resumes(tmp_path, scenes, monkeypatch):
    def interrupt(*_):
        os.kill(os.getpid(), signal.SIGINT)

    config = tiny.config(tmp_path / "run", root=scenes)[1]
    with monkeypatch.context() as patch, pytest.raises(semiseg.Interrupted, match="saving step 1"):
        patch.setattr(FixMatch, "on_train_batch_start", interrupt)
        semiseg.fit(config, run_dir=tmp_path / "run")
    assert semiseg.fit(config, run_dir=tmp_path / "run").finished
    assert [*tiny.history(tmp_path / "run")["loss/total"]] == [1, 2, 3, 4]


def test_a_fit_runs_in_a_thread(tmp_path, scenes):
    config = tiny.config(tmp_path / "run", root=scenes)[1]
    thread = threading.Thread(target=semiseg.fit, args=[config], kwargs={"run_dir": tmp_path / "run"})
    thread.start()
    thread.join()
    assert tiny.read(tmp_path / "run/metrics.json")["finished"]


def test_a_model_takes_an_image_in_any_form(trained, scenes):
    model, path = semiseg.Model(trained / "checkpoints/best.ckpt"), scenes / "images/val/val_0000.png"
    picture, expected = Image.open(path), model(path)
    pixels = np.asarray(picture)
    tensor = torch.tensor(pixels).permute(2, 0, 1)
    forms = [str(path), picture, picture.convert("RGBA"), pixels, tensor, tensor / 255, tensor.float()]
    assert len(np.unique(expected)) > 1
    np.testing.assert_array_equal(model(forms), [expected] * len(forms))
    np.testing.assert_array_equal(model(torch.stack([tensor, tensor])), [expected] * 2)
    with pytest.raises(semiseg.UserError, match="normalises them itself"):
        model(tensor / 64 - 2)
    with pytest.raises(semiseg.UserError, match="height x width x 3"):
        model(tensor.numpy())


def test_a_script_without_a_main_guard_runs_once_with_loader_workers(tmp_path, scenes):
    config = tiny.config(tmp_path / "config", "FixMatch", scenes)
    script = tmp_path / "script.py"
    script.write_text(
        "import semiseg\n"
        "print('The script has begun.')\n"
        f"semiseg.fit({str(config[1])!r}, data={{'num_workers': 1}}, run_dir={str(tmp_path / 'run')!r})\n"
    )
    output = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True).stdout
    assert output.count("The script has begun.") == 1
    assert (tmp_path / "run/metrics.json").exists()
