"""Semi-supervised semantic segmentation with active learning."""

import os

# albumentations asks PyPI for its newest version on import, and nothing may leave the machine unasked.
os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")

IGNORE = 255
"""The mask value of pixels that have no label."""
