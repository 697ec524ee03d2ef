"""Filling in the masks of points and scribbles, so that a head learns outlines from them too."""

from collections.abc import Iterable

import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import WholeImage
from semiseg.io.cache import MemoryCache
from semiseg.networks import Network
from semiseg.training.kernel_probe import KernelProbe
from semiseg.training.linear_probe import ProbeExamples, Whitening, tokens_of

MEMORY_GB = 1


class LabelSpreading:
    """A probe learns every label, and fills the unlabelled pixels of partly labelled images.

    Args:
        network: Gives the frozen encoder.
        images: The labelled images, whole.
        classes: How many there are.
    """

    def __init__(self, network: Network, images: Iterable[WholeImage], classes: int) -> None:
        self.network = network
        examples = ProbeExamples(classes)
        for whole in images:
            assert whole.mask is not None
            examples.add(self._tokens(whole), whole.mask[0].cpu())
        with torch.autocast("cpu", enabled=False):
            sample = torch.cat(examples.any_tokens)
            self.whitening = Whitening.fit(sample)
            features = self.whitening(torch.cat(examples.tokens))
            self.probe = KernelProbe.fit(features, torch.cat(examples.labels), classes)
            predicted = self.probe(self.whitening(sample)).argmax(1)
        self.class_pixels = predicted.bincount(minlength=classes).tolist()
        """How common the classes are. The labels cannot say, since points are chosen for being unusual."""
        self._filled: MemoryCache[Tensor] = MemoryCache(gigabytes=MEMORY_GB)

    def fill(self, whole: WholeImage) -> Tensor:
        """Return the image's mask [1, H, W], with the probe's labels wherever it had none."""
        assert whole.mask is not None
        if (filled := self._filled.get(whole.key)) is None:
            tokens = self._tokens(whole)
            with torch.autocast("cpu", enabled=False):
                predicted = self.probe.segment(self.whitening(tokens), whole.image.cpu())
            filled = torch.where(whole.mask == IGNORE, predicted.to(whole.mask.device), whole.mask)
            self._filled.put(whole.key, filled, size=filled.nbytes)
        return filled

    @torch.no_grad()
    def _tokens(self, whole: WholeImage) -> Tensor:
        return tokens_of(self.network.encode_cached(whole.image.to(self.network.mean.device))).cpu()
