import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

from semiseg.datasets.scenes import write_scenes
from semiseg.labeling.label_studio import _brush_region
from tests import tiny


def label_the_latest_query(truth):
    """Write what Label Studio exports once the tasks are painted."""
    tasks = tiny.read(max(Path("runs/job/to_label").glob("query_*_tasks.json")))
    classes = (truth / "classes.txt").read_text().split()
    for task in tasks:
        mask = np.array(Image.open(truth / "masks/train" / task["data"]["name"]))
        regions = [_brush_region(classes[each], classes[each], mask == each) for each in np.unique(mask)]
        task["annotations"] = [{"result": regions}]
    Path("export.json").write_text(json.dumps(tasks))


def test_the_walkthrough_leads_from_a_bare_folder_to_the_students_onnx_file(tmp_path, monkeypatch):
    """Its commands run as written, with tiny networks, few steps and a choice that downloads nothing."""
    page = (tiny.REPO / "docs/walkthrough.md").read_text()
    monkeypatch.chdir(tmp_path)
    truth = write_scenes(tmp_path / "truth", labeled=160, unlabeled=0, val=2, test=0, size=(48, 64))
    shutil.copytree(truth / "images/train", "photos")
    shutil.copytree(truth / "images/val", "new_photos")
    shutil.copy(truth / "classes.txt", "photos")
    Image.open("new_photos/val_0000.png").save("photo.jpg")
    additions = {
        "rounds": [*tiny.config(tmp_path / "small")[:2], "--data.root=photos", "--strategy=random"],
        "distill": [
            *("--model.network.encoder=test_resnet", "--model.network.weights=false"),
            *("--data.working_size=64", "--data.crop_size=64", "--trainer.max_steps=2"),
        ],
    }

    def run(line):
        _, command, *words = shlex.split(line)
        if command == "import":
            label_the_latest_query(truth)
        tiny.run(command, *words, *additions.get(command, []))

    for block in re.findall(r"```bash\n(.*?)\n```", page, re.DOTALL):
        for line in block.splitlines() * (3 if "semiseg import" in block else 1):
            run(line)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["labels"].shape == (48, 64) and tiny.read("runs/student/metrics.json")["finished"]
    assert len([*Path("masks").glob("*.overlay.jpg")]) == 2 and Path("runs/job/report.html").exists()
