import json
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image

import semiseg
from semiseg.labeling.pack import pack_query
from semiseg.runs.folder import RunFolder
from semiseg.runs.pool import Pool


class Project:
    """A folder of 30 x 20 images and a run, with the steps of a round."""

    def __init__(self, folder):
        self.folder, self.root, self.run = folder, folder / "my data é", folder / "run"
        self.pack = self.run / "to_label"
        self.count = 0

    def image(self, name, orientation=1):
        self.count += 1
        pixels = np.random.default_rng(self.count).integers(0, 255, (20, 30, 3), dtype=np.uint8)
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.rot90(pixels) if orientation == 6 else pixels).save(self.root / name, exif=exif)
        return self.root / name

    def json(self, name, content):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(json.dumps(content), encoding="utf-8-sig")
        return self.root / name

    def ask(self, format, masks, classes=("background", "cat", "dog")):
        for name in masks:
            if not (self.root / name).exists():
                self.image(name)
        pool = self.pool
        pool.classes = list(classes)
        pool.ask(self.root, masks, 0)
        pool.save()
        query = [(name, 1 / rank) for rank, name in enumerate(masks, 1)]
        by_file = {self.root / name: mask for name, mask in masks.items() if mask is not None}
        predict = by_file.get if by_file else None
        return pack_query(format, query, root=self.root, classes=classes, predict=predict, run=pool.run)

    def submit_tasks(self, number=1):
        """What Label Studio exports once every pre-annotation has been submitted."""
        tasks = json.loads((self.pack / f"query_{number:02d}_tasks.json").read_text())
        return [
            {**task, "annotations": [{**task["predictions"][0], "was_cancelled": False}]} for task in tasks
        ]

    def take(self, export, **options):
        if not isinstance(export, Path):
            export = self.json("../export.json", export)
        semiseg.import_labels(export, self.run, **options)
        return {name: np.array(Image.open(path)) for name, path in self.pool.imported_masks().items()}

    @property
    def pool(self):
        return Pool.load(RunFolder(self.run))


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture
def ring():
    rows, columns = np.mgrid[:20, :30]
    return (abs(np.hypot(rows - 9, columns - 11) - 6) < 2).astype(np.uint8)
