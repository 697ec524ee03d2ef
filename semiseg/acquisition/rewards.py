"""The three rewards of CDAL-RL, each for one set of images."""

from torch import Tensor

from semiseg.acquisition.clustering import nearest
from semiseg.acquisition.descriptors import Confusion
from semiseg.acquisition.strategies.cdal_cs import kl_factors

# Pixels are counted as if every image were 100x100, so that the decoder's resolution does not matter.
PIXELS_PER_IMAGE = 10_000
ENOUGH_PIXELS = 500


def diversity_reward(confusion: Confusion, images: Tensor) -> float:
    """R_cd: the mean contextual distance over all ordered pairs, in time linear in their number."""
    total = 0.0
    for _, rows in confusion.by_class(images):
        left, right = kl_factors(rows.double())
        total += float(left.sum(0) @ right.sum(0))
    return total / len(images) ** 2


def coverage_reward(features: Tensor, images: Tensor) -> float:
    """R_vr: exp(-mean distance from each of `features [N, E]` to the nearest one in the set)."""
    return float(nearest(features, features[images])[0].sqrt().mean().neg().exp())


def balance_reward(confusion: Confusion, images: Tensor) -> float:
    """R_sr: 0 if the set holds enough pixels of every class, and lower for each class that it lacks."""
    pixels = confusion.shares[images].sum(0) * PIXELS_PER_IMAGE
    return float(((1 + pixels) / ENOUGH_PIXELS).log().clamp_max(0).mean())
