"""The encoder's tokens of the images that points are asked on."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import torch
from torch import Tensor

from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import load
from semiseg.inference.tiling import Inference, even_spans
from semiseg.networks import Network
from semiseg.runtime import hardware
from semiseg.runtime.seeding import derive_seed
from semiseg.training.linear_probe import tokens_of

CANDIDATES = 300
"""Tokens of each image that may be asked about."""


@dataclass
class TokenGrid:
    """One image, as the encoder saw it."""

    tokens: Tensor  # [h, w, D]
    image: Tensor  # [1, bands, H, W], at the working scale
    size: tuple[int, int]  # of the original
    has_data: Tensor  # [h * w]

    def centres(self, positions: Tensor) -> Tensor:
        """Return the original's pixel (x, y) in the middle of each token, [n, 2]."""
        (rows, columns), (height, width) = self.tokens.shape[:2], self.size
        x, y = (positions % columns + 0.5) * width / columns, (positions // columns + 0.5) * height / rows
        return torch.stack([x, y], dim=1).long()

    def token_at(self, x: int, y: int) -> Tensor:
        """Return the token [D] that holds a pixel of the original."""
        (rows, columns), (height, width) = self.tokens.shape[:2], self.size
        return self.tokens[min(y * rows // height, rows - 1), min(x * columns // width, columns - 1)].clone()


@dataclass
class Candidates:
    """The points of one image that may be asked about."""

    pixels: Tensor  # [n, 2], x and y
    tokens: Tensor  # float16 [n, D]


@dataclass
class TokenSource:
    """Encodes images in the tiles and at the scale of `fit`, which then finds them in the cache."""

    root: Path
    network: Network
    spec: DataSpec
    seed: int

    @torch.no_grad()
    def grid(self, path: str) -> TokenGrid:
        """Encode an image, or look it up."""
        loaded, device = load(self.root / path, self.spec), self.network.mean.device
        image = loaded.image[None]
        rows, columns = (even_spans(side, Inference().tile_side) for side in image.shape[-2:])
        with hardware.autocast(device):
            tiles = [
                tokens_of(
                    self.network.encode_cached(image[..., slice(*row), slice(*column)].to(device))
                ).cpu()
                for row, column in product(rows, columns)
            ]
        tokens = _joined(tiles, columns=len(columns))
        grid = TokenGrid(
            tokens, image, loaded.size, has_data=torch.ones(tokens.shape[:2].numel(), dtype=torch.bool)
        )
        if loaded.missing is not None:
            x, y = grid.centres(torch.arange(len(grid.has_data))).T
            grid.has_data = ~torch.from_numpy(loaded.missing)[y, x]
        return grid

    def candidates(self, path: str, grid: TokenGrid) -> Candidates:
        """Draw an image's candidates, in a seeded random order."""
        order = torch.randperm(len(grid.has_data), generator=self.generator(path))
        positions = order[grid.has_data[order]][:CANDIDATES]
        return Candidates(grid.centres(positions), grid.tokens.flatten(0, 1)[positions])

    def generator(self, *context: int | str) -> torch.Generator:
        """Return a generator that depends on the run's seed and the context alone."""
        return torch.Generator().manual_seed(derive_seed(self.seed, "clicks", *context))


def _joined(tiles: Sequence[Tensor], columns: int) -> Tensor:
    """Tiles may differ by a token in size, so each is cut to the smallest."""
    height, width = (min(tile.shape[axis] for tile in tiles) for axis in (0, 1))
    cut = [tile[:height, :width] for tile in tiles]
    return torch.cat(
        [torch.cat(cut[start : start + columns], dim=1) for start in range(0, len(cut), columns)]
    )
