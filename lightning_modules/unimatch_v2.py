"""UniMatch V2."""

import torch
import torch.nn.functional as F
from torch import Tensor

from semiseg.batch import Batch, Unlabeled, Views
from semiseg.lightning_modules.fixmatch import FixMatch
from semiseg.noise import complementary_masks, cutmix, scale_channels
from semiseg.runtime.seeding import derive_seed


class UniMatchV2(FixMatch):
    """UniMatch V2 (Yang et al., 2025, arXiv 2410.10777).

    An EMA teacher labels the weak view. Two strong views, each with its own CutMix box, learn those
    labels through complementary halves of the encoder's channels.

    Departures: all images share one student pass, which matters only to networks with BatchNorm.
    Logits are upsampled between pixel centres (`align_corners=False`). Pixels are counted over all
    ranks and not per rank.
    """

    views = Views(strong=2)

    def channel_factors(self, pool: Unlabeled, channels: int) -> Tensor:
        """[2B, channels]. They are drawn for the global batch, so that any device count gives the same."""
        generator = torch.Generator(self.device).manual_seed(
            derive_seed(self.seed, self.global_step, "dropout")
        )
        return complementary_masks(pool.global_size, channels, generator)[:, pool.position].flatten(0, 1)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        labeled, pool = batch
        count, targets = len(labeled.image), self.label(pool)
        encoding = self.student.encode(torch.cat([labeled.image, *map(cutmix, pool.strong, pool.box)]))
        factors = self.channel_factors(pool, max(level.shape[1] for level in encoding.maps))
        logits = self.student.decode(
            scale_channels(encoding, F.pad(factors, (0, 0, count, 0), value=1))
        ).logits
        on_labeled, *on_strong = logits.split([count, len(pool.weak), len(pool.weak)])
        first, second = (
            self.consistency(view, targets.mixed(box), threshold=self.threshold)
            for view, box in zip(on_strong, pool.box, strict=True)
        )
        return {"labeled": self.criterion(on_labeled, labeled.mask) / 2, "unlabeled": (first + second) / 4}
