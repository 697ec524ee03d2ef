"""Fitting a bundled config's batch sizes to the number of devices."""

import logging
import math
from collections.abc import Collection

from semiseg.io.files import JsonObject
from semiseg.runs.folder import RunFolder
from semiseg.runs.settings import read_settings
from semiseg.workflows.launch import Hardware
from semiseg.workflows.training_settings import DATA

NAMES = ("batch_size", "unlabeled_batch_size")
log = logging.getLogger(__name__)


def fit_batch_sizes(settings: JsonObject, typed: Collection[str], begun: RunFolder | None) -> None:
    """Set the sizes that the user has not `typed`: to a begun run's own, or else to the next that fit."""
    data = settings.setdefault("data", {})
    free = [name for name in NAMES if name not in typed]
    if begun:
        stored = read_settings(begun.config)["data"]
        data |= {name: stored[name] for name in free}
        return
    trainer = settings.get("trainer", {})
    hardware = Hardware.of({"devices": "auto", **trainer})
    parts = hardware.count_ranks() * trainer.get("accumulate_grad_batches", 1)
    if parts <= 1:
        return
    given = DATA.complete(data)
    sizes = {name: given[name] or given["batch_size"] for name in NAMES}
    multiples = {"batch_size": parts, "unlabeled_batch_size": 2 * parts}  # CutMix pairs images on a device.
    follows_typed_size = "batch_size" in typed and not given["unlabeled_batch_size"]
    if follows_typed_size or settings["model"]["class_path"].endswith(".Supervised"):
        del multiples["unlabeled_batch_size"]
    for name, multiple in multiples.items():
        if name in free:
            data[name] = multiple * math.ceil(sizes[name] / multiple)
            if data[name] != sizes[name]:
                log.info(f"data.{name} grows from {sizes[name]} to {data[name]}, to be split {parts} ways.")
