"""Tiny networks, methods and runs."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
import yaml

from semiseg.cli import main
from semiseg.datasets.scenes import write_scenes
from semiseg.runs.folder import RunFolder

REPO = Path(__file__).parents[1]
VIT = {
    "class_path": "semiseg.networks.LightViT",
    "init_args": {"encoder": "test_vit", "weights": False, "width": 8},
}
GUIDED = VIT | {"class_path": "semiseg.networks.GuidedViT"}
NO_BATCHNORM = {"class_path": "semiseg.networks.DPT", "init_args": {"encoder": "test_vit", "weights": False}}
CNN = {"class_path": "semiseg.networks.DeepLabV2", "init_args": {"encoder": "test_resnet", "weights": False}}
SMP = CNN | {"class_path": "semiseg.networks.Smp"}
LIGHT_CNN = CNN | {"class_path": "semiseg.networks.LightCNN"}
SETR = NO_BATCHNORM | {"class_path": "semiseg.networks.SETR"}


def small_encoder(name):
    return "test_vit" if "vit" in name else "test_resnet"


def with_args(network, **args):
    return network | {"init_args": network["init_args"] | args}


NOISE = {"dropout": 0.2, "drop_path": 0.4}
METHODS = {
    "Supervised": {"network": with_args(VIT, **NOISE)},
    "FixMatch": {"network": VIT, "threshold": 0.2},
    "FixMatchCCSSL": {"network": VIT, "threshold": 0.2, "contrast": {"cells": 64, "gate": 0.2}},
    "UniMatchV2": {"network": NO_BATCHNORM, "threshold": 0.2},
    "RobustMutualLearning": {"cnn": with_args(CNN, **NOISE), "transformer": with_args(VIT, **NOISE)},
    "Cached": {
        "network": with_args(GUIDED, frozen=True, cache_gb=0.1),
        "threshold": 0.2,
        "steps_per_image": 1,
        "labeled_views": 8,
        "rare_crops": 0.5,
        "temperature": 0.5,
    },
}


def config(folder, method="FixMatch", root=None, model=(), data=(), trainer=()):
    """Write a config of a few steps, and return the options that run it into `folder`."""
    settings = {
        "model": {
            "class_path": f"semiseg.lightning_modules.{method}",
            "init_args": METHODS[method] | {"lr": 3e-3} | dict(model),
        },
        "data": {"root": root and str(root), "batch_size": 2, "crop_size": 64}
        | ({"scale_range": [1, 1]} if method == "Cached" else {})
        | dict(data),
        "trainer": {
            "max_steps": 4,
            "val_check_interval": 1.0,
            "log_every_n_steps": 1,
            "enable_progress_bar": False,
        }
        | {"accelerator": "cpu", "precision": 32}
        | dict(trainer),
    }
    path = Path(f"{folder}.yaml")
    path.write_text(yaml.safe_dump(settings))
    return ["--config", str(path), "--run_dir", str(folder)]


def run(*args):
    main([str(arg) for arg in args])


def fit(folder, *args, **settings):
    run("fit", *config(folder, *args, **settings))
    return read(folder / "metrics.json")


def start(*args, launcher=(), **options):
    """`train.py` in a process of its own."""
    command = [sys.executable, *launcher, str(REPO / "train.py"), *map(str, args)]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "env": os.environ} | options
    return subprocess.Popen(command, cwd=REPO, text=True, start_new_session=True, **options)


def finish(process, code=0):
    try:
        output, _ = process.communicate(timeout=300)
    finally:
        if process.poll() is None:
            os.killpg(process.pid, 9)
    assert process.returncode == code, output
    return output


def read(path):
    return json.loads(Path(path).read_text())


def history(folder):
    return RunFolder(folder).history()


def write_small_scenes(root):
    return write_scenes(root, labeled=4, unlabeled=12, val=5, test=3)


def weights(folder, name="last"):
    return torch.load(folder / "checkpoints" / f"{name}.ckpt", weights_only=True)["state_dict"]


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[key], second[key]) for key in first)


def queries(folder):
    return [
        [image["path"] for image in read(path)["images"]]
        for path in sorted(folder.glob("round_*/query.json"))
    ]


def parts(folder, *args, **settings):
    """A built method and one batch for it, without a Trainer."""
    from semiseg.runtime.seeding import seed_generators
    from semiseg.workflows.training_settings import DATA, MODEL

    config(folder, *args, **settings)
    written = yaml.safe_load(Path(f"{folder}.yaml").read_text())
    seed_generators(0)
    method, data = MODEL.instantiate(written["model"]), DATA.instantiate(written["data"])
    data.scan()
    return method.build(data.spec), data.training_batches(replace(method.needed_views(100), start=0))[0]
