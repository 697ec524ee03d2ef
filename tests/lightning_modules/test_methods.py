import shutil

import pytest
import pytorch_lightning as pl
import torch

from semiseg import lightning_modules
from semiseg.batch import WholeBatch
from semiseg.model import Model
from semiseg.training.ema import update_ema
from tests import tiny

every_method = pytest.mark.parametrize("name", tiny.METHODS)
RML = "RobustMutualLearning"


def losses(method, batch):
    torch.manual_seed(0)
    return method.step_losses(batch)


def test_every_method_is_under_contract():
    assert {*tiny.METHODS, "Method"} == {*lightning_modules.__all__}


@pytest.mark.parametrize(
    ("name", "model"), [*((name, {}) for name in tiny.METHODS), (RML, {"contrast": {"cells": 32}})]
)
def test_gradients_reach_all_trainable_parameters_and_no_teacher(tmp_path, scenes, name, model):
    method, batch = tiny.parts(tmp_path / "run", name, scenes, model)
    trainable = [weight for weight in method.parameters() if weight.requires_grad]
    of_teachers = [weight for key, weight in method.named_parameters() if "teachers" in key]
    assert of_teachers and not any(weight.requires_grad for weight in of_teachers)
    for weight in of_teachers:
        weight.requires_grad_(True)  # so that only a missing no_grad could let a gradient through
    sum(losses(method.train(), batch).values()).backward()
    assert all(weight.grad is not None and weight.grad.isfinite().all() for weight in trainable)
    assert all(weight.grad is None for weight in of_teachers)
    assert not any(module.training for key, module in method.named_modules() if "teachers." in key)


@every_method
def test_no_confident_and_no_labelled_pixel_stays_finite(tmp_path, scenes, name):
    method, batch = tiny.parts(
        tmp_path / "run", name, scenes, {} if name == "Supervised" else {"threshold": 1.0}
    )
    for labeled in batch.labeled if isinstance(batch, WholeBatch) else [batch.labeled]:
        labeled.mask.fill_(255)
    terms = losses(method, batch)
    sum(terms.values()).backward()
    assert all(value == 0 for key, value in terms.items() if "labeled" in key)
    assert all(weight.grad.isfinite().all() for weight in method.parameters() if weight.requires_grad)


@every_method
def test_a_batch_of_one_trains_under_bf16_and_the_checkpoint_reloads_alone(tmp_path, scenes, name):
    metrics = tiny.fit(
        tmp_path / "run", name, scenes, data={"batch_size": 1}, trainer={"precision": "bf16-mixed"}
    )
    assert metrics["steps"] == 4 and 0 < metrics["test/miou"] <= 1
    assert not any(value.dtype == torch.bfloat16 for value in tiny.weights(tmp_path / "run").values())
    alone = shutil.move(tmp_path / "run/checkpoints/best.ckpt", tmp_path)
    shutil.rmtree(tmp_path / "run")
    assert Model(alone)(scenes / "images/val/val_0000.png").shape == (96, 128)


@every_method
def test_an_empty_pool_trains_as_the_supervised_control_does(tmp_path, scenes, name):
    root = shutil.copytree(scenes, tmp_path / "data")
    for image in sorted(root.glob("images/train/*"))[4:]:
        image.unlink()
    assert tiny.fit(tmp_path / "empty", name, root)["images/unlabeled"] == 0
    tiny.fit(tmp_path / "control", name, scenes, {"unlabeled_weight": 0})
    assert tiny.same_weights(tiny.weights(tmp_path / "empty"), tiny.weights(tmp_path / "control"))


def test_the_pools_masks_change_no_loss_and_no_query(tmp_path, scenes):
    root = shutil.copytree(scenes, tmp_path / "data")
    lines = [f"images/train/train_{n:04d}.png masks/train/train_{n:04d}.png\n" for n in range(16)]
    (root / "few.txt").write_text("".join(lines[:2]))
    (root / "pool.txt").write_text("".join(lines[2:]))
    callbacks = [
        {"class_path": "semiseg.callbacks.Acquisition", "init_args": {"budget": 3, "strategy": "revival"}}
    ]
    results = []
    for index, change in enumerate(
        [lambda _: None, lambda mask: mask.write_bytes(b"junk"), lambda mask: mask.unlink()]
    ):
        for number in (2, 3):
            change(root / f"masks/train/train_{number:04d}.png")
        folder = tmp_path / f"run{index}"
        tiny.fit(
            folder,
            RML,
            root,
            data={"labeled": "few.txt", "unlabeled": "pool.txt"},
            trainer={"callbacks": callbacks},
        )
        results.append((tiny.history(folder)["loss/total"], tiny.read(folder / "query.json")))
    assert results[0] == results[1] == results[2]


@pytest.mark.parametrize(
    "switch", ["indirect", "rectify", "photometric", "cutmix", "dropout", "stochastic_depth", "stages"]
)
def test_each_ablation_changes_the_loss(tmp_path, scenes, switch):
    def total(**model):
        method, batch = tiny.parts(tmp_path / "run", RML, scenes, model, data={"batch_size": 4})
        for teacher in method.teachers.values():
            teacher.classifier.weight.data.mul_(-5)  # as if the teachers had moved on since the stage began
        return sum(losses(method, batch).values()).item()

    assert total() == total() != total(**{switch: 0 if switch == "stages" else False})


