import json
import os
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import torch
from PIL import Image

from tests import tiny
from tests.workflows.test_restarts import wait_for

ALL_IN_ONE_JOB = """
import json, sys
from semiseg.cli import main
for command in json.load(open(sys.argv[1])):
    main(command)
"""
SGD = {"optimizer": "sgd", "lr": 0.1}
SAME = {"data": {"batch_size": 4}, "trainer": {"max_steps": 3}}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def two_nodes(tmp_path_factory, scenes, trained):
    """Several commands, run in turn by one torchrun job of two nodes on loopback, to pay for one start."""
    folder = tmp_path_factory.mktemp("two_nodes")
    hard = shutil.copytree(scenes, folder / "hard", ignore=shutil.ignore_patterns("val_000[1-4].png"))
    for mask in sorted(hard.glob("masks/train/*"))[1:]:
        Image.new("L", (128, 96), 255).save(mask)
    best = trained / "checkpoints/best.ckpt"
    nodes = ["--trainer.num_nodes=2", "--trainer.devices=1"]
    commands = [
        ["fit", *tiny.config(folder / "same", "UniMatchV2", scenes, SGD, **SAME), *nodes],
        [
            "validate",
            "--ckpt_path",
            best,
            "--data.root",
            scenes,
            "--output",
            folder / "val.json",
            "--trainer.precision=32",
            *nodes,
        ],
        [
            "select",
            "--ckpt_path",
            best,
            "--data.root",
            scenes,
            "--budget=4",
            "--run_dir",
            folder / "select",
            *nodes,
        ],
        [
            "rounds",
            *tiny.config(folder / "rounds", root=scenes),
            "--budget=2",
            "--rounds=2",
            "--simulate",
            *nodes,
        ],
    ]
    for name in tiny.METHODS:
        model = {} if name == "Supervised" else {"threshold": 1.0}
        model |= {"contrast": {"cells": 16}} if name == "RobustMutualLearning" else {}
        commands.append(["fit", *tiny.config(folder / name, name, hard, model), *nodes])
    (folder / "commands.json").write_text(json.dumps(commands, default=str))
    (folder / "job.py").write_text(ALL_IN_ONE_JOB)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    options = {
        "stdout": subprocess.PIPE,
        "stderr": subprocess.STDOUT,
        "text": True,
        "start_new_session": True,
    }
    environment = os.environ | {
        "PYTHONPATH": str(tiny.REPO),
        "SEMISEG_CACHE": str(folder / "cache"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    jobs = [
        subprocess.Popen(
            [*torchrun, f"--node-rank={rank}", folder / "job.py", folder / "commands.json"],
            env=environment,
            **options,
        )
        for rank in (0, 1)
    ]
    for job in jobs:
        tiny.finish(job)
    return folder


def test_two_ranks_give_one_ranks_gradients_scores_and_query(two_nodes, tmp_path, scenes, trained):
    tiny.fit(tmp_path / "one", "UniMatchV2", scenes, SGD, **SAME)
    momenta = [
        torch.load(x / "checkpoints/last.ckpt")["optimizer_states"][0]["state"]
        for x in (tmp_path / "one", two_nodes / "same")
    ]
    torch.testing.assert_close(*momenta, atol=1e-5, rtol=1e-3)
    assert tiny.read(two_nodes / "val.json").items() <= tiny.read(trained / "metrics.json").items()
    best = trained / "checkpoints/best.ckpt"
    tiny.run(
        "select", "--ckpt_path", best, "--data.root", scenes, "--budget=4", "--run_dir", tmp_path / "select"
    )
    assert tiny.read(tmp_path / "select/query.json") == tiny.read(two_nodes / "select/query.json")
    assert [len(query) for query in tiny.queries(two_nodes / "rounds")] == [2, 2]

    # With no confident pixel, ranks that see only ignored pixels, and fewer validation images than ranks:
    for name in tiny.METHODS:
        assert sum(map(sum, tiny.read(two_nodes / name / "confusion.json")["counts"])) == 96 * 128
        assert len(tiny.history(two_nodes / name)["loss/total"]) == 4


def test_a_signal_to_one_rank_stops_both_and_one_device_goes_on(tmp_path, scenes):
    settings = {"data": {"num_workers": 1}, "trainer": {"max_steps": 60, "val_check_interval": 5}}
    options = ["fit", *tiny.config(tmp_path / "run", "RobustMutualLearning", scenes, **settings)]
    process = tiny.start(*options, "--trainer.devices=2", env=os.environ | {"MASTER_ADDR": "127.0.0.1"})
    wait_for((tmp_path / "run/checkpoints/last.ckpt").exists, process)
    [second] = [child for child in psutil.Process(process.pid).children() if child.children()]
    for each in (second, min(second.children(), key=psutil.Process.create_time)):
        each.terminate()
    output = process.communicate(timeout=100)[0]
    assert (
        process.returncode == 128 + signal.SIGTERM
        and "Stopped by SIGTERM" in output
        and "Traceback" not in output
    )
    assert 5 <= torch.load(tmp_path / "run/checkpoints/last.ckpt")["global_step"] < 60
    tiny.run(*options)
    assert [*tiny.history(tmp_path / "run")["loss/total"]] == [*range(1, 61)]


def test_slurm_settings_that_disagree_fail_at_once(tmp_path, scenes, refused, monkeypatch):
    for name, value in {
        "NTASKS": 2,
        "NTASKS_PER_NODE": 2,
        "NNODES": 1,
        "PROCID": 0,
        "LOCALID": 0,
        "JOB_NAME": "x",
    }.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    assert "SLURM started 2 tasks" in refused("fit", *tiny.config(tmp_path / "run", root=scenes))
