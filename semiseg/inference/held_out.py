"""Predicting each labelled image without its own label. A trained model repeats even a wrong one."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor
from tqdm import tqdm

from semiseg.datasets.samples import Sample
from semiseg.inference.spec import DataSpec
from semiseg.inference.streaming import load
from semiseg.inference.tiling import Inference, Segmenter, even_spans
from semiseg.io.pictures import resize_mask
from semiseg.networks import Network
from semiseg.runtime import hardware
from semiseg.training.linear_probe import LinearProbe, ProbeExamples, Whitening, tokens_of

FOLDS = 5
MOST_LEARNT = 200
"""The probes learn from at most this many images."""


@torch.no_grad()
def _tokens(network: Network, image: Tensor) -> Tensor:
    device = network.mean.device
    with hardware.autocast(device):
        return tokens_of(network.encode_cached(image.to(device))).cpu()


@dataclass(kw_only=True)
class ProbeSegmenter(Segmenter):
    """Segments one image at a time, with a linear probe in place of the network's head."""

    whitening: Whitening
    probe: LinearProbe
    unseen_classes: Sequence[int]
    """The classes of which the probe had no example."""

    def logits(self, images: Tensor) -> Tensor:
        """Return the logits [1, C, h, w] of the encoder's tokens."""
        tokens = _tokens(self.networks[0], images)
        with torch.autocast("cpu", enabled=False):
            logits = self.probe(self.whitening(tokens))
        return logits.permute(2, 0, 1)[None].to(images.device)


def held_out_segmenters(network: Network, spec: DataSpec, samples: Sequence[Sample]) -> list[ProbeSegmenter]:
    """Return, for each of two or more samples, a probe that has learnt only from the other folds."""
    inference, classes = Inference(), len(spec.classes)
    count = min(len(samples), MOST_LEARNT)
    folds = min(FOLDS, count)
    fold_of = [position % folds for position in range(len(samples))]
    learnt = torch.randperm(len(samples), generator=torch.Generator().manual_seed(0))[:count].tolist()
    by_fold = [ProbeExamples(classes) for _ in range(folds)]
    for position in tqdm(learnt, desc="Reading the labels", mininterval=1, delay=2):
        image = load(samples[position].file, spec).image[None]
        mask = torch.tensor(resize_mask(samples[position].read_mask(), (image.shape[2], image.shape[3])))
        for rows, columns in product(*(even_spans(side, inference.tile_side) for side in mask.shape)):
            tile = ..., slice(*rows), slice(*columns)
            by_fold[fold_of[position]].add(_tokens(network, image[tile]), mask[tile])

    whitening = Whitening.fit(torch.cat([tokens for fold in by_fold for tokens in fold.any_tokens]))
    segmenters = []
    for held_out in by_fold:
        others = [fold for fold in by_fold if fold is not held_out]
        features = torch.cat([whitening(tokens) for fold in others for tokens in fold.tokens])
        labels = torch.cat([labels for fold in others for labels in fold.labels])
        segmenter = ProbeSegmenter(
            [network],
            inference,
            whitening=whitening,
            probe=LinearProbe.fit(features, labels, classes),
            unseen_classes=sorted(set(range(classes)) - set(labels.tolist())),
        )
        segmenters.append(segmenter)
    return [segmenters[fold] for fold in fold_of]
