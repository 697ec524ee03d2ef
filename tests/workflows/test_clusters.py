"""What a first run on other hardware meets: batch sizes, failing ranks, SLURM and half precision."""

import os
import subprocess
import sys
from datetime import timedelta

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import MixedPrecision

import semiseg
from semiseg.runtime import process
from semiseg.training.strong_views import cutmix_boxes
from semiseg.workflows.signature import bundled_configs, parse
from tests import tiny

FAILING = """
import os, sys, time, torch.distributed as dist
from semiseg import UserError, cli
from semiseg.workflows.training_run import TrainingRun

def scan(*_):
    if dist.get_rank() in {ranks}:
        raise UserError("The disk is gone.")
    time.sleep(1000) if dist.get_rank() else dist.barrier()  # As with NCCL, rank 1 notices nothing.

TrainingRun.scan = scan
cli.main()
"""


def batch_sizes(tmp_path, config, *options):
    words = ["--config", config, "--run_dir", str(tmp_path / "run"), "--trainer.accelerator=cpu", *options]
    data = parse(semiseg.fit, words)["data"]
    return data.get("batch_size"), data.get("unlabeled_batch_size")


@pytest.mark.parametrize(
    ("config", "devices", "sizes"),
    [
        ("rml", 1, (4, 8)),
        ("rml", 2, (4, 8)),
        ("rml", 3, (6, 12)),
        ("rml", 8, (8, 16)),
        ("unimatch_v2", 4, (8, 8)),
        ("cpu/unimatch_v2", 2, (2, 4)),
        ("supervised", 3, (9, None)),
    ],
)
def test_a_bundled_batch_grows_to_fit_the_devices(tmp_path, config, devices, sizes):
    assert batch_sizes(tmp_path, config, f"--trainer.devices={devices}") == sizes


def test_a_batch_size_that_the_user_gave_never_changes(tmp_path):
    assert batch_sizes(tmp_path, "rml", "--trainer.devices=3", "--data.batch_size=4") == (4, 12)
    (own := tmp_path / "own.yaml").write_text(bundled_configs()["rml"].read_text())
    assert batch_sizes(tmp_path, str(own), "--trainer.devices=3") == (4, 8)


def test_a_grown_batch_is_announced_and_stays_with_its_run(tmp_path, scenes, capsys):
    options = ["--data.root", scenes, "--run_dir", tmp_path / "run", "--trainer.max_steps=1"]
    tiny.run("fit", "--config=quickstart", *options, "--trainer.accumulate_grad_batches=3")
    assert "data.batch_size grows from 4 to 6" in capsys.readouterr().err
    assert batch_sizes(tmp_path, "quickstart", "--trainer.devices=2")[0] == 6


@pytest.mark.parametrize("ranks", [(0,), (1,)])
def test_an_error_on_one_rank_ends_all_with_its_message_once(tmp_path, scenes, ranks):
    (tmp_path / "job.py").write_text(FAILING.format(ranks=ranks))
    job = subprocess.run(  # It returns only when every rank has closed the pipes.
        [
            sys.executable,
            tmp_path / "job.py",
            "fit",
            *tiny.config(tmp_path / "run", root=scenes),
            "--trainer.devices=2",
        ],
        env=os.environ | {"MASTER_ADDR": "127.0.0.1", "PYTHONPATH": str(tiny.REPO)},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert job.returncode and job.stderr.count("The disk is gone.") == 1 and "Traceback" not in job.stderr


def test_the_strategys_timeout_and_backend_reach_the_process_group(tmp_path, scenes, monkeypatch):
    def init_process_group(backend, timeout, **_):
        raise LookupError(backend, timeout)

    monkeypatch.setattr(torch.distributed, "init_process_group", init_process_group)
    arguments = {"timeout": "3:00:00", "process_group_backend": "mpi"}
    strategy = {"class_path": "pytorch_lightning.strategies.DDPStrategy", "init_args": arguments}
    with pytest.raises(LookupError) as asked:
        tiny.fit(tmp_path / "run", root=scenes, trainer={"strategy": strategy})
    assert asked.value.args == ("mpi", timedelta(hours=3))


def test_cores_that_srun_has_shared_out_are_not_divided_again(monkeypatch):
    monkeypatch.setattr(process, "usable_cores", lambda: 8)
    assert process.cores_of_rank(4) == 2
    monkeypatch.setenv("SLURM_NTASKS", "4")
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "8")
    assert process.cores_of_rank(4) == 8


@pytest.mark.parametrize(
    ("array", "job"), [({}, "70"), ({"SLURM_ARRAY_JOB_ID": "70", "SLURM_ARRAY_TASK_ID": "8"}, "70_8")]
)
def test_a_preempted_task_requeues_only_itself(tmp_path, array, job):
    for name, body in {"srun": "exit 138", "scontrol": 'echo "$@"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "SLURM_JOB_ID": "70"} | array
    done = subprocess.run(
        ["bash", tiny.REPO / "scripts/fit.sbatch"], env=environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stdout) == (138, f"requeue {job}\n")


def test_sgd_survives_a_first_step_that_overflows(tmp_path, scenes):
    method, _ = tiny.parts(tmp_path / "run", "Supervised", scenes, {"optimizer": "sgd"})
    scaler = torch.amp.GradScaler("cpu")
    method.trainer = pl.Trainer(
        accelerator="cpu", max_steps=9, logger=False, plugins=MixedPrecision("16-mixed", "cpu", scaler)
    )
    optimizer, bias = method.configure_optimizers()["optimizer"], method.student.classifier.bias
    torch.use_deterministic_algorithms(True)  # Uninitialised memory is then NaN.
    try:
        for factor in (torch.inf, 1.0):
            optimizer.zero_grad()
            scaler.scale(factor * bias.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    finally:
        torch.use_deterministic_algorithms(False)
    assert bias.isfinite().all()


def test_cuda_graphs_with_accumulation_are_refused(tmp_path, scenes, refused):
    options = tiny.config(tmp_path / "run", "Supervised", scenes, {"compile": "reduce-overhead"})
    assert "--model.compile true" in refused("fit", *options, "--trainer.accumulate_grad_batches=2")


def test_no_boxes_are_no_float64_which_apples_gpus_lack():
    assert cutmix_boxes(0.5, []).dtype == torch.float32
