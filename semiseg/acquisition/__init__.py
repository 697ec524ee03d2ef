"""Choosing which images to label, in plain torch, from compact per-image descriptors."""

from semiseg.acquisition.active_finetuning import activeft
from semiseg.acquisition.adversarial import revival
from semiseg.acquisition.cdal import cdal_cs
from semiseg.acquisition.controls import coreset, entropy, kmeans, margin, random
from semiseg.acquisition.descriptors import Descriptors
from semiseg.acquisition.patches import coverage, group_patches
from semiseg.acquisition.policy import cdal_rl
from semiseg.acquisition.registry import STRATEGIES, check_options, resolve, select
from semiseg.acquisition.selection import Selection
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
