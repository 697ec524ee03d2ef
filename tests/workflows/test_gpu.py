"""Run by scripts/gpu_check.sh. A rehearsal takes the same steps on a CPU, without fp16 or compiling."""

import os
import signal

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import DDPStrategy

from semiseg.lightning_modules import Method
from semiseg.model import Model
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool
from semiseg.workflows.fit import fit
from semiseg.workflows.signature import parse
from semiseg.workflows.training_run import TrainingRun
from semiseg.workflows.training_settings import with_defaults
from tests import tiny

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not GPU and "SEMISEG_REHEARSAL" not in os.environ, reason="no GPU"),
]
SET_UPS = {
    "bf16": ({}, {"precision": "bf16-mixed"}),
    "fp16": ({}, {"precision": "16-mixed" if GPU else 32}),
    "compiled": ({"compile": GPU}, {"precision": None}),
    "one-rank DDP": ({}, {"strategy": "ddp", "precision": None}),
}


@pytest.mark.parametrize("set_up", SET_UPS)
@pytest.mark.parametrize("name", tiny.METHODS)
def test_trains_and_resumes(tmp_path, scenes, monkeypatch, name, set_up):
    def stop_after_three(self, trainer, *_):
        if trainer.global_step == 2:
            os.kill(os.getpid(), signal.SIGUSR1)

    model, trainer = SET_UPS[set_up]
    if name == "Cached" and model:
        pytest.skip("the cached recipe is not compiled")
    monkeypatch.setattr(os, "environ", os.environ.copy())  # Lightning's launcher leaves ranks in it
    trainer = trainer | {"accelerator": DEVICE, "devices": 1, "max_steps": 6}
    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="138"):
        patch.setattr(pl.Callback, "on_train_batch_start", stop_after_three)
        tiny.fit(tmp_path / "run", name, scenes, model, trainer=trainer)
    metrics = tiny.fit(tmp_path / "run", name, scenes, model, trainer=trainer)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    assert metrics["steps"] == 6 and metrics["test/miou"] > 0


@pytest.mark.skipif(not GPU, reason="no GPU")
@pytest.mark.parametrize("name", [name for name in tiny.METHODS if name != "Cached"])
def test_a_step_never_waits_for_the_device(tmp_path, scenes, monkeypatch, name):
    step = Method.training_step

    def watched(self, batch, index):
        torch.cuda.set_sync_debug_mode("error" if index > 1 else "default")
        try:
            return step(self, batch, index)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    monkeypatch.setattr(Method, "training_step", watched)
    assert (
        tiny.fit(tmp_path / "run", name, scenes, trainer={"accelerator": "cuda", "devices": 1})["steps"] == 4
    )


def share_the_card(rank, folder, scenes):
    os.environ.update(
        LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(20000 + os.getppid() % 9999)
    )
    torch.distributed.init_process_group("gloo", rank=rank, world_size=2)
    device = torch.device(DEVICE, 0) if GPU else torch.device("cpu")
    for name in tiny.METHODS:
        for limit in ({"microseconds": 1}, None):
            settings = with_defaults(parse(fit, tiny.config(folder / f"{name}{rank}", name, scenes)))
            settings |= {"seed_everything": 0, "checkpoint_minutes": 10}
            run = TrainingRun(settings, RunFolder(folder / name))
            strategy = DDPStrategy(parallel_devices=[device] * 2, process_group_backend="gloo")
            run.trainer_arguments |= {"accelerator": DEVICE, "strategy": strategy, "max_time": limit}
            run.scan(Pool(run.folder))
            run.data.catalog.test = []
            run.train(device)


def test_two_gloo_ranks_share_the_card(tmp_path, scenes):
    torch.multiprocessing.spawn(share_the_card, (tmp_path, scenes), 2)
    assert all(tiny.read(tmp_path / name / "metrics.json")["steps"] == 4 for name in tiny.METHODS)


def test_predicting_and_selecting_agree_with_the_cpu(tmp_path, scenes, trained):
    best, image = trained / "checkpoints/best.ckpt", scenes / "images/val/val_0000.png"
    assert (Model(best, device=DEVICE)(image) == Model(best, device="cpu")(image)).mean() > 0.97
    tiny.run(
        "select",
        "--ckpt_path",
        best,
        "--data.root",
        scenes,
        "--budget=3",
        "--run_dir",
        tmp_path,
        "--trainer.devices=1",
    )
    assert len(tiny.read(tmp_path / "query.json")["images"]) == 3