def test_students_learn_from_both_teachers_and_not_from_each_other(tmp_path, scenes):
    method, batch = tiny.parts(tmp_path / "run", RML, scenes, {"rectify": False})

    def sways_the_cnn(network):
        seen = set()
        for favourite in torch.eye(5)[:2]:
            network.classifier.bias.data = 50 * favourite
            seen.add(losses(method, batch)["unlabeled/cnn"].item())
        return len(seen) > 1

    assert not sways_the_cnn(method.students["transformer"])
    assert all(map(sways_the_cnn, method.teachers.values()))


def test_steps_stages_teachers_and_schedule_under_accumulation(tmp_path, scenes, monkeypatch):
    decays, frozen_at = [], []
    monkeypatch.setattr(
        "semiseg.lightning_modules.base.update_ema", lambda *args: (decays.append(args[2]), update_ema(*args))
    )
    monkeypatch.setattr(
        "semiseg.lightning_modules.rml.update_ema", lambda *_, decay: frozen_at.append(len(decays) // 2)
    )
    tiny.fit(
        tmp_path / "run",
        RML,
        scenes,
        {"ema_decay": 0.8},
        trainer={"max_steps": 10, "accumulate_grad_batches": 2},
    )
    history = tiny.history(tmp_path / "run")
    assert decays[::2] == decays[1::2] == pytest.approx([0, 1 / 2, 2 / 3, 3 / 4, *[0.8] * 6])
    assert {*frozen_at} == {2, 6}
    assert history["lr/heads"] == pytest.approx(
        {step: 3e-3 * (1 - step / 10) ** 0.9 for step in range(1, 11)}
    )
    for name in ("total_variation", "accepted", "rectified"):
        assert [*history[f"pseudo/{name}"]] == [*range(3, 11)]
    assert [*history["val/miou/cnn"]] == [*history["val/miou/transformer"]] == [10]


def test_compiled_networks_train_as_eager_ones(tmp_path, scenes, monkeypatch):
    compile, graphs = torch.compile, []

    def backend(graph, inputs):  # tracing is ours to get right; generating kernels is torch's
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda function, mode, **options: compile(function, backend=backend, **options)
    )
    for compiled in (False, True):
        tiny.fit(tmp_path / str(compiled), "UniMatchV2", scenes, {"compile": compiled})
    assert len(graphs) == 4  # encoder and head, of student and teacher, each whole and once
    torch.testing.assert_close(tiny.weights(tmp_path / "True"), tiny.weights(tmp_path / "False"))


@pytest.mark.parametrize(
    ("cnn", "transformer"),
    [(tiny.CNN, tiny.GUIDED), (tiny.SMP, tiny.SETR), (tiny.LIGHT_CNN, tiny.VIT)],
    ids=lambda network: network["class_path"].rpartition(".")[2],
)
def test_every_network_compiles_whole_and_only_once_in_each_phase(
    tmp_path, scenes, monkeypatch, cnn, transformer
):
    compile, steps, compiled_at = torch.compile, [], []

    def backend(graph, inputs):
        compiled_at.append(steps[-1])
        return graph

    def whole(function, mode, **options):
        return compile(function, backend=backend, fullgraph=True, **options)

    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", whole)
    monkeypatch.setattr(
        pl.Callback, "on_train_batch_start", lambda _, trainer, *__: steps.append(trainer.global_step)
    )
    networks = {
        "cnn": tiny.with_args(cnn, dropout=0.1),
        "transformer": tiny.with_args(transformer, **tiny.NOISE),
    }
    model = networks | {"compile": True, "warmup": 0.25, "joint": {"dice": 1.0}}
    tiny.fit(
        tmp_path / "run",
        "RobustMutualLearning",
        scenes,
        model,
        trainer={"max_steps": 8, "val_check_interval": 4},
    )
    assert set(compiled_at) == {0, 2}  # The first step of the warm-up, and the first after it.


@pytest.mark.parametrize(
    ("option", "value", "named"),
    [
        ("--model.network.frozen", "false", "frozen=true"),
        ("--model.network.cache_gb", "0", "cache_gb"),
        ("--model.inference.window", "64", "inference.window"),
        ("--data.scale_range", "[0.5,2]", "scale_range"),
    ],
)
def test_the_cached_recipe_refuses_what_it_cannot_honour(tmp_path, scenes, refused, option, value, named):
    options = tiny.config(tmp_path / "run", "Cached", scenes, {"labeled_views": 0})
    assert named in refused("fit", *options, option, value)


@pytest.mark.parametrize("name", [name for name in tiny.METHODS if name != "Supervised"])
def test_class_weights_change_the_labelled_loss_alone(tmp_path, scenes, name):
    plain, weighted = (
        losses(*tiny.parts(tmp_path / "run", name, scenes, {"labeled_loss": {"balance": balance}}))
        for balance in (0, 1)
    )
    assert all(plain.values())
    assert {key for key in plain if plain[key] != weighted[key]} == {
        key for key in plain if key.startswith("labeled")
    }
