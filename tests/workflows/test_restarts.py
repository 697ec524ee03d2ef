import errno
import os
import random
import shutil
import signal
import time

import pytest
import pytorch_lightning as pl
import torch

from semiseg.lightning_modules import FixMatch
from semiseg.runs.folder import RunFolder
from tests import tiny

KILLS = int(os.environ.get("SEMISEG_TEST_KILLS", 2))
RML = "RobustMutualLearning"


def wait_for(condition, process):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None, process.communicate()[0]
        assert time.monotonic() < deadline
        time.sleep(0.01)


def assert_same_run(first, second):
    assert all(
        tiny.same_weights(tiny.weights(first, name), tiny.weights(second, name)) for name in ("last", "best")
    )
    assert tiny.read(first / "metrics.json") == tiny.read(second / "metrics.json")


@pytest.mark.parametrize(
    ("name", "batches", "parts"),
    [*((name, 4, 1) for name in tiny.METHODS), (RML, 3, 1), (RML, 7, 1), (RML, 7, 2), (RML, 6, 2)],
)
def test_a_signalled_run_saves_and_goes_on_to_the_same_bits(
    tmp_path, scenes, monkeypatch, name, batches, parts
):
    def signal_once(self, trainer, module, batch, index):
        if index + 1 == batches:
            os.kill(os.getpid(), signal.SIGUSR1)

    trainer = {"max_steps": 7, "val_check_interval": 3, "accumulate_grad_batches": parts}
    tiny.fit(tmp_path / "alone", name, scenes, trainer=trainer)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(pl.Callback, "on_train_batch_start", signal_once)
        tiny.fit(tmp_path / "run", name, scenes, trainer=trainer)
    assert stop.value.code == 128 + signal.SIGUSR1
    assert torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] == -(-batches // parts)
    tiny.fit(tmp_path / "run", name, scenes, trainer=trainer)
    assert_same_run(tmp_path / "run", tmp_path / "alone")
    histories = [tiny.history(tmp_path / folder) for folder in ("run", "alone")]
    assert histories[0]["val/miou"] == histories[1]["val/miou"] and [*histories[0]["val/miou"]] == [3, 6, 7]


def test_a_signal_stops_the_run_after_a_library_has_taken_the_handler(tmp_path, scenes, monkeypatch):
    def take_and_later_signal(self, trainer, module, batch, index):
        if index == 0:
            signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        if index == 1:
            os.kill(os.getpid(), signal.SIGUSR1)

    monkeypatch.setattr(pl.Callback, "on_train_batch_start", take_and_later_signal)
    with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR1)):
        tiny.fit(tmp_path / "run", "Supervised", scenes)


@pytest.mark.parametrize("trial", range(KILLS))
def test_sigkill_at_a_random_moment(tmp_path, scenes, trial):
    name = [*tiny.METHODS][(trial + 4) % len(tiny.METHODS)]
    settings = {"data": {"num_workers": 1}, "trainer": {"max_steps": 30, "val_check_interval": 4}}
    tiny.fit(tmp_path / "alone", name, scenes, **settings)
    options = [*tiny.config(tmp_path / "run", name, scenes, **settings), "--checkpoint_minutes", 0]
    process = tiny.start("fit", *options)
    wait_for((tmp_path / "run/checkpoints").exists, process)
    time.sleep(random.Random(trial).uniform(0, 1.2))
    process.kill()
    tiny.finish(process, -signal.SIGKILL)
    assert not (tmp_path / "run/metrics.json").exists()
    tiny.run("fit", *options)
    assert_same_run(tmp_path / "run", tmp_path / "alone")


def test_rounds_killed_in_training_end_with_the_same_queries(tmp_path, scenes):
    def options(name):
        config = tiny.config(tmp_path / name, root=scenes, trainer={"max_steps": 20})
        return ["rounds", *config, "--budget=1", "--rounds=3", "--simulate", "--checkpoint_minutes=0"]

    tiny.run(*options("alone"))
    process = tiny.start(*options("killed"))
    wait_for((tmp_path / "killed/round_01/checkpoints/last.ckpt").exists, process)
    process.kill()
    tiny.finish(process, -signal.SIGKILL)
    assert len(tiny.queries(tmp_path / "killed")) == 1
    tiny.run(*options("killed"))
    assert tiny.queries(tmp_path / "killed") == tiny.queries(tmp_path / "alone")
    assert_same_run(tmp_path / "killed/round_02", tmp_path / "alone/round_02")


