"""Times the cataloguing of 200 labelled and 200,000 pool images."""

import os
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from semiseg.datamodules.catalog import build_catalog
from semiseg.datamodules.source import DataSource
from semiseg.images import write_mask


def make_dataset(root: Path) -> None:
    random = np.random.default_rng(0)
    (root / "images").mkdir()
    pool = []
    for number in range(220):
        image = root / f"images/{number}.{'png' if number < 200 else 'jpg'}"
        Image.fromarray(random.integers(0, 255, (48, 64, 3), np.uint8)).save(image)
        if number < 200:
            write_mask(root / f"masks/{number}.png", random.integers(0, 3, (48, 64)))
            continue
        for copy in range(10_000):
            pool.append(f"images/{number}_{copy}.jpg")
            os.link(image, root / pool[-1])
        image.unlink()
    (root / "pool.txt").write_text("\n".join(pool))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as root:
        make_dataset(Path(root))
        for unlabeled in (None, "pool.txt"):
            start = time.perf_counter()
            catalog = build_catalog(DataSource(root=root, unlabeled=unlabeled))
            print(f"{unlabeled=}: {len(catalog.unlabeled):,} images in {time.perf_counter() - start:.1f} s")
