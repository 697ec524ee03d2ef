"""UniMatch V2."""

import torch
from torch import Tensor

from semiseg.batch import Batch, Unlabeled, Views, concatenate
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.noise import complementary_masks, cutmix
from semiseg.runtime.seeding import derive_seed


class UniMatchV2(FixMatch):
    """UniMatch V2 (Yang et al., 2025, arXiv 2410.10777).

    An EMA teacher labels the weak view. Two strong views, each with its own CutMix box, learn those
    labels through complementary halves of the encoder's channels:

        L = (labelled + (first view + second view) / 2) / 2

    Departures from the paper:

    - All images share one student pass, which matters only to networks with BatchNorm.
    - Logits are upsampled between pixel centres (`align_corners=False`).
    - Pixels are counted over all ranks and not per rank.
    """

    views = Views(strong=2)

    def channel_factors(self, pool: Unlabeled, channels: int) -> Tensor:
        """Draw both views' factors, [2B, channels], for the global batch, so that any device count agrees."""
        seed = derive_seed(self.seed, self.global_step, "dropout")
        generator = torch.Generator(self.device).manual_seed(seed)
        return complementary_masks(pool.global_size, channels, generator)[:, pool.position].flatten(0, 1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """Return the labelled and the unlabelled term."""
        labeled, pool = batch
        targets = self.label(pool)
        strong = [cutmix(pool.strong[view], pool.box[view]) for view in range(2)]
        encoding = self.student.encode(concatenate([labeled.image, *strong]))
        strong_factors = self.channel_factors(pool, encoding.channels)
        labeled_factors = strong_factors.new_ones(len(labeled.image), encoding.channels)
        noisy = encoding.scale_channels(torch.cat([labeled_factors, strong_factors]))
        logits = self.student.decode(noisy).logits
        on_labeled, on_first, on_second = logits.split([len(labeled.image), len(pool.weak), len(pool.weak)])
        first = self.consistency(on_first, targets.mixed(pool.box[0]), threshold=self.threshold)
        second = self.consistency(on_second, targets.mixed(pool.box[1]), threshold=self.threshold)
        return {
            "labeled": self.criterion(on_labeled, labeled.mask) / 2,
            "unlabeled": (first + second) / 4,
        }
