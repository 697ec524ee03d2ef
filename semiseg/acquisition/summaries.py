"""Reduce one image's feature maps and predictions to a few small CPU tensors."""

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg import IGNORE
from semiseg.errors import UserError

MIN_REGION_CELLS = 10
MAX_REGIONS = 16
# Keeps the weights of one-hot predictions, whose entropy is 0, from summing to 0.
WEIGHT_FLOOR = 1e-8


@torch.no_grad()
def embed(feature_map: Tensor, class_token: Tensor | None = None) -> Tensor:
    """An image's embedding `[5D]`, or `[6D]` with a class token `[D]`, from an encoder map `[D, h, w]`.

    It joins the mean feature, the means of a 2x2 grid, which keep the scene's layout, and the token.
    """
    feature_map = feature_map.float()
    cells = F.adaptive_avg_pool2d(feature_map, 2).flatten(1).T
    parts = [F.normalize(feature_map.mean((1, 2)), dim=0), F.normalize(cells, dim=1).flatten() / 2]
    if class_token is not None:
        parts.append(F.normalize(class_token.float(), dim=0))
    return torch.cat(parts).cpu()


@torch.no_grad()
def describe(features: Tensor, logits: Tensor, mask: Tensor | None = None) -> dict[str, Tensor]:
    """Summarise decoder features `[D, h, w]`, logits `[C, h, w]` and a labelled image's mask `[H, W]`.

    With P predicted classes and R regions, the result holds `shares [C]`, `confusion [P, C]`, `entropy []`,
    `margin []`, `regions [R, D]` and, with a mask, `histograms [R, C]`.
    """
    with torch.autocast(logits.device.type, enabled=False):
        probabilities = logits.float().softmax(0).flatten(1)
        predicted = probabilities.max(0).indices
        summary = summarise_predictions(probabilities, predicted)
        summary |= _summarise_regions(features.float(), predicted, len(logits), mask)
    return {key: value.cpu() for key, value in summary.items()}


def summarise_predictions(probabilities: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """Class shares, CDAL's confusion rows and mean uncertainty of `[C, pixels]` with argmax `[pixels]`."""
    counts = predicted.bincount(minlength=len(probabilities))
    entropy = -(probabilities * probabilities.clamp_min(1e-30).log()).sum(0)
    weights = (predicted == counts.nonzero()) * (entropy + WEIGHT_FLOOR)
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
    """REVIVAL's nodes: the unit-length mean feature of each of the largest predicted classes."""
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
