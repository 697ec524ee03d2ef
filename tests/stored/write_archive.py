"""Store what a release writes, so that later releases can be tested against it.

    python tests/stored/write_archive.py CHECKOUT_OF_THE_RELEASE tests/stored/COMMIT.tar.xz

The archive holds generated images, run folders, and `expected/`: what the release itself made of them.
The encoders are frozen and repeat a short pattern, which keeps the archive small.
"""

import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import timm
import torch
import yaml
from PIL import Image

CLASSES = ["background", "box", "bar"]
COLOURS = np.array([(0, 0, 0), (200, 40, 40), (40, 40, 200)], np.uint8)
FROZEN = {"frozen": True, "cache_gb": 0.1}
VIT = {"encoder": "test_vit", "weights": "test_vit.pt", "width": 4, **FROZEN}
CNN = {"encoder": "test_resnet", "weights": "test_resnet.pt", "decoder": "segformer", **FROZEN}
CNN["decoder_args"] = {"decoder_segmentation_channels": 8}
MUTUAL = {
    "cnn": {"class_path": "semiseg.networks.Smp", "init_args": CNN},
    "transformer": {"class_path": "semiseg.networks.LightViT", "init_args": VIT},
}
GUIDED = {"network": {"class_path": "semiseg.networks.GuidedViT", "init_args": VIT}, "threshold": 0.0}
CACHED = GUIDED | {"labeled_views": 8, "rare_crops": 0.5, "temperature": 0.5, "steps_per_image": 2}
STOP_AT_STEP_TEN = """
import os, signal
from pytorch_lightning import Callback
from semiseg.cli import main
Callback.on_train_batch_start = lambda _, t, *a: t.global_step == 9 and os.kill(os.getpid(), signal.SIGTERM)
main()
"""


def save(path, pixels):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def scene(number):
    mask = np.zeros((64, 80), np.uint8)
    mask[8:32, 2 * number : 2 * number + 24] = 1
    mask[40 + number % 8 : 52 + number % 8, 16:72] = 2
    return COLOURS[mask] + 2 * number, mask


def write_data():
    for number in range(16):
        image, mask = scene(number)
        split = {12: "val", 13: "val", 14: "test", 15: "test"}.get(number, "train")
        save(f"data/images/{split}/{number}.png", image)
        if number < 4 or split != "train":
            save(f"data/masks/{split}/{number}.png", mask)
    Path("data/classes.txt").write_text("\n".join(CLASSES))


def write_exports():
    """One image's labels in each tool's format. A run's hash of them depends on how they are read."""
    image, mask = scene(0)
    points = [[0, 8], [24, 8], [24, 32], [0, 32]]
    size = {"original_width": 80, "original_height": 64, "from_name": "tool"}
    full_brush = [0, 0, 80, 0, 57, 27, 255, 79, 255, 255, 0]
    regions = [
        size | {"value": {"rle": full_brush, "brushlabels": ["bar"]}},
        size | {"value": {"points": points, "polygonlabels": ["box"]}},
    ]
    outlines = [[np.ravel(points).tolist()], {"size": [64, 80], "counts": [5000, 120]}]
    coco = {
        "images": [{"id": 1, "file_name": "0.png", "width": 80, "height": 64}],
        "categories": [{"id": 1, "name": "box"}],
        "annotations": [{"image_id": 1, "category_id": 1, "segmentation": each} for each in outlines],
    }
    files = {
        "coco/labels.json": json.dumps(coco),
        "labelme/0.json": json.dumps({"imagePath": "0.png", "shapes": [{"label": "box", "points": points}]}),
        "label_studio/export.json": json.dumps(
            [{"data": {"image": "0.png"}, "annotations": [{"result": regions}]}]
        ),
        "cvat_xml/annotations.xml": '<annotations><image name="0.png" width="80" height="64">'
        '<mask label="box" rle="1, 3, 2" left="10" top="5" width="3" height="2"/>'
        '<box label="bar" xtl="16" ytl="40" xbr="72" ybr="52"/></image></annotations>',
        "cvat_masks/labelmap.txt": "background:0,0,0::\nbox:200,40,40::\nbar:40,40,200::\n",
    }
    for name, text in files.items():
        save(Path("exports", name).with_name("0.png"), image)
        Path("exports", name).write_text(text)
    save("exports/cvat_masks/SegmentationClass/0.png", COLOURS[mask])


