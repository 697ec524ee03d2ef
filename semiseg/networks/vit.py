"""Plain Vision Transformers as encoders."""

from contextlib import nullcontext
from typing import Any, Self, cast

import torch
from timm.models import VisionTransformer
from torch import Tensor, nn

from semiseg.errors import UserError, require_within
from semiseg.networks.base import Network
from semiseg.networks.encoding import Encoding
from semiseg.networks.repeatable import BicubicByMatrices

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


class PlainViT(Network):
    """Encodes an image as the normalised outputs of four evenly spaced blocks.

    Args:
        frozen_blocks: Do not train the embeddings and this many of the first blocks, which then need no
            backward pass.
    """

    backbone: VisionTransformer

    def __init__(self, *args: Any, frozen_blocks: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        require_within(0, None, frozen_blocks=frozen_blocks)
        self.frozen_blocks = frozen_blocks

    def build(self, classes: int, bands: int = 3) -> Self:
        """Make the layers, and freeze the first ones."""
        super().build(classes, bands)
        blocks = self.backbone.blocks
        if self.frozen_blocks >= len(blocks):
            raise UserError(
                f"frozen_blocks={self.frozen_blocks}, but {self.encoder!r} has {len(blocks)} blocks. "
                "Give fewer, or set frozen=true."
            )
        if self.frozen_blocks and not self.frozen:
            self.backbone.requires_grad_(False)
            for trained in (*blocks[self.frozen_blocks :], self.backbone.norm):
                trained.requires_grad_(True)
        return self

    def make_backbone(self, bands: int) -> int:
        """Set `backbone` and return its width."""
        encoder = self.create_encoder(bands, dynamic_img_size=True, num_classes=0)
        self.backbone = cast(VisionTransformer, encoder)
        # An encoder that was pretrained with pooling, as EVA02 is, has its last norm behind that.
        if not isinstance(getattr(encoder, "fc_norm", nn.Identity()), nn.Identity):
            encoder.norm, encoder.fc_norm = encoder.fc_norm, nn.Identity()
        self.backbone.attn_pool = None  # type: ignore[assignment]
        self.size_multiple = self.backbone.patch_embed.patch_size[0]
        self.smallest_side = 4 * self.size_multiple
        depth = len(self.backbone.blocks)
        self.blocks = [max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3, 4)]
        return self.backbone.embed_dim

    def feature_maps(self, image: Tensor) -> Encoding:
        """Return the four blocks' patch tokens as maps, and the last block's class token."""
        distinct_blocks = sorted(set(self.blocks))
        must_repeat = self.backbone.training and torch.are_deterministic_algorithms_enabled()
        with BicubicByMatrices() if must_repeat else nullcontext():
            outputs = self.backbone.forward_intermediates(
                image,
                indices=distinct_blocks,
                return_prefix_tokens=True,
                norm=True,
                output_fmt="NLC",
                intermediates_only=True,
            )
        grid = [side // self.size_multiple for side in image.shape[-2:]]
        maps, class_token = {}, None
        for block, tokens in zip(distinct_blocks, outputs, strict=True):
            if isinstance(tokens, tuple):
                tokens, prefix_tokens = tokens
                class_token = prefix_tokens[:, 0]
            maps[block] = cast(Tensor, tokens).unflatten(1, grid).permute(0, 3, 1, 2)
        return Encoding([maps[block] for block in self.blocks], image, class_token)
