"""The checkpoint format: tensors and builtins only, with all that is needed to rebuild the networks.

Beside Lightning's own keys, `checkpoint["semiseg"]` holds:

- `version`: the format version.
- `spec`, `inference`: the fields of `DataSpec` and `Inference`.
- `networks`: by name, each network's `class_path`, `init_args` and `prefix` in the `state_dict`.
- `best`: the name of the network that validated best; `scores`: the latest validation figures.
- `data`: the data settings of the run.
"""

import importlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch

from semiseg import networks
from semiseg.errors import UserError
from semiseg.networks import Network

FORMAT_VERSION = 1
ALLOW_VARIABLE = "SEMISEG_ALLOW"


def class_path(network: Network) -> str:
    kind = type(network)
    bundled = getattr(networks, kind.__name__, None) is kind
    return f"{networks.__name__ if bundled else kind.__module__}.{kind.__name__}"


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    if not Path(path).is_file():
        raise UserError(
            f"The checkpoint {path} is not a file. A run keeps its own in RUN/checkpoints/best.ckpt."
        )
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        version = checkpoint["semiseg"]["version"]
    except Exception as error:  # a foreign file can fail in any way
        raise UserError(
            f"{path} is not a semiseg checkpoint, is damaged, or holds code ({type(error).__name__}). "
            "Use a file from a run's checkpoints folder."
        ) from error
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} has format version {version}; this semiseg reads {FORMAT_VERSION}. Upgrade it."
        )
    return checkpoint


def network_weights(checkpoint: dict[str, Any], name: str) -> dict[str, torch.Tensor]:
    prefix = checkpoint["semiseg"]["networks"][name]["prefix"]
    return {
        key.removeprefix(prefix): value
        for key, value in checkpoint["state_dict"].items()
        if key.startswith(prefix)
    }


def load_network(checkpoint: dict[str, Any], name: str, allow: Collection[str] = ()) -> Network:
    """Rebuild a stored network, without any download. Only bundled and allowed classes are imported."""
    stored, spec = checkpoint["semiseg"]["networks"][name], checkpoint["semiseg"]["spec"]
    bundled = [f"{networks.__name__}.{kind}" for kind in networks.__all__]
    if stored["class_path"] not in (*bundled, *allow, *os.environ.get(ALLOW_VARIABLE, "").split(",")):
        raise UserError(
            f"The checkpoint names the class {stored['class_path']}, which is not part of semiseg. "
            f"If you trust it, set {ALLOW_VARIABLE}={stored['class_path']}."
        )
    module, _, kind = stored["class_path"].rpartition(".")
    network = getattr(importlib.import_module(module), kind)(**stored["init_args"] | {"weights": False})
    network.build(len(spec["classes"]), spec["bands"]).load_state_dict(network_weights(checkpoint, name))
    return network.requires_grad_(False).eval()
