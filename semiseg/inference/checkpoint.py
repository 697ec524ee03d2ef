"""The checkpoint format: tensors and builtins only, with all that is needed to rebuild the networks."""

import os
import pkgutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Self

import torch
from torch import Tensor

from semiseg import networks
from semiseg.errors import UserError
from semiseg.inference.spec import DataSpec
from semiseg.inference.tiling import Inference
from semiseg.io.files import JsonObject
from semiseg.networks import Network

FORMAT_VERSION = 1
RECORD_KEY = "semiseg"
ALLOW_VARIABLE = "SEMISEG_ALLOW"


@dataclass
class StoredNetwork:
    """How to rebuild one teacher."""

    class_path: str
    init_args: JsonObject
    prefix: str
    """What its keys in the `state_dict` start with."""


@dataclass
class StoredMethod:
    """How to rebuild the method around its networks."""

    class_path: str
    init_args: JsonObject
    """Its arguments, but for the networks."""
    network_args: dict[str, str]
    """The name of the network that each of those other arguments is."""


@dataclass
class CheckpointRecord:
    """What semiseg keeps in a checkpoint, beside Lightning's own keys."""

    spec: DataSpec
    inference: Inference
    networks: dict[str, StoredNetwork]
    best: str
    """The name of the network that validated best."""
    scores: dict[str, float | None]
    """The latest validation figures."""
    data: JsonObject
    """The run's `DataSource` settings. It is empty if the user's own loaders fed the run."""
    method: StoredMethod | None = None
    """Checkpoints of release 0.1.0 have none."""
    split: JsonObject | None = None
    """The run's `SplitRecord`. Those of release 0.1.0, and of the user's own loaders, have none."""

    def to_dict(self) -> JsonObject:
        """Convert the record to builtins."""
        return {"version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: JsonObject) -> Self:
        """Read a record from its builtins."""
        return cls(
            spec=DataSpec(**stored["spec"]),
            inference=Inference(**stored["inference"]),
            networks={name: StoredNetwork(**network) for name, network in stored["networks"].items()},
            best=stored["best"],
            scores=stored["scores"],
            data=stored["data"],
            method=StoredMethod(**stored["method"]) if stored.get("method") else None,
            split=stored.get("split"),
        )


def with_only_networks(content: JsonObject, names: Collection[str]) -> JsonObject:
    """Reduce a checkpoint's content to what these networks need in order to predict."""
    record = CheckpointRecord.from_dict(content[RECORD_KEY])
    record.networks = {name: record.networks[name] for name in names}
    prefixes = tuple(network.prefix for network in record.networks.values())
    weights = {key: value for key, value in content["state_dict"].items() if key.startswith(prefixes)}
    return content | {RECORD_KEY: record.to_dict(), "state_dict": weights}


@dataclass
class Checkpoint:
    """A checkpoint file, with its tensors mapped into memory."""

    record: CheckpointRecord
    step: int
    content: JsonObject
    """The whole of it, as Lightning wrote it."""

    @classmethod
    def read(cls, file: str | os.PathLike[str] | IO[bytes]) -> Self:
        """Open a checkpoint without running any code from it."""
        is_path = isinstance(file, str | os.PathLike)
        if isinstance(file, str | os.PathLike) and not (file := Path(file).expanduser()).is_file():
            raise UserError(
                f"The checkpoint {file} is not a file. A run keeps its own in RUN/checkpoints/best.ckpt."
            )
        try:
            content = torch.load(file, map_location="cpu", weights_only=True, mmap=is_path)
            version = content[RECORD_KEY]["version"]
            if version <= FORMAT_VERSION:
                return cls(CheckpointRecord.from_dict(content[RECORD_KEY]), content["global_step"], content)
        except Exception as error:  # A foreign file can fail in any way.
            raise UserError(
                f"{file} is not a semiseg checkpoint, is damaged, or holds code ({type(error).__name__}). "
                "Use a file from a run's checkpoints folder."
            ) from error
        raise UserError(
            f"{file} has format version {version}; this semiseg reads {FORMAT_VERSION}. Upgrade it."
        )

    def network_weights(self, name: str) -> dict[str, Tensor]:
        """Return one network's `state_dict`."""
        prefix, state = self.record.networks[name].prefix, self.content["state_dict"]
        return {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}

    def make_network(self, name: str, allow: Collection[str] = ()) -> Network:
        """Make a stored network, without its layers. Only bundled and allowed classes are imported."""
        stored = self.record.networks[name]
        bundled = [f"{networks.__name__}.{kind}" for kind in networks.__all__]
        if stored.class_path not in (*bundled, *allow, *os.environ.get(ALLOW_VARIABLE, "").split(",")):
            raise UserError(
                f"The checkpoint names the class {stored.class_path}, which is not part of semiseg. "
                f"If you trust it, set {ALLOW_VARIABLE}={stored.class_path}."
            )
        return pkgutil.resolve_name(stored.class_path)(**stored.init_args | {"weights": False})

    def load_network(self, name: str, allow: Collection[str] = ()) -> Network:
        """Rebuild a stored network for inference, without any download."""
        spec, network = self.record.spec, self.make_network(name, allow)
        with torch.random.fork_rng(devices=[]):  # Initialising the layers must not move the caller's draws.
            network.build(len(spec.classes), spec.bands)
        network.load_state_dict(self.network_weights(name))
        return network.requires_grad_(False).eval()
