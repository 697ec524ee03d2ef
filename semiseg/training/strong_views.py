"""Strong views of unlabelled crops, made on the host. Every draw comes from a generator that is passed in."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from semiseg.batch import Unlabeled, Views
from semiseg.runtime.process import default_variable

# albumentations asks PyPI for its newest version on import, and nothing may leave the machine unasked.
with default_variable("NO_ALBUMENTATIONS_UPDATE", "1"):
    import albumentations as A


class Photometric:
    """Noise that moves no pixel: UniMatch's `jitter`, the colour operations of `randaugment`, or `none`."""

    def __init__(self, kind: str, bands: int) -> None:
        blur = A.GaussianBlur(sigma_limit=(0.1, 2.0), p=0.5)
        steps: list[A.BasicTransform | A.BaseCompose]
        if kind == "none":
            steps = []
        elif bands != 3:  # Hue and saturation mean nothing here.
            levels = A.RandomBrightnessContrast(brightness_limit=0.3, contrast_limit=0.3, p=0.8)
            steps = [levels, A.RandomGamma(p=0.5), blur]
        elif kind == "jitter":
            jitter = A.ColorJitter(brightness=0.5, contrast=0.5, saturation=0.5, hue=0.25, p=0.8)
            steps = [jitter, A.ToGray(p=0.2), blur]
        else:
            operations = [
                A.NoOp(p=1),
                A.AutoContrast(p=1),
                A.Equalize(p=1),
                A.Posterize(num_bits=(4, 7), p=1),
                A.Solarize(threshold_range=(0.6, 1.0), p=1),
                A.Sharpen(p=1),
                A.GaussianBlur(sigma_limit=(0.1, 2.0), p=1),
                A.ColorJitter(brightness=0.5, contrast=0, saturation=0, hue=0, p=1),
                A.ColorJitter(brightness=0, contrast=0.5, saturation=0, hue=0, p=1),
                A.ColorJitter(brightness=0, contrast=0, saturation=0.9, hue=0, p=1),
            ]
            steps = [A.SomeOf(operations, n=2)]
        self.transform = A.Compose(steps)

    def __call__(self, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Add the noise to an image, uint8 [H, W, bands]."""
        # Compose ignores global seeds, and would repeat its draws in every worker.
        self.transform.set_random_seed(int(rng.integers(2**31)))
        return self.transform(image=image)["image"]


def cutmix_box(probability: float, rng: np.random.Generator) -> np.ndarray:
    """Draw top, left, bottom and right, as fractions, of a box over 2% to 40% of the image, or of none."""
    if rng.random() >= probability:
        return np.zeros(4, np.float32)
    area = rng.uniform(0.02, 0.4)
    while True:
        aspect = rng.uniform(0.3, 1 / 0.3)
        start = rng.random(2)
        end = start + np.sqrt([area * aspect, area / aspect])
        if (end <= 1).all():
            return np.concatenate([start, end], dtype=np.float32)


def cutmix_boxes(probability: float, rngs: Sequence[Sequence[np.random.Generator]]) -> Tensor:
    """Draw boxes [views, B, 4], each from its own generator."""
    boxes = [[cutmix_box(probability, rng) for rng in view] for view in rngs]
    return torch.from_numpy(np.array(boxes, np.float32))  # Apple's GPUs have no float64.


def stack_images(images: Sequence[np.ndarray], axis: int = 0) -> Tensor:
    """Stack images [..., H, W, bands]. The bands come before H and W in shape, and stay last in memory."""
    return torch.from_numpy(np.stack(images, axis)).movedim(-1, -3)


class StrongViews:
    """Completes weak views to what a method's `views` ask for."""

    def __init__(self, views: Views, bands: int) -> None:
        self.views = views
        self.photometric = Photometric(views.photometric, bands)

    def __call__(
        self,
        weak: Sequence[np.ndarray],
        valid: Sequence[np.ndarray],
        *,
        image_rngs: Sequence[np.random.Generator],
        box_rngs: Sequence[Sequence[np.random.Generator]],
        positions: Sequence[int],
        global_size: int,
    ) -> Unlabeled:
        """Make the batch.

        Args:
            weak: The weak views, each uint8 [H, W, bands].
            valid: Their pixels that are not padding.
            image_rngs: Each image's generator for photometric noise.
            box_rngs: For each strong view, each image's generator for its CutMix box.
            positions: Each image's place in the global batch.
            global_size: That batch's size.
        """
        strong = [
            np.stack([self.photometric(image, rng) for _ in range(self.views.strong)])
            for image, rng in zip(weak, image_rngs, strict=True)
        ]
        return Unlabeled(
            weak=stack_images(weak),
            valid=torch.from_numpy(np.stack(valid)),
            strong=stack_images(strong, axis=1),
            box=cutmix_boxes(self.views.cutmix, box_rngs),
            position=torch.tensor(positions),
            global_size=global_size,
        )
