"""Pictures of a query: a contact sheet of the chosen images, and a map of the pool."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from matplotlib.figure import Figure
from PIL import Image, ImageDraw, ImageFont, ImageOps
from torch import Tensor

from semiseg.io import legend
from semiseg.io.files import atomic_path
from semiseg.io.pictures import write_picture

MAX_TILES = 100
TILE_WIDTH, TILE_HEIGHT, CAPTION_HEIGHT, GAP = 224, 168, 20, 6
MAX_BACKGROUND_POINTS = 20_000
NUMBERED_PICKS = 30


def contact_sheet(images: Iterable[np.ndarray], captions: Sequence[str], path: Path) -> None:
    """Save thumbnails of the first 100 uint8 images [H, W, 3], reading one at a time."""
    captions = captions[:MAX_TILES]
    columns = max(1, math.ceil(math.sqrt(len(captions))))
    rows = max(1, math.ceil(len(captions) / columns))
    width, height = TILE_WIDTH + GAP, TILE_HEIGHT + CAPTION_HEIGHT + GAP
    sheet = Image.new("RGB", (columns * width + GAP, rows * height + GAP), "white")
    draw = ImageDraw.Draw(sheet)
    font = legend.font(12)
    for index, (caption, image) in enumerate(zip(captions, images, strict=False)):
        left, top = GAP + index % columns * width, GAP + index // columns * height
        scale = min(TILE_WIDTH / image.shape[1], TILE_HEIGHT / image.shape[0])
        size = max(1, round(image.shape[1] * scale)), max(1, round(image.shape[0] * scale))
        thumbnail = Image.fromarray(image).resize(size)
        sheet.paste(ImageOps.pad(thumbnail, (TILE_WIDTH, TILE_HEIGHT), color="#eeeeee"), (left, top))
        draw.text((left, top + TILE_HEIGHT + 2), _shortened(caption, font), "black", font)
    write_picture(path, sheet)


def _shortened(caption: str, font: ImageFont.FreeTypeFont) -> str:
    """Cut from the middle, since a rank leads and a file name ends the caption."""
    text = caption = " ".join(caption.encode(errors="replace").decode().split())
    kept = min(len(caption), 80)
    while font.getlength(text) > TILE_WIDTH:
        kept -= 1
        head, tail = kept // 4, kept - kept // 4
        text = f"{caption[:head]}…{caption[-tail:]}"
    return text


def principal_plane(embeddings: Tensor) -> Tensor:
    """Return coordinates [N, 2] on the first two principal axes of an even sample of `embeddings` [N, E]."""
    if not len(embeddings):
        return torch.zeros(0, 2)
    sample = embeddings[:: math.ceil(len(embeddings) / 1000)]
    mean = sample.mean(0)
    axes = torch.linalg.svd(sample - mean, full_matrices=False).Vh[:2].T
    return F.pad(embeddings @ axes - mean @ axes, (0, 2 - axes.shape[1]))


def pool_map(embeddings: Tensor, labeled: Sequence[int], picks: Sequence[int], path: Path) -> None:
    """Save a scatter plot of the pool's embeddings [N, E] in which labelled and chosen images stand out."""
    points = principal_plane(torch.as_tensor(embeddings).float()).numpy()
    known, chosen = points[list(labeled)], points[list(picks)]
    figure = Figure(figsize=(8, 6.5), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, group, colour in [
        ("pool", np.delete(points, list(labeled), axis=0), "#c4c4c4"),
        ("labelled", known, "#0072b2"),
    ]:
        shown = group[:: max(1, math.ceil(len(group) / MAX_BACKGROUND_POINTS))]
        axes.scatter(
            shown[:, 0], shown[:, 1], s=12, color=colour, linewidths=0, label=f"{name} ({len(group):,})"
        )
    axes.scatter(
        chosen[:, 0], chosen[:, 1], s=45, color="#d55e00", marker="x", label=f"chosen ({len(chosen):,})"
    )
    for rank, point in enumerate(chosen[:NUMBERED_PICKS], 1):
        axes.annotate(str(rank), point, xytext=(4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="First principal component", ylabel="Second principal component", xticks=[], yticks=[])
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with atomic_path(path) as temporary:
        figure.savefig(temporary)