def test_a_finished_run_changes_nothing_and_refuses_another_experiment(tmp_path, scenes, refused, capsys):
    def files():
        return {path: path.read_bytes() for path in (tmp_path / "run").rglob("[!.]*") if path.is_file()}

    options = ["fit", *tiny.config(tmp_path / "run", root=scenes)]
    tiny.run(*options)
    before, moved = files(), shutil.copytree(scenes, tmp_path / "moved")
    tiny.run(
        *options,
        "--data.root",
        moved,
        "--data.num_workers=2",
        "--trainer.max_time=00:01:00:00",
        "--config=wandb",
    )
    assert "has finished" in capsys.readouterr().err
    assert "model.init_args.lr: 0.003 -> 0.1" in refused(*options, "--model.lr=0.1")
    assert "seed_everything: 0 -> 1" in refused(*options, "--seed_everything=1")
    shutil.copy(moved / "masks/train/train_0000.png", moved / "masks/train/train_0001.png")
    assert "hash of.labeled" in refused(*options, "--data.root", moved)
    assert files() == before


def test_a_time_limit_pauses_the_run(tmp_path, scenes):
    options = ["fit", *tiny.config(tmp_path / "run", root=scenes)]
    tiny.run(*options, "--trainer.max_time={microseconds: 1}")
    assert not tiny.read(tmp_path / "run/metrics.json")["finished"]
    tiny.run(*options, "--trainer.max_time=00:00:10:00")
    assert (
        tiny.fit(tmp_path / "alone", root=scenes)["finished"]
        and tiny.read(tmp_path / "run/metrics.json")["finished"]
    )
    assert tiny.same_weights(tiny.weights(tmp_path / "run"), tiny.weights(tmp_path / "alone"))


def test_two_jobs_cannot_write_one_folder(tmp_path, scenes):
    with RunFolder(tmp_path / "run").claim():
        assert "Another job" in tiny.finish(tiny.start("fit", *tiny.config(tmp_path / "run", root=scenes)), 1)


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path, scenes, refused, monkeypatch):
    save = torch.save

    def fill_up(checkpoint, file):
        if checkpoint["global_step"] == 3:
            file.write(b"half a checkpoint")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        save(checkpoint, file)

    monkeypatch.setattr(torch, "save", fill_up)
    assert "No space left" in refused(
        "fit", *tiny.config(tmp_path / "run", root=scenes), "--checkpoint_minutes=0"
    )
    assert [torch.load(path)["global_step"] for path in (tmp_path / "run/checkpoints").iterdir()] == [2]


def test_a_non_finite_loss_reaches_no_teacher_and_no_checkpoint(tmp_path, scenes, refused, monkeypatch):
    losses, methods = FixMatch.losses, []

    def poisoned(self, batch):
        methods.append(self)
        terms = losses(self, batch)
        return terms | {"unlabeled": terms["unlabeled"] * (torch.nan if self.global_step == 2 else 1)}

    monkeypatch.setattr(FixMatch, "losses", poisoned)
    message = refused("fit", *tiny.config(tmp_path / "run", root=scenes), "--checkpoint_minutes=0")
    assert "'unlabeled' became nan at step 3" in message
    assert tiny.same_weights(
        methods[0].teacher.state_dict(prefix="teachers.model."),
        {key: value for key, value in tiny.weights(tmp_path / "run").items() if key.startswith("teachers")},
    )


def test_a_folder_of_the_users_own_files_is_not_written_over(tmp_path, scenes, refused):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.yaml").write_text("# mine")
    assert "config.yaml would be replaced" in refused("fit", *tiny.config(tmp_path / "run", root=scenes))
    assert [path.read_text() for path in (tmp_path / "run").iterdir()] == ["# mine"]
