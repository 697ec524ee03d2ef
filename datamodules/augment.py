"""Weak and strong views. Every draw comes from the generator that is passed in."""

import albumentations as A
import cv2
import numpy as np

from semiseg import IGNORE


def weak_view(
    image: np.ndarray,
    mask: np.ndarray | None,
    crop: int,
    scale_range: tuple[float, float],
    flip: bool,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Rescale, pad, crop and flip an image [H, W, bands] and its mask, which is all 0 if not given.

    Padding is IGNORE in the mask. The source is cut before it is resized, so the cost follows the crop.
    """
    scale = rng.uniform(*scale_range)
    source, size = [], []
    for side in image.shape[:2]:
        length = min(side, max(1, round(crop / scale)))
        start = rng.integers(side - length + 1)
        source.append(slice(start, start + length))
        size.append(crop if length < side else min(crop, max(1, round(side * scale))))
    (height, width), part = size, image[*source]
    view, labels = np.zeros((crop, crop, image.shape[2]), np.uint8), np.full((crop, crop), IGNORE, np.uint8)
    view[:height, :width] = np.atleast_3d(cv2.resize(part, (width, height), interpolation=cv2.INTER_LINEAR))
    labels[:height, :width] = 0 if mask is None else resize_mask(mask[*source], (height, width))
    if flip and rng.random() < 0.5:
        return np.atleast_3d(cv2.flip(view, 1)), cv2.flip(labels, 1)
    return view, labels


def rescaled_view(
    image: np.ndarray, mask: np.ndarray, scale: float, flip: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """An image [H, W, bands] and its mask, rescaled, and cut at random to at most their former size."""
    lengths = [min(side, max(1, round(side / scale))) for side in mask.shape]
    starts = [rng.integers(side - length + 1) for side, length in zip(mask.shape, lengths, strict=True)]
    part = tuple(slice(start, start + length) for start, length in zip(starts, lengths, strict=True))
    height, width = (min(side, max(1, round(side * scale))) for side in mask.shape)
    view, labels = cv2.resize(image[part], (width, height)), resize_mask(mask[part], (height, width))
    return (np.atleast_3d(cv2.flip(view, 1)), cv2.flip(labels, 1)) if flip else (np.atleast_3d(view), labels)


def resize_mask(mask: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)


class Photometric:
    """Noise that moves no pixel: UniMatch's `jitter`, the colour operations of `randaugment`, or `none`."""

    def __init__(self, kind: str, bands: int) -> None:
        blur = A.GaussianBlur(sigma_limit=(0.1, 2.0), p=0.5)
        steps: list[A.BasicTransform | A.BaseCompose]
        if kind == "none":
            steps = []
        elif bands != 3:  # hue and saturation mean nothing here
            steps = [A.RandomBrightnessContrast(0.3, 0.3, p=0.8), A.RandomGamma(p=0.5), blur]
        elif kind == "jitter":
            steps = [A.ColorJitter(0.5, 0.5, 0.5, 0.25, p=0.8), A.ToGray(p=0.2), blur]
        else:
            operations = [
                A.NoOp(p=1),
                A.AutoContrast(p=1),
                A.Equalize(p=1),
                A.Posterize((4, 7), p=1),
                A.Solarize((0.6, 1.0), p=1),
                A.Sharpen(p=1),
                A.GaussianBlur(sigma_limit=(0.1, 2.0), p=1),
                A.ColorJitter(0.5, 0, 0, 0, p=1),
                A.ColorJitter(0, 0.5, 0, 0, p=1),
                A.ColorJitter(0, 0, 0.9, 0, p=1),
            ]
            steps = [A.SomeOf(operations, n=2)]
        self.transform = A.Compose(steps)

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        # Compose ignores global seeds, and would repeat its draws in every worker.
        self.transform.set_random_seed(int(rng.integers(2**31)))
        return self.transform(image=image)["image"]


def cutmix_box(probability: float, rng: np.random.Generator) -> np.ndarray:
    """Top, left, bottom and right, as fractions, of a box over 2% to 40% of the image, or of an empty one."""
    if rng.random() >= probability:
        return np.zeros(4, np.float32)
    area = rng.uniform(0.02, 0.4)
    while True:
        aspect = rng.uniform(0.3, 1 / 0.3)
        corner = rng.random(2)
        end = corner + np.sqrt([area * aspect, area / aspect])
        if (end <= 1).all():
            return np.concatenate([corner, end], dtype=np.float32)
