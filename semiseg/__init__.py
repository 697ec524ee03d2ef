"""Semi-supervised semantic segmentation with active learning."""

import os

_CHECKOUT = os.path.dirname(os.path.dirname(__file__))
if not os.path.isdir(os.path.join(os.path.dirname(__file__), "lightning_modules")):
    # In a checkout, four subpackages lie beside this one. An installed copy holds them itself.
    __path__.append(_CHECKOUT)

# albumentations asks PyPI for its newest version on import, and nothing may leave the machine unasked.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

IGNORE = 255
"""The mask value of pixels that have no label."""
