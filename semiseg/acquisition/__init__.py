"""Choosing which images to label, in plain torch, from compact descriptors of each."""

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.registry import (
    STRATEGIES,
    activeft,
    cdal_cs,
    cdal_rl,
    coreset,
    coverage,
    diverse_margin,
    entropy,
    kmeans,
    margin,
    random,
    revival,
    select,
)
from semiseg.acquisition.strategies.base import Selection, Strategy
from semiseg.acquisition.summaries import describe, embed, group_patches

__all__ = [
    "STRATEGIES",
    "Descriptors",
    "Selection",
    "Strategy",
    "activeft",
    "cdal_cs",
    "cdal_rl",
    "coreset",
    "coverage",
    "describe",
    "diverse_margin",
    "embed",
    "entropy",
    "group_patches",
    "kmeans",
    "margin",
    "random",
    "revival",
    "select",
]