def write_encoders():
    torch.manual_seed(0)
    for name in ("test_vit", "test_resnet"):
        weights = timm.create_model(name, zero_init_last=False) if "res" in name else timm.create_model(name)
        state = {key: value.clone() for key, value in weights.state_dict().items()}
        for value in state.values():
            flat = value.view(-1)
            flat.copy_(flat[torch.arange(len(flat)) % 101])
        torch.save(state, f"{name}.pt")


def write_config(name, method, settings):
    settings = settings | {"lr": 0.02, "ema_decay": 0.5}
    trainer = {"max_steps": 16, "val_check_interval": 8, "log_every_n_steps": 1}
    config = {
        "model": {"class_path": f"semiseg.lightning_modules.{method}", "init_args": settings},
        "data": {"root": "data", "batch_size": 2, "crop_size": 64},
        "trainer": trainer | {"accelerator": "cpu", "precision": 32, "enable_progress_bar": False},
    }
    Path(f"{name}.yaml").write_text(yaml.safe_dump(config))


def write_runs(release):
    def semiseg(command, program="from semiseg.cli import main; main()", status=0):
        environment = os.environ | {"PYTHONPATH": str(release)}
        done = subprocess.run([sys.executable, "-c", program, *command.split()], env=environment)
        assert done.returncode == status

    write_config("mutual", "RobustMutualLearning", MUTUAL)
    write_config("cached", "Cached", CACHED)
    write_config("fixmatch", "FixMatch", GUIDED)
    semiseg("fit --config mutual.yaml --config acquire/activeft --run_dir finished")
    in_float32 = "import semiseg.runtime.hardware as h, torch; h.fastest_dtype = lambda _: torch.float32; "
    semiseg(
        "predict --ckpt_path finished/checkpoints/best.ckpt --input data/images/test --output expected/masks",
        in_float32 + "from semiseg.cli import main; main()",
    )

    for name in ("mutual", "cached"):
        semiseg(f"fit --config {name}.yaml --run_dir stopped_{name}", STOP_AT_STEP_TEN, status=143)
        shutil.copytree(f"stopped_{name}", f"resumed_{name}")
        semiseg(f"fit --config {name}.yaml --run_dir resumed_{name}")
        shutil.copytree(f"resumed_{name}/logs", f"expected/stopped_{name}/logs")
        shutil.rmtree(f"resumed_{name}")

    semiseg("rounds --config fixmatch.yaml --run_dir rounds --budget 3 --rounds 2 --format folder")
    for image in json.loads(Path("rounds/round_00/query.json").read_text())["images"][:2]:
        save(f"rounds/to_label/masks/{image['path']}", scene(int(Path(image["path"]).stem))[1])
    semiseg("import rounds/to_label --run_dir rounds")

    for export in sorted(Path("exports").iterdir()):
        semiseg(f"fit --config fixmatch.yaml --data.root {export} --trainer.max_steps 1 --run_dir scratch")
        shutil.copy("scratch/splits.json", f"expected/{export.name}.json")
        shutil.rmtree("scratch")


def main(release, archive):
    def anonymous(member):
        if "/pictures" in member.name and "/finished/" not in member.name:
            return None  # They would be a third of the archive.
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        write_data()
        write_exports()
        write_encoders()
        write_runs(release)
        with tarfile.open(archive, "w:xz", preset=9) as file:
            file.add(".", filter=anonymous)


if __name__ == "__main__":
    main(*(Path(argument).resolve() for argument in sys.argv[1:]))
