"""Choosing which images to label, in plain torch, from compact per-image descriptors."""

from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.registry import STRATEGIES, check_options, resolve, select
from semiseg.acquisition.strategies.activeft import activeft
from semiseg.acquisition.strategies.base import Selection
from semiseg.acquisition.strategies.baselines import coreset, entropy, kmeans, margin, random
from semiseg.acquisition.strategies.cdal_cs import cdal_cs
from semiseg.acquisition.strategies.cdal_rl import cdal_rl
from semiseg.acquisition.strategies.coverage import coverage, group_patches
from semiseg.acquisition.strategies.revival import revival
from semiseg.acquisition.summaries import describe, embed

__all__ = [
    "STRATEGIES",
    "Descriptors",
    "Selection",
    "activeft",
    "cdal_cs",
    "cdal_rl",
    "check_options",
    "coreset",
    "coverage",
    "describe",
    "embed",
    "entropy",
    "group_patches",
    "kmeans",
    "margin",
    "random",
    "resolve",
    "revival",
    "select",
]
