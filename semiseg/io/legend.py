"""Captions and class legends on pictures."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np
from matplotlib.font_manager import FontProperties, findfont
from PIL import Image, ImageDraw, ImageFont

from semiseg import IGNORE
from semiseg.io.pictures import PALETTE

LINE_HEIGHT, SWATCH, GAP = 22, 14, 8
NARROWEST = 320


@lru_cache
def font(size: int) -> ImageFont.FreeTypeFont:
    """Return a font with accented letters, which Pillow's own lacks."""
    return ImageFont.truetype(str(findfont(FontProperties(family="DejaVu Sans"))), size)


def with_legend(
    picture: np.ndarray, classes: Sequence[str], shown: Iterable[int], caption: str = ""
) -> Image.Image:
    """Add a strip under a picture [H, W, 3] that names the colours of the `shown` classes."""
    height, width = len(picture), max(NARROWEST, picture.shape[1])
    entries, left, top = [], GAP, height + GAP + (LINE_HEIGHT if caption else 0)
    for index in sorted(set(shown)):
        name = "no label (untinted)" if index == IGNORE else " ".join(classes[index].split())
        entry_width = SWATCH + 3 * GAP + round(font(13).getlength(name))
        if left > GAP and left + entry_width > width:
            left, top = GAP, top + LINE_HEIGHT
        entries.append((left, top, index, name))
        left += entry_width

    sheet = Image.new("RGB", (width, top + LINE_HEIGHT), "white")
    sheet.paste(Image.fromarray(picture))
    pen = ImageDraw.Draw(sheet)
    pen.text(
        (GAP, height + GAP), " ".join(caption.encode(errors="replace").decode().split()), "black", font(13)
    )
    for left, top, index, name in entries:
        pen.rectangle(
            (left, top, left + SWATCH, top + SWATCH), tuple(PALETTE[index].tolist()), outline="grey"
        )
        pen.text((left + SWATCH + GAP // 2, top), name, "black", font(13))
    return sheet
