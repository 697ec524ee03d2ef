"""A frozen encoder's features of whole images, kept on disk."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from semiseg.io.cache import DiskCache
from semiseg.io.tensors import digest, load_tensors, save_tensors, weights_digest
from semiseg.networks.encoding import Encoding


class FeatureCache:
    """Finds an image's float16 feature maps by a hash of its pixels and of the encoder's weights.

    Args:
        backbone: The frozen encoder.
        extraction: Says which of its outputs are taken.
        gigabytes: The cache's limit.
    """

    def __init__(self, backbone: nn.Module, extraction: str, gigabytes: float) -> None:
        self._cache = DiskCache("features", gigabytes=gigabytes)
        self._encoder_digest = digest(extraction, weights_digest(backbone))

    def encode(self, images: Tensor, normalised: Tensor, encoder: Callable[[Tensor], Encoding]) -> Encoding:
        """Look up each of the images [B, bands, H, W], or else run `encoder` on its `normalised` form."""
        pairs = zip(images.split(1), normalised.split(1), strict=True)
        return Encoding.concatenate([self._encode_one(*pair, encoder) for pair in pairs])

    def _encode_one(
        self, image: Tensor, normalised: Tensor, encoder: Callable[[Tensor], Encoding]
    ) -> Encoding:
        device = image.device.type
        precision = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        key = digest(self._encoder_digest, f"{precision} {normalised.shape}", image.permute(0, 2, 3, 1))
        tensors = load_tensors(self._cache, key)
        if tensors is None:
            fresh = encoder(normalised)
            tensors = {str(depth): level.half().cpu() for depth, level in enumerate(fresh.maps)}
            if fresh.token is not None:
                tensors["token"] = fresh.token.float().cpu()
            save_tensors(self._cache, key, tensors)
            tensors = load_tensors(self._cache, key) or tensors  # Mapped from the file, they hold no memory.
        tensors = {name: tensor.to(image.device) for name, tensor in tensors.items()}
        token = tensors.pop("token", None)
        return Encoding(list(tensors.values()), normalised, token)
