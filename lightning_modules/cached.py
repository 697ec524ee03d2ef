"""Self-training of a head on a frozen encoder's cached features."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor

from semiseg.batch import Views, WholeBatch
from semiseg.errors import UserError, require_within
from semiseg.inference.spec import DataSpec
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.networks import Encoding
from semiseg.networks.feature_crops import FeatureCrops
from semiseg.noise import cutmix, scale_channels
from semiseg.pseudo_labels import soft_consistency_loss


class Cached(FixMatch):
    """FixMatch in feature space: the encoder sees each image, or each fixed view of it, only once.

    The noise is a crop and a flip of the feature maps, and for the student channel dropout and CutMix.

    Args:
        channel_dropout: Share of the encoder's channels dropped for the student.
        labeled_dropout: That share on labelled images. By default `channel_dropout`.
        steps_per_image: The pool is cut to one seeded image for this many steps, since each costs
            an encoder pass.
        labeled_views: Add rescaled and recoloured views of the labelled images, to about this many in all.
        rare_crops: Share of the labelled crops that are placed on a class drawn for its rarity.
        warmup: Share of the steps spent on labels alone.
        temperature: Divides the teacher's logits to give soft labels. 0 gives hard ones.
    """

    def __init__(
        self,
        channel_dropout: float = 0.3,
        labeled_dropout: float | None = None,
        steps_per_image: int = 10,
        labeled_views: int = 0,
        rare_crops: float = 0.0,
        warmup: float = 0.0,
        temperature: float = 0.0,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        require_within(0, 0.95, channel_dropout=channel_dropout, labeled_dropout=labeled_dropout)
        require_within(1, None, steps_per_image=steps_per_image)
        require_within(0, 1, rare_crops=rare_crops, warmup=warmup)
        require_within(0, None, labeled_views=labeled_views, temperature=temperature)
        self.channel_dropout, self.steps_per_image = channel_dropout, steps_per_image
        self.labeled_dropout = channel_dropout if labeled_dropout is None else labeled_dropout
        self.rare_crops, self.warmup, self.temperature = rare_crops, warmup, temperature
        self.views = Views(whole=self.inference.tile_side, labeled_views=labeled_views)
        conflicts = {
            "network.cache_gb above 0, and a frozen encoder": not self.student.cache_gb,
            "network.drop_path=0": self.student.drop_path,
            "network.encoder_lr=null": self.student.encoder_lr is not None,
            "inference.window=null": self.inference.window,
            "compile=false": self.compile_mode,
        }
        if needs := [need for need, violated in conflicts.items() if violated]:
            raise UserError(
                f"The cached recipe needs {'; '.join(needs)}. Set that, or use --config cpu/fixmatch."
            )

    def build(self, spec: DataSpec) -> Self:
        super().build(spec)
        self.crops = FeatureCrops(self.student, spec.class_pixels or [1] * len(spec.classes), self.rare_crops)
        return self

    def needed_views(self, max_steps: int) -> Views:
        pool_size = max(1, max_steps // self.steps_per_image)
        return replace(
            super().needed_views(max_steps), pool_size=pool_size, start=round(self.warmup * max_steps)
        )

    def losses(self, batch: WholeBatch) -> dict[str, Tensor]:  # type: ignore[override]
        count = len(batch.labeled)
        crops, masks = self.crops(batch)
        if batch.pool:
            taught = self._teach(
                Encoding([level[count:] for level in crops.maps], crops.image[count:]), batch.box
            )
        rates = torch.tensor([[self.labeled_dropout]] * count + [[self.channel_dropout]] * len(batch.pool))
        draws = torch.rand(len(rates), max(level.shape[1] for level in crops.maps))
        factors = ((draws >= rates) / (1 - rates)).to(self.device)
        logits = self.student.decode(scale_channels(crops, factors)).logits
        losses = {"labeled": self.criterion(logits[:count], masks)}
        if batch.pool:
            losses["unlabeled"] = soft_consistency_loss(
                logits[count:], taught, self.temperature, self.threshold
            )
        return losses

    @torch.no_grad()
    def _teach(self, weak: Encoding, box: Tensor) -> Tensor:
        """Apply CutMix to `weak` in place, and return the teacher's logits, mixed alike."""
        logits = self.teacher.decode(weak).logits
        pixels = (weak.image * self.student.std + self.student.mean).clamp(0, 255).byte()
        self.pseudo_labels(logits, pixels, torch.ones_like(logits[:, 0], dtype=torch.bool), self.threshold)
        # On the encoder's grid, the box is the same at every resolution.
        grid = box.new_tensor(2 * weak.image.shape[-2:]) / self.student.size_multiple
        box = (box * grid).round() / grid
        for level in (*weak.maps, weak.image):
            level.copy_(cutmix(level, box))
        return cutmix(logits, box)
