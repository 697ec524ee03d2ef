"""A head in which coarse tokens say what is there, and gate a fine branch that says where."""

import torch.nn.functional as F
from torch import Tensor, nn

from semiseg.networks.base import Norm, conv_block

CELLS_PER_TOKEN = 4


class GatedHead(nn.Module):
    """A subclass makes the fine branch, and gives `mix` its output."""

    def __init__(self, inputs: int, detail_inputs: int, width: int, norm: Norm = nn.BatchNorm2d) -> None:
        super().__init__()
        self.norm = norm
        hidden = 4 * width
        self.tokens = conv_block(inputs, hidden, kernel=1, norm=norm)
        self.neighbours = nn.Conv2d(hidden, hidden, 3, padding=1, groups=hidden, padding_mode="replicate")
        self.context_and_gate = nn.Conv2d(hidden, 2 * width, 1)
        self.detail = self.make_detail(detail_inputs, width)
        self.fuse = conv_block(width, width, norm=norm)

    def make_detail(self, inputs: int, width: int) -> nn.Module:
        """Make the fine branch, which gives `width` channels at 4 x 4 cells a token."""
        raise NotImplementedError

    def mix(self, tokens: Tensor, fine: Tensor) -> tuple[Tensor, Tensor]:
        """Return the pixel features and the gated detail, both [B, width, 4h, 4w], of tokens [B, D, h, w]."""
        tokens = self.tokens(tokens)
        cells = [CELLS_PER_TOKEN * side for side in tokens.shape[-2:]]
        coarse = self.context_and_gate(tokens + self.neighbours(tokens))
        context, gate = F.interpolate(coarse, cells, mode="bilinear").chunk(2, dim=1)
        detail = self.detail(fine) * (1 + gate)
        return context + self.fuse(context + detail), detail
