"""Batches from a user's own DataLoader, in the forms that the methods take."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import Unlabeled
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.training.strong_views import StrongViews


def split_loaders(batch: object) -> tuple[object, object | None]:
    """Return the labelled part of a training batch, and the unlabelled part if there is one."""
    if isinstance(batch, Mapping) and "labeled" in batch:
        if unknown := batch.keys() - {"labeled", "unlabeled"}:
            raise UserError(f"There is a loader called {unknown.pop()!r}. Call them labeled and unlabeled.")
        return batch["labeled"], batch.get("unlabeled")
    if isinstance(batch, Sequence) and len(batch) == 2 and not isinstance(batch[0], Tensor):
        return batch[0], batch[1]
    return batch, None


def images_of(batch: object) -> Tensor:
    """Return the images of a batch: a tensor, a sequence that starts with one, or a dict with `image`."""
    images = batch if isinstance(batch, Tensor) else _field(batch, position=0, key="image")
    if images is None:
        raise UserError(
            f"Found no images in a batch of type {type(batch).__name__}. Give a tensor [B, bands, H, W], "
            "a tuple that starts with one, or a dict with the key 'image'."
        )
    return images


def images_and_masks(batch: object, spec: DataSpec) -> tuple[Tensor, Tensor]:
    """Check and convert a batch of images and masks: a pair, or a dict with `image` and `mask`."""
    images, masks = images_of(batch), _field(batch, position=1, key="mask")
    if masks is None:
        raise UserError("Found no masks in a labelled batch. Give (images, masks), or a dict with 'mask'.")
    if masks.ndim == 4:
        masks = masks.squeeze(1)
    expected_shape = (len(images), *images.shape[-2:])
    if masks.shape != expected_shape or masks.is_floating_point():
        raise UserError(
            f"The masks are {masks.dtype} of shape {tuple(masks.shape)}. "
            f"Give integers of shape {expected_shape}."
        )
    is_known = ((masks >= 0) & (masks < len(spec.classes))) | (masks == IGNORE)
    if not is_known.all():
        raise UserError(
            f"A mask holds the value {int(masks[~is_known][0])}, but the classes are 0 to "
            f"{len(spec.classes) - 1}. Use {IGNORE} for pixels that have no label."
        )
    return spec.prepare_batch(images), masks.to(torch.uint8)


def unlabeled_views(batch: object, spec: DataSpec, views: StrongViews, rng: np.random.Generator) -> Unlabeled:
    """Take a batch of images as the weak views, and add the strong ones."""
    weak = spec.prepare_batch(images_of(batch)).permute(0, 2, 3, 1).contiguous().cpu().numpy()
    rngs = [rng] * len(weak)
    return views(
        list(weak),
        valid=list(np.ones(weak.shape[:3], bool)),
        image_rngs=rngs,
        box_rngs=[rngs] * views.views.strong,
        positions=range(len(weak)),
        global_size=len(weak),
    )


def _field(batch: object, position: int, key: str) -> Tensor | None:
    value = None
    if isinstance(batch, Mapping):
        value = batch.get(key)
    elif isinstance(batch, Sequence) and len(batch) > position:
        value = batch[position]
    return value if isinstance(value, Tensor) else None
