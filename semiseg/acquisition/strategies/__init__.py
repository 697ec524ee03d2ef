"""The selection strategies, one paper a file."""

from semiseg.acquisition.strategies.activeft import ActiveFT
from semiseg.acquisition.strategies.baselines import CoreSet, Entropy, KMeans, Margin, Random
from semiseg.acquisition.strategies.cdal_cs import CDALCoreSet
from semiseg.acquisition.strategies.cdal_rl import CDALReinforce
from semiseg.acquisition.strategies.coverage import Coverage
from semiseg.acquisition.strategies.diverse_margin import DiverseMargin
from semiseg.acquisition.strategies.revival import Revival

__all__ = [
    "ActiveFT",
    "CDALCoreSet",
    "CDALReinforce",
    "CoreSet",
    "Coverage",
    "DiverseMargin",
    "Entropy",
    "KMeans",
    "Margin",
    "Random",
    "Revival",
]
