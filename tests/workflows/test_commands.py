import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tifffile
import torch
from PIL import Image

from semiseg.io.images import read_image
from semiseg.model import Model
from tests import tiny


@pytest.fixture
def best(trained):
    return trained / "checkpoints/best.ckpt"


def test_metrics_name_the_teacher_that_validated_best(trained):
    metrics = tiny.read(trained / "metrics.json")
    assert metrics["val/miou"] == metrics[f"val/miou/{metrics['network']}"] >= metrics["val/miou_last"]
    assert metrics["val/miou"] == max(metrics["val/miou/cnn"], metrics["val/miou/transformer"]) > 0.3


@pytest.mark.parametrize(("network", "key"), [("best", "test/miou"), ("cnn", "test/miou/cnn")])
def test_predicted_pngs_score_as_metrics_json_says(tmp_path, scenes, trained, best, network, key):
    tiny.run(
        "predict",
        "--ckpt_path",
        best,
        "--input",
        scenes / "images",
        "--output",
        tmp_path,
        "--network",
        network,
    )
    truth, guess = (
        np.stack([Image.open(path) for path in sorted(folder.glob("test/*.png"))])
        for folder in (scenes / "masks", tmp_path)
    )
    ious = [
        ((truth == c) & (guess == c)).sum() / ((truth == c) | (guess == c)).sum()
        for c in np.union1d(truth, guess)
    ]
    assert np.mean(ious) == pytest.approx(tiny.read(trained / "metrics.json")[key], abs=2e-3)


@pytest.mark.parametrize(("command", "key"), [("validate", "val/miou"), ("test", "test/miou")])
def test_scoring_reproduces_the_run(tmp_path, scenes, trained, best, command, key, capsys):
    scores = []
    for extra in (["--config", trained / "config.yaml"], ["--window", 64], ["--network", "ensemble"]):
        options = ["--data.root", scenes, "--output", tmp_path / "s.json", "--trainer.precision", 32]
        tiny.run(command, "--ckpt_path", best, *options, *extra)
        scores.append(tiny.read(tmp_path / "s.json")[key])
    assert scores[0] == pytest.approx(tiny.read(trained / "metrics.json")[key], abs=1e-6)
    assert len(set(scores)) == 3 and "house" in capsys.readouterr().out


def test_validate_holds_out_the_images_that_fit_did(tmp_path, scenes):
    root = shutil.copytree(scenes, tmp_path / "data", ignore=shutil.ignore_patterns("val", "test"))
    data = {"split_seed": 3, "val_fraction": 0.5, "class_map": {"pond": "field"}}
    metrics = tiny.fit(tmp_path / "run", "Supervised", root, data=data)
    options = [
        "--data.root",
        root.rename(tmp_path / "moved"),
        "--output",
        tmp_path / "s.json",
        "--trainer.precision",
        32,
    ]
    tiny.run("validate", "--ckpt_path", tmp_path / "run/checkpoints/best.ckpt", *options)
    assert tiny.read(tmp_path / "s.json").items() <= metrics.items()


def test_one_labelled_image_trains_without_validation(tmp_path, scenes):
    root = shutil.copytree(
        scenes, tmp_path / "data", ignore=shutil.ignore_patterns("val", "test", "*_000[123].png")
    )
    assert "val/miou" not in tiny.fit(tmp_path / "run", "FixMatch", root)
    assert Model(tmp_path / "run/checkpoints/best.ckpt").classes[0] == "sky"


def test_predict_keeps_names_apart_and_goes_past_a_bad_file(tmp_path, best, refused):
    (tmp_path / "in/사 진").mkdir(parents=True)
    for name, size in {"a.jpg": (40, 30), "a.png": (33, 70), "사 진/a.JPG": (1, 1)}.items():
        Image.new("RGB", size).save(tmp_path / "in" / name)
    (tmp_path / "in/bad.png").write_text("junk")
    options = ["--input", tmp_path / "in", "--output", tmp_path / "out", "--overlays", "--confidence"]
    assert "bad.png" in refused("predict", "--ckpt_path", best, *options)
    for name, size in {"a.jpg": (40, 30), "a.png": (33, 70), "사 진/a": (1, 1)}.items():
        for suffix in (".png", ".confidence.png"):
            assert Image.open(tmp_path / "out" / f"{name}{suffix}").size == size
        assert Image.open(tmp_path / "out" / f"{name}.overlay.jpg").height > size[1]  # by its legend


def test_predict_never_writes_over_the_users_masks(tmp_path, scenes, best, refused):
    masks = shutil.copytree(scenes / "masks", tmp_path / "masks")
    assert "not a prediction" in refused(
        "predict", "--ckpt_path", best, "--input", scenes / "images", "--output", masks
    )
    assert (masks / "val/val_0000.png").read_bytes() == (scenes / "masks/val/val_0000.png").read_bytes()


def assert_onnx_agrees(checkpoint, image, path, network="best"):
    tiny.run("export", "--ckpt_path", checkpoint, "--output", path, "--network", network)
    session, model = onnxruntime.InferenceSession(path), Model(checkpoint, network, "cpu")
    labels = session.run(["labels"], {"image": image[None]})[0][0]
    assert json.loads(session.get_modelmeta().custom_metadata_map["classes"]) == model.classes
    assert len(np.unique(labels)) > 1 and (labels == model(image)).mean() > 0.98


