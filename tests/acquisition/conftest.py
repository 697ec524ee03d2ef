import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from semiseg.acquisition import Descriptors, describe, embed, group_patches


@pytest.fixture(scope="session")
def golden():
    """Inputs, and the outputs that the papers' own code gives for them."""
    cases = json.loads(Path(__file__).with_name("golden.json").read_text())
    return {
        name: SimpleNamespace(
            **{k: torch.from_numpy(np.array(v)) if isinstance(v, list) else v for k, v in case.items()}
        )
        for name, case in cases.items()
    }


@pytest.fixture(scope="session")
def seeded():
    return lambda seed=0: torch.Generator().manual_seed(seed)


@pytest.fixture(scope="session")
def scenes(seeded):
    """Builds a pool of noisy copies of a few scenes; image i shows scene `i // copies`."""

    def build(count, copies, masked=(), classes=5, noise=0.05):
        generator, images = seeded(), []
        for _ in range(count):
            scene = torch.randn(8 + classes, 8, 8, generator=generator)
            scene += torch.randn(8 + classes, 1, 1, generator=generator)
            for _ in range(copies):
                copy = scene + noise * torch.randn(scene.shape, generator=generator)
                features, logits = copy.split([8, classes])
                mask = logits.argmax(0).byte() if len(images) in masked else None
                images.append(
                    describe(features, logits, mask)
                    | group_patches(features)
                    | {"embedding": embed(features)}
                )
        return Descriptors.stack(images)

    return build


@pytest.fixture(scope="session")
def random_confusion(seeded):
    """Builds dense tables `[N, C, C]` in which about half of the classes are absent."""

    def build(size, classes, seed=0):
        generator = seeded(seed)
        rows = (2 * torch.randn(size, classes, classes, generator=generator)).double().softmax(2)
        return rows * (torch.rand(size, classes, 1, generator=generator) < 0.5)

    return build
