"""Filling in the masks of points and scribbles, so that a head learns outlines from them too."""

from collections.abc import Iterable

import torch
from torch import Tensor

from semiseg import IGNORE
from semiseg.batch import WholeImage
from semiseg.io.cache import MemoryCache
from semiseg.networks import Network
from semiseg.training.linear_probe import LinearProbe, Whitening, labeled_tokens, tokens_of

UNLABELED_TOKENS = 64
"""Of each image, for the principal axes."""
MEMORY_GB = 1


class LabelSpreading:
    """A linear probe learns every label, and fills the unlabelled pixels of partly labelled images.

    Args:
        network: Gives the frozen encoder.
        images: The labelled images, whole.
        classes: How many there are.
    """

    def __init__(self, network: Network, images: Iterable[WholeImage], classes: int) -> None:
        self.network = network
        generator = torch.Generator().manual_seed(0)
        samples, examples, labels = [], [], []
        for whole in images:
            assert whole.mask is not None
            tokens = self._tokens(whole)
            positions, its_labels = labeled_tokens(whole.mask[0].cpu(), tokens.shape[:2], classes, generator)
            tokens = tokens.flatten(0, 1)
            samples.append(tokens[torch.randperm(len(tokens), generator=generator)[:UNLABELED_TOKENS]])
            examples.append(tokens[positions])
            labels.append(its_labels)
        with torch.autocast("cpu", enabled=False):
            sample = torch.cat(samples)
            self.whitening = Whitening.fit(sample)
            self.probe = LinearProbe.fit(self.whitening(torch.cat(examples)), torch.cat(labels), classes)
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
