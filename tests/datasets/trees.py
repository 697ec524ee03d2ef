"""Small datasets on disk."""

import json

import numpy as np

import semiseg
from semiseg.datasets.catalog import build_catalog
from semiseg.datasets.checks import inspect_files
from semiseg.datasets.source import DataSource
from tests.miniatures import HEIGHT, WIDTH, save, scene


def add(root, image, mask=None, seed=0, values=(0, 1, 2, 255)):
    """Write a scene, and return its mask."""
    photo, labels = scene(seed, values)
    save(root / image, photo)
    if mask:
        save(root / mask, labels)
    return labels


def ordinary(root, labelled=4, pool=0, values=(0, 1, 2, 255), classes=None):
    for number in range(labelled + pool):
        add(root, f"images/{number}.png", number < labelled and f"masks/{number}.png", number, values)
    if classes:
        (root / "classes.txt").write_text("\n".join(classes), encoding="utf-8")


def with_mask(root, mask, name="0"):
    """Write `mask`, an array or a Pillow image, with an image of its size."""
    size = np.asarray(mask).shape[:2]
    save(root / f"images/{name}.png", np.random.default_rng(int(name)).integers(0, 255, size, np.uint8))
    if isinstance(mask, np.ndarray):
        save(root / f"masks/{name}.png", mask)
    else:
        (root / "masks").mkdir(exist_ok=True)
        mask.save(root / f"masks/{name}.png")


def load(root, **settings):
    return build_catalog(DataSource(root=str(root), **settings))


def examine(root, **settings):
    return inspect_files(build_catalog(DataSource(root=str(root), **settings), strict=False), with_pool=True)


def paths(samples):
    return [sample.path for sample in samples]


def box(left, top, right, bottom):
    mask = np.zeros((HEIGHT, WIDTH), np.uint8)
    mask[top:bottom, left:right] = 1
    return mask


def photo(seed):
    return np.random.default_rng(seed).integers(0, 256, (HEIGHT, WIDTH, 3), np.uint8)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")


def check(root, **settings):
    return semiseg.check(data={"root": root, **settings})


def masks_of(root, **settings):
    """The classes, and each labelled image's mask as training reads it."""
    catalog = load(root, val_fraction=0, **settings)
    samples = (*catalog.labeled, *catalog.val, *catalog.test)
    return catalog.classes, {sample.path: sample.read_mask() for sample in samples}
