"""What can be known of the CUDA path without a GPU."""

from types import SimpleNamespace

import pytest
import torch
import yaml

from semiseg.acquisition.scoring import PoolScorer
from semiseg.batch import Example
from semiseg.callbacks.checkpoints import Checkpoints
from semiseg.inference.streaming import Loaded
from semiseg.runs.folder import RunFolder
from semiseg.runtime import distributed
from semiseg.training.synced_batch_norm import synchronise_batch_norm
from semiseg.workflows.signature import bundled_configs
from tests import fake_cuda, tiny
from tests.fake_cuda import CUDA

# Configs that differ only in their data or their schedule take the same step.
GPU_CONFIGS = {
    yaml.safe_dump(yaml.safe_load(path.read_text())["model"]): name
    for name, path in bundled_configs().items()
    if "lightning_modules" in path.read_text() and not name.startswith(("cpu/", "quickstart"))
}.values()
SMALL = {"batch_size": 2, "unlabeled_batch_size": 2, "crop_size": 64}


def small(config, scenes):
    return fake_cuda.method_and_batch(config, scenes, encoder=tiny.small_encoder, **SMALL)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=["bf16", "fp16"])
@pytest.mark.parametrize("config", GPU_CONFIGS)
def test_a_step_keeps_to_its_device_and_waits_once(scenes, config, dtype):
    method, batch = small(config, scenes)
    for student in method.students.values():
        synchronise_batch_norm(student)
    with fake_cuda.fake_cuda() as device:
        fake_cuda.step(method, batch, dtype, device)
    assert device.waits == {"event": 1}


def test_a_mismatch_and_a_wait_are_noticed():
    with fake_cuda.fake_cuda() as device:
        on_device = torch.ones(3, device=CUDA)
        on_device.sum().item()
        with pytest.raises(RuntimeError, match="device"):
            on_device + torch.ones(3)
    assert device.waits.total() == 1


def test_ranks_agree_to_save_on_the_step_befores_votes(tmp_path, monkeypatch):
    checkpoints = Checkpoints(RunFolder(tmp_path), every_minutes=10)
    trainer = SimpleNamespace(world_size=2, strategy=SimpleNamespace(root_device=CUDA))
    monkeypatch.setattr(distributed, "world_size", lambda: 2)
    monkeypatch.setattr(torch.distributed, "all_reduce", lambda _: None)
    with fake_cuda.fake_cuda() as device:
        checkpoints._save_last(trainer, is_due=False, can_wait_a_step=True)
        assert not device.waits
        checkpoints._save_last(trainer, is_due=False, can_wait_a_step=True)
    assert device.waits == {"event": 1}


def test_validation_and_pool_scoring_stay_on_the_device(scenes):
    method, _ = small("default", scenes)
    image = torch.zeros(3, 70, 90, dtype=torch.uint8)
    with fake_cuda.fake_cuda() as device, torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        fake_cuda.move_to_device(method)
        method.eval().on_validation_epoch_start()
        method.validation_step(Example(image.to(CUDA), size=(70, 90), mask=image[0].to(CUDA), path=""), 0)
        scorer = PoolScorer(method.teachers["transformer"], method.spec)
        for _ in range(2):  # The first pass fills caches.
            device.reset()
            batches = list(scorer._summarise_batches([Loaded(scenes, image, (70, 90))] * 40))
    assert device.waits == {"event": len(batches)} and len(batches) < 40


def test_a_deterministic_step_has_no_bicubic_gradient(scenes):
    method, batch = small("unimatch_v2", scenes)
    torch.use_deterministic_algorithms(True)
    try:
        with fake_cuda.fake_cuda() as device:
            fake_cuda.step(method, batch, torch.bfloat16, device)
    finally:
        torch.use_deterministic_algorithms(False)
    assert [name for name in device.operations if "bicubic" in name and "backward" in name] == []


def test_dpt_upsamples_in_half_precision(scenes):
    network = small("unimatch_v2", scenes)[0].students["model"]
    types = []
    network.head.output.register_forward_pre_hook(lambda _, inputs: types.append(inputs[0].dtype))
    with fake_cuda.fake_cuda(), torch.autocast("cuda", torch.bfloat16):
        fake_cuda.move_to_device(network)
        network(torch.zeros(1, 3, 64, 64, device=CUDA))
    assert types == [torch.bfloat16]
