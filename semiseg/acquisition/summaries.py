"""Reducing feature maps and predictions to a few small tensors an image.

The functions on batches stay on the device, and never make the host wait. `of_image` finishes their work.
"""

from functools import lru_cache

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.errors import UserError

Summary = dict[str, Tensor]
PATCH_GROUPS = 32
PATCH_WIDTH = 128
LLOYD_STEPS = 3
MIN_REGION_CELLS = 10
MAX_REGIONS = 16
# Keeps the weights of one-hot predictions, whose entropy is 0, from summing to 0.
WEIGHT_FLOOR = 1e-8


def embed(feature_map: Tensor, class_token: Tensor | None = None) -> Tensor:
    """Reduce an encoder map [D, h, w] to an embedding [5D], or [6D] with a class token [D].

    It joins the mean feature, the means of a 2x2 grid, which keep the scene's layout, and the token.
    """
    return embed_batch(feature_map[None], None if class_token is None else class_token[None])[0].cpu()


def group_patches(feature_map: Tensor) -> Summary:
    """Reduce an encoder map [D, h, w] to 32 groups of like cells: `patches` [32, 128] and their `areas`.

    The groups start from cells that are far apart, so that a small object gets one of its own.
    """
    return of_image(group_batch(feature_map[None]), 0)


def describe(features: Tensor, logits: Tensor, mask: Tensor | None = None) -> Summary:
    """Summarise decoder features [D, h, w], logits [C, h, w] and a labelled image's mask [H, W].

    With P predicted classes and R regions, the result holds `shares` [C], `confusion` [P, C], `entropy` [],
    `margin` [], `regions` [R, D] and, with a mask, `histograms` [R, C].
    """
    return of_image(describe_batch(features[None], logits[None]), 0, mask)


@torch.no_grad()
def embed_batch(maps: Tensor, class_tokens: Tensor | None) -> Tensor:
    """Do as `embed`, for maps [B, D, h, w] and tokens [B, D]."""
    maps = maps.float()
    cells = F.adaptive_avg_pool2d(maps, 2).flatten(2).mT
    parts = [F.normalize(maps.mean((2, 3)), dim=1), F.normalize(cells, dim=2).flatten(1) / 2]
    if class_tokens is not None:
        parts.append(F.normalize(class_tokens.float(), dim=1))
    return torch.cat(parts, dim=1)


@torch.no_grad()
def group_batch(maps: Tensor) -> Summary:
    """Do as `group_patches`, for maps [B, D, h, w]."""
    with torch.autocast(maps.device.type, enabled=False):
        projection = _projection(maps.shape[1], maps.device)
        cells = F.normalize(maps.flatten(2).mT.float(), dim=2) @ projection  # [B, N, 128]
        distances, starts = (cells - cells.mean(1, keepdim=True)).square().sum(2), []
        for _ in range(PATCH_GROUPS):
            starts.append(cells.take_along_dim(distances.argmax(1)[:, None, None], dim=1))
            distances = distances.minimum((cells - starts[-1]).square_().sum(2))
        centres = torch.cat(starts, dim=1)
        for _ in range(LLOYD_STEPS):
            members = _members(cells, centres)
            sizes = members.sum(2, keepdim=True)
            centres = torch.where(sizes > 0, members @ cells / sizes, centres)
        return {"patches": centres.half(), "areas": _members(cells, centres).mean(2)}


def _members(cells: Tensor, centres: Tensor) -> Tensor:
    """Return 1 where a centre is the nearest to a cell, and else 0, [B, groups, N]."""
    distances = torch.baddbmm(centres.square().sum(2)[:, None], cells, centres.mT, alpha=-2)
    return _one_hot(distances.argmin(2), centres.shape[1]).float()


def _one_hot(indices: Tensor, count: int) -> Tensor:
    return indices[:, None] == torch.arange(count, device=indices.device)[:, None]


@lru_cache
def _projection(channels: int, device: torch.device) -> Tensor:
    """Return fixed orthogonal directions, which keep distances roughly and an image's groups at 8 KB."""
    generator = torch.Generator().manual_seed(0)
    return torch.nn.init.orthogonal_(torch.empty(channels, PATCH_WIDTH), generator=generator).to(device)


@torch.no_grad()
def describe_batch(features: Tensor, logits: Tensor) -> Summary:
    """Begin `describe`, for features [B, D, h, w] and logits [B, C, h, w], with a row for every class."""
    with torch.autocast(logits.device.type, enabled=False):
        summary = summarise_predictions(logits.float().softmax(1).flatten(2))
        predicted = summary["predicted"]
        sums = _one_hot(predicted, logits.shape[1]).float() @ features.float().flatten(2).mT
    return summary | {"regions": F.normalize(sums, dim=2), "predicted": predicted.view_as(logits[:, 0])}


def summarise_predictions(probabilities: Tensor) -> Summary:
    """Reduce probabilities [B, C, pixels] to their argmax, class sizes, confusion and mean uncertainty.

    CDAL's confusion of a class is the mean softmax of its pixels, weighted by their entropy.
    """
    top, predicted = probabilities.max(1)
    is_predicted = _one_hot(predicted, probabilities.shape[1])
    entropy = -(probabilities * probabilities.clamp_min(1e-30).log()).sum(1)
    weights = is_predicted * (entropy[:, None] + WEIGHT_FLOOR)
    runner_up = probabilities.masked_fill(is_predicted, 0).amax(1)
    return {
        "predicted": predicted.short(),
        "sizes": is_predicted.sum(2),
        "confusion": weights @ probabilities.mT / weights.sum(2, keepdim=True),
        "entropy": entropy.mean(1),
        "margin": (top - runner_up).mean(1),
    }


def of_image(batch: Summary, index: int, mask: Tensor | None = None) -> Summary:
    """Copy one image's part of a batch's summary to the CPU, without the classes that it lacks."""
    summary = {name: values[index].to("cpu", copy=True) for name, values in batch.items()}
    if "predicted" not in summary:
        return summary
    predicted, sizes = summary.pop("predicted"), summary.pop("sizes")
    summary |= {"shares": sizes / predicted.numel(), "confusion": summary["confusion"][sizes > 0]}
    if "regions" not in summary:
        return summary
    # REVIVAL's nodes are the unit-length mean features of the largest predicted classes.
    count = int((sizes >= MIN_REGION_CELLS).sum().clamp(1, MAX_REGIONS))
    largest = sizes.argsort(descending=True, stable=True)[:count]
    if mask is not None:
        counts = _labels_by_prediction(predicted, mask, num_classes=len(sizes))
        largest = largest[counts[largest].any(1)]
        summary["histograms"] = F.normalize(counts[largest].float(), p=1, dim=1)
    return summary | {"regions": summary["regions"][largest]}


def _labels_by_prediction(predicted: Tensor, mask: Tensor, num_classes: int) -> Tensor:
    """Count the cells of each predicted and each labelled class, [C, C]."""
    labels = F.interpolate(mask[None, None].byte().cpu(), predicted.shape, mode="nearest-exact")[0, 0].long()
    known = labels != IGNORE
    if (unknown := labels[known & (labels >= num_classes)]).numel():
        raise UserError(
            f"A mask holds class {int(unknown[0])}, but the model predicts {num_classes} classes. "
            "Use a checkpoint that was trained on this dataset's classes."
        )
    pairs = (predicted.long() * num_classes + labels)[known]
    return pairs.bincount(minlength=num_classes**2).view(num_classes, num_classes)
