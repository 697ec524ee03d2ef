"""Training methods, one a file."""

from semiseg.lightning_modules.base import Method
from semiseg.lightning_modules.cached import Cached
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.lightning_modules.fixmatch_ccssl import FixMatchCCSSL
from semiseg.lightning_modules.rml import RobustMutualLearning
from semiseg.lightning_modules.supervised import Supervised
from semiseg.lightning_modules.unimatch_v2 import UniMatchV2

__all__ = [
    "Cached",
    "FixMatch",
    "FixMatchCCSSL",
    "Method",
    "RobustMutualLearning",
    "Supervised",
    "UniMatchV2",
]
