"""Plain Vision Transformers as encoders."""

from typing import Any

from torch import Tensor

from semiseg.networks.base import Encoding, Network

DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"


class PlainViT(Network):
    """Encodes an image as the normalised outputs of four evenly spaced blocks."""

    backbone: Any

    def make_backbone(self, bands: int) -> int:
        """Set `backbone` and return its width."""
        self.backbone = self.create_encoder(bands, dynamic_img_size=True, num_classes=0, global_pool="")
        self.size_multiple = self.backbone.patch_embed.patch_size[0]
        self.smallest_side = 4 * self.size_multiple
        depth = len(self.backbone.blocks)
        self.blocks = [max(0, depth * quarter // 4 - 1) for quarter in (1, 2, 3, 4)]
        return self.backbone.embed_dim

    def feature_maps(self, image: Tensor) -> Encoding:
        blocks = sorted(set(self.blocks))
        outputs = self.backbone.forward_intermediates(
            image, blocks, return_prefix_tokens=True, norm=True, output_fmt="NLC", intermediates_only=True
        )
        has_prefix = isinstance(outputs[-1], tuple)
        grid = [side // self.size_multiple for side in image.shape[-2:]]
        patches = {block: out[0] if has_prefix else out for block, out in zip(blocks, outputs, strict=True)}
        maps = [patches[block].unflatten(1, grid).permute(0, 3, 1, 2) for block in self.blocks]
        return Encoding(maps, image, outputs[-1][1][:, 0] if has_prefix else None)