def test_onnx_ensemble_takes_raw_images_of_any_size(tmp_path, scenes, best):
    assert_onnx_agrees(
        best, read_image(scenes / "images/val/val_0001.png")[:77, :111], tmp_path / "m.onnx", "ensemble"
    )


def test_the_guided_head_exports(tmp_path, scenes):
    tiny.fit(tmp_path / "run", "Cached", scenes, {"ema_decay": 0.5, "lr": 1e-2}, trainer={"max_steps": 30})
    image = read_image(scenes / "images/val/val_0001.png")[:77, :111]
    assert_onnx_agrees(tmp_path / "run/checkpoints/best.ckpt", image, tmp_path / "m.onnx")


def test_deep_multiband_images_keep_their_normalisation_up_to_onnx(tmp_path, scenes):
    root = shutil.copytree(scenes, tmp_path / "data")
    for path in [*root.glob("images/*/*.png")]:
        bands = read_image(path)[..., [0, 1, 2, 0, 1]].astype(np.uint16) * 9 + 3000
        tifffile.imwrite(path.with_suffix(".tif"), bands, photometric="minisblack", planarconfig="contig")
        path.unlink()
    settings = {
        "model": {"ema_decay": 0.5, "lr": 1e-2},
        "data": {"working_size": 80},
        "trainer": {"max_steps": 30},
    }
    assert tiny.fit(tmp_path / "run", "FixMatch", root, **settings)["val/miou"] > 0.25
    assert_onnx_agrees(tmp_path / "run/checkpoints/best.ckpt", bands.astype(np.float32), tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "named"),
    [
        (["--data.root", "nowhere"], "nowhere"),
        (["--data.labeled", "absent.txt"], "absent.txt"),
        (["--data.rot", "x"], "--data.rot"),
        (["--model.treshold", "0.5"], "treshold"),
        (["--model.threshold", "95"], "threshold=95"),
        (["--model.network.encoder", "resnet9000"], "resnet9000"),
        (["--model.network.encoder", "test_resnet"], "test_resnet"),
        (["--model.network.weights", "absent.pt"], "absent.pt"),
        (["--config", "cpu/rlm"], "cpu/rml"),
        (["--data.classes", "[sky, field]"], "classes"),
        (["--data.batch_size", "3", "--trainer.accumulate_grad_batches", "2"], "batch_size=3"),
        (["--trainer.max_epochs", "3"], "max_steps"),
        (["--trainer.precision", "bf16-true"], "bf16-mixed"),
        (["--trainer.strategy", "ddp_spawn"], "ddp_spawn"),
        (["--trainer.accelerator", "abacus"], "abacus"),
    ],
)
def test_a_mistake_gets_one_message_and_does_not_block_the_folder(tmp_path, scenes, refused, options, named):
    assert named in refused("fit", *tiny.config(tmp_path / "run", root=scenes), *options)
    assert not (tmp_path / "run/checkpoints").exists()


def test_bad_data_is_refused_before_training(tmp_path, scenes, refused):
    root = shutil.copytree(scenes, tmp_path / "data")
    Image.new("L", (10, 10)).save(root / "masks/train/train_0001.png")
    assert "10x10" in refused("fit", *tiny.config(tmp_path / "run", root=root))
    shutil.rmtree(root / "masks")
    assert "no labelled image" in refused("fit", *tiny.config(tmp_path / "run", root=root))


def test_a_config_saved_on_windows_reads_the_same(tmp_path, capsys):
    text, printed = (tiny.REPO / "configs/quickstart.yaml").read_text(), []
    (tmp_path / "내 설정.YAML").write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n\r\n").encode())
    for config in ("quickstart", tmp_path / "내 설정.YAML"):
        with pytest.raises(SystemExit):
            tiny.run("fit", "--config", config, "--print_config")
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1] and "test_vit" in printed[0]


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_checkpoint_runs_no_code(tmp_path, scenes, best, refused, monkeypatch):
    options = [
        "--ckpt_path",
        tmp_path / "x.ckpt",
        "--input",
        scenes / "images/test",
        "--output",
        tmp_path / "out",
    ]
    checkpoint = torch.load(best, weights_only=True)
    torch.save(checkpoint | {"extra": Payload(tmp_path / "ran")}, tmp_path / "x.ckpt")
    assert "holds code" in refused("predict", *options)

    (tmp_path / "my_nets.py").write_text(
        f"open({str(tmp_path / 'ran')!r}, 'w')\nfrom semiseg.networks import DeepLabV2"
    )
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint["semiseg"]["networks"]["cnn"]["class_path"] = "my_nets.DeepLabV2"
    torch.save(checkpoint, tmp_path / "x.ckpt")
    assert "SEMISEG_ALLOW=my_nets.DeepLabV2" in refused("predict", *options, "--network", "cnn")
    assert not (tmp_path / "ran").exists()
    monkeypatch.setenv("SEMISEG_ALLOW", "my_nets.DeepLabV2")
    tiny.run("predict", *options, "--network", "cnn")
    assert (tmp_path / "ran").exists()

    checkpoint["semiseg"]["version"] += 1
    torch.save(checkpoint, tmp_path / "x.ckpt")
    assert "Upgrade" in refused("predict", *options)
