"""Reducing one image's feature maps and predictions to a few small CPU tensors."""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.acquisition.clustering import lloyd, nearest
from semiseg.errors import UserError

PATCH_GROUPS = 32
PATCH_WIDTH = 128
MIN_REGION_CELLS = 10
MAX_REGIONS = 16
# Keeps the weights of one-hot predictions, whose entropy is 0, from summing to 0.
WEIGHT_FLOOR = 1e-8


@torch.no_grad()
def embed(feature_map: Tensor, class_token: Tensor | None = None) -> Tensor:
    """Reduce an encoder map [D, h, w] to an embedding [5D], or [6D] with a class token [D].

    It joins the mean feature, the means of a 2x2 grid, which keep the scene's layout, and the token.
    """
    feature_map = feature_map.float()
    cells = F.adaptive_avg_pool2d(feature_map, 2).flatten(1).T
    parts = [F.normalize(feature_map.mean((1, 2)), dim=0), F.normalize(cells, dim=1).flatten() / 2]
    if class_token is not None:
        parts.append(F.normalize(class_token.float(), dim=0))
    return torch.cat(parts).cpu()


@torch.no_grad()
def group_patches(feature_map: Tensor) -> dict[str, Tensor]:
    """Reduce an encoder map [D, h, w] to 32 groups of like cells: `patches` [32, 128] and their `areas`.

    The groups start from cells that are far apart, so that a small object gets one of its own.
    """
    with torch.autocast("cpu", enabled=False):
        cells = F.normalize(feature_map.flatten(1).T.float().cpu(), dim=1) @ _projection(len(feature_map))
        distances, starts = (cells - cells.mean(0)).square().sum(1), []
        for _ in range(PATCH_GROUPS):
            starts.append(int(distances.argmax()))
            distances = distances.minimum((cells - cells[starts[-1]]).square_().sum(1))
        centres = lloyd(cells, cells[starts], steps=3)
        counts = nearest(cells, centres).indices.bincount(minlength=PATCH_GROUPS)
    return {"patches": centres.half(), "areas": counts / len(cells)}


@lru_cache
def _projection(channels: int) -> Tensor:
    """Return fixed orthogonal directions, which keep distances roughly and an image's groups at 8 KB."""
    generator = torch.Generator().manual_seed(0)
    return torch.nn.init.orthogonal_(torch.empty(channels, PATCH_WIDTH), generator=generator)


@torch.no_grad()
def describe(features: Tensor, logits: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Summarise decoder features [D, h, w], logits [C, h, w] and a labelled image's mask [H, W].

    With P predicted classes and R regions, the result holds `shares` [C], `confusion` [P, C], `entropy` [],
    `margin` [], `regions` [R, D] and, with a mask, `histograms` [R, C].
    """
    with torch.autocast(logits.device.type, enabled=False):
        probabilities = logits.float().softmax(0).flatten(1)
        predicted = probabilities.max(0).indices
        summary = summarise_predictions(probabilities, predicted)
        summary |= _summarise_regions(features.float(), predicted, len(logits), mask)
    return {key: value.cpu() for key, value in summary.items()}


def summarise_predictions(probabilities: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """Reduce probabilities [C, pixels] and their argmax to class shares, confusion and mean uncertainty.

    CDAL's confusion of a class is the mean softmax of its pixels, weighted by their entropy.
    """
    counts = predicted.bincount(minlength=len(probabilities))
    entropy = -(probabilities * probabilities.clamp_min(1e-30).log()).sum(0)
    present_classes = counts.nonzero()  # [P, 1]
    weights = (predicted == present_classes) * (entropy + WEIGHT_FLOOR)
    runner_up = probabilities.scatter(0, predicted[None], 0).amax(0)
    return {
        "shares": counts / len(predicted),
        "confusion": weights @ probabilities.T / weights.sum(1, keepdim=True),
        "entropy": entropy.mean(),
        "margin": (probabilities.amax(0) - runner_up).mean(),
    }


def _summarise_regions(
    features: Tensor, predicted: Tensor, num_classes: int, mask: Tensor | None
) -> dict[str, Tensor]:
    """Return REVIVAL's nodes: the unit-length mean feature of each of the largest predicted classes."""
    sizes, classes = predicted.bincount(minlength=num_classes).sort(descending=True, stable=True)
    classes = classes[: int((sizes >= MIN_REGION_CELLS).sum().clamp(1, MAX_REGIONS))]
    regions = F.normalize((predicted == classes[:, None]).float() @ features.flatten(1).T, dim=1)
    if mask is None:
        return {"regions": regions}
    labels = F.interpolate(mask[None, None].byte(), features.shape[1:], mode="nearest-exact")
    labels = labels.flatten().to(predicted)
    known = labels != IGNORE
    if (unknown := labels[known & (labels >= num_classes)]).numel():
        raise UserError(
            f"A mask holds class {int(unknown[0])}, but the model predicts {num_classes} classes. "
            "Use a checkpoint that was trained on this dataset's classes."
        )
    pairs = (predicted * num_classes + labels)[known].bincount(minlength=num_classes**2)
    counts = pairs.view(num_classes, num_classes)[classes]
    kept = counts.any(1)
    return {"regions": regions[kept], "histograms": F.normalize(counts[kept].float(), p=1, dim=1)}
