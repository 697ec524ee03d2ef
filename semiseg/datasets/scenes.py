"""Generated scenes, for trying things without any download."""

from pathlib import Path

import cv2
import numpy as np

from semiseg.io.files import write_text
from semiseg.io.pictures import write_mask, write_picture

CLASSES = ("sky", "field", "pond", "tree", "house")
_COLOURS = np.array([(150, 190, 235), (160, 180, 80), (45, 95, 170), (35, 105, 55), (190, 85, 65)])


def draw_scene(rng: np.random.Generator, size: tuple[int, int] = (96, 128)) -> tuple[np.ndarray, np.ndarray]:
    """Draw a landscape under a random light, [H, W, 3], and its mask."""
    height, width = size
    rows, columns = np.mgrid[:height, :width]
    level, frequency, phase = rng.uniform(0.25, 0.5), rng.uniform(2, 8), rng.uniform(0, 6)
    horizon = height * (level + 0.06 * np.sin(columns / width * frequency + phase))
    mask = (rows > horizon).astype(np.uint8)
    for index in np.sort(rng.integers(2, 5, size=rng.integers(3, 7))).tolist():
        x, y = int(rng.uniform(0, width)), int(height * rng.uniform(0.5, 0.9))
        _draw_object(mask, index, x, y, radius=int(height * rng.uniform(0.09, 0.18)))
    colours = (_COLOURS + rng.normal(0, 14, _COLOURS.shape)) * rng.uniform(0.6, 1.15)
    image = cv2.GaussianBlur(colours[mask], (3, 3), 0) + rng.normal(0, 9, (height, width, 3))
    return image.clip(0, 255).astype(np.uint8), mask


def _draw_object(mask: np.ndarray, index: int, x: int, y: int, radius: int) -> None:
    left, right, top = x - radius, x + radius, y - radius
    if CLASSES[index] == "pond":
        centre, axes = (x, y + radius // 2), (2 * radius, 2 * radius // 3)
        cv2.ellipse(mask, centre, axes, angle=0, startAngle=0, endAngle=360, color=(index,), thickness=-1)
    elif CLASSES[index] == "tree":
        cv2.circle(mask, (x, top), radius, color=(index,), thickness=-1)
        cv2.line(mask, (x, y), (x, y + radius // 2), color=(index,), thickness=max(1, radius // 3))
    else:
        corners = [(left, y), (left, top), (x, top - radius), (right, top), (right, y)]
        cv2.fillPoly(mask, [np.array(corners)], color=(index,))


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
    for split, count in {"train": labeled + unlabeled, "val": val, "test": test}.items():
        for index in range(count):
            image, mask = draw_scene(rng, size)
            name = f"{split}/{split}_{index:04d}.png"
            write_picture(root / "images" / name, image)
            if split != "train" or index < labeled:
                write_mask(root / "masks" / name, mask)
    write_text(root / "classes.txt", "\n".join(CLASSES) + "\n")
    return root
