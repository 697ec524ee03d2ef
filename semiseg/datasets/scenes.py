"""Generated scenes, for trying things without any download."""

from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from semiseg.io.files import atomic_path, write_text
from semiseg.io.images import write_mask

CLASSES = ("sky", "field", "pond", "tree", "house")
_COLOURS = np.array([(150, 190, 235), (160, 180, 80), (45, 95, 170), (35, 105, 55), (190, 85, 65)])


def draw_scene(rng: np.random.Generator, size: tuple[int, int] = (96, 128)) -> tuple[np.ndarray, np.ndarray]:
    """A landscape under a random light, [H, W, 3], and its mask."""
    height, width = size
    rows, columns = np.mgrid[:height, :width]
    horizon = height * (
        rng.uniform(0.25, 0.5) + 0.06 * np.sin(columns / width * rng.uniform(2, 8) + rng.uniform(0, 6))
    )
    mask = (rows > horizon).astype(np.uint8)
    for kind in np.sort(rng.integers(2, 5, rng.integers(3, 7))).tolist():
        x, y = int(rng.uniform(0, width)), int(height * rng.uniform(0.5, 0.9))
        r = int(height * rng.uniform(0.09, 0.18))
        if CLASSES[kind] == "pond":
            cv2.ellipse(mask, (x, y + r // 2), (2 * r, 2 * r // 3), 0, 0, 360, (kind,), -1)
        elif CLASSES[kind] == "tree":
            cv2.circle(mask, (x, y - r), r, (kind,), -1)
            cv2.line(mask, (x, y), (x, y + r // 2), (kind,), max(1, r // 3))
        else:
            corners = [(x - r, y), (x - r, y - r), (x, y - 2 * r), (x + r, y - r), (x + r, y)]
            cv2.fillPoly(mask, [np.array(corners)], (kind,))
    colours = (_COLOURS + rng.normal(0, 14, _COLOURS.shape)) * rng.uniform(0.6, 1.15)
    image = cv2.GaussianBlur(colours[mask], (3, 3), 0) + rng.normal(0, 9, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8), mask


def write_scenes(
    root: Path,
    labeled: int = 12,
    unlabeled: int = 120,
    val: int = 16,
    test: int = 16,
    seed: int = 0,
    size: tuple[int, int] = (96, 128),
) -> Path:
    """Write a dataset of parallel `images` and `masks` folders. Unlabelled images get no mask."""
    rng = np.random.default_rng(seed)
    for split, count, with_mask in (
        ("train", labeled + unlabeled, labeled),
        ("val", val, val),
        ("test", test, test),
    ):
        for index in range(count):
            image, mask = draw_scene(rng, size)
            name = f"{split}/{split}_{index:04d}.png"
            with atomic_path(root / "images" / name) as partial:
                Image.fromarray(image).save(partial, compress_level=3)
            if index < with_mask:
                write_mask(root / "masks" / name, mask)
    write_text(root / "classes.txt", "\n".join(CLASSES) + "\n")
    return root
