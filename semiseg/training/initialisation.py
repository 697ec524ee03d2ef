"""Starting from a stored model's weights, whose classes may be other ones."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from semiseg.datasets.names import find_class
from semiseg.errors import UserError, first_few
from semiseg.inference.checkpoint import Checkpoint
from semiseg.networks import Network

log = logging.getLogger(__name__)


def initialise_from(path: Path, groups: Sequence[Mapping[str, Network]], classes: Sequence[str]) -> None:
    """Give each network the stored weights of its kind. Classes that the model lacks keep their random start.

    Args:
        path: The checkpoint.
        groups: The students, and then their teachers, each by name.
        classes: Those of the networks.
    """
    checkpoint = Checkpoint.read(path)
    stored_classes = checkpoint.record.spec.classes
    rows = {
        row: old for row, name in enumerate(classes) if (old := find_class(name, stored_classes)) is not None
    }
    sources = {name: _stored_match(checkpoint, name, network) for name, network in groups[0].items()}
    if not any(sources.values()):
        kinds = [
            f"{each.class_path} on {each.init_args['encoder']}"
            for each in checkpoint.record.networks.values()
        ]
        raise UserError(
            f"--init_from {path} holds {' and '.join(kinds)}, which fits no network of this run. Give the "
            "--config that it was trained with, and images with the same bands."
        )
    for name, source in sources.items():
        if source is None:
            log.warning(
                f"{path} has no weights for the {name}, which starts afresh. A run's last.ckpt has all."
            )
            continue
        weights = checkpoint.network_weights(source)
        for key, fresh in groups[0][name].classifier.state_dict(prefix="classifier.").items():
            weights[key] = fresh.index_put(
                (torch.tensor([*rows], dtype=torch.long),), weights[key][[*rows.values()]]
            )
        for group in groups:
            group[name].load_state_dict(weights)
    new = [name for row, name in enumerate(classes) if row not in rows]
    log.info(f"Starting from {path}." + (f" New classes: {first_few(new, 12)}." if new else ""))


def _stored_match(checkpoint: Checkpoint, name: str, network: Network) -> str | None:
    def shapes(state: Mapping[str, torch.Tensor]) -> dict[str, torch.Size]:
        return {key: value.shape[key.startswith("classifier.") :] for key, value in state.items()}

    namesake_first = sorted(checkpoint.record.networks, key=lambda stored: stored != name)
    ours = shapes(network.state_dict())
    return next((each for each in namesake_first if shapes(checkpoint.network_weights(each)) == ours), None)
