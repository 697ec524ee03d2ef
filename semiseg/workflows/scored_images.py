"""Finding the images that a stored model may be scored on: never, unasked, those that it learnt from."""

import logging
import os
from pathlib import Path

from semiseg.datamodules import SegmentationData
from semiseg.datasets.holdout import Holdout
from semiseg.datasets.samples import Sample
from semiseg.datasets.split_record import SplitRecord
from semiseg.errors import UserError, first_few
from semiseg.model import Model
from semiseg.runs.folder import RunFolder, read_record
from semiseg.workflows.stored_data import pool_of

log = logging.getLogger(__name__)


def scan_for_scoring(data: SegmentationData, model: Model, ckpt_path: str | Path, split: str) -> None:
    """Scan the data, and make its `val` or `test` set the run's own, one that the user named, or refuse."""
    record = SplitRecord(**model.record.split) if model.record.split else None
    earlier = record.holdout() if record else Holdout(by_hash_alone=True)
    pool = pool_of(ckpt_path, data.root)
    data.scan(pool, spec=model.spec, for_training=False, earlier=earlier)
    is_named = getattr(data, split) is not None
    if record is None and model.record.data and not is_named and not _is_as_released(data, ckpt_path, split):
        data.scan(pool, spec=model.spec, for_training=True, earlier=earlier)
        if not _has_the_runs_hash(data, ckpt_path, split):
            raise _refusal(data, split, "its run's splits.json is missing, or does not fit these labels")
    if record is None:
        return
    if split == "val" and not is_named:
        _restore_validation(data, record)
    samples: list[Sample] = getattr(data.catalog, split)
    trained_digests = set(record.labeled.values())
    trained_on = [each.path for each in samples if data.findings.digests[each.path] in trained_digests]
    # Images that were saved again keep only their names. Another dataset may share a few of those by chance.
    trained_names = set(map(_name, record.labeled))
    namesakes = [each.path for each in samples if _name(each.path) in trained_names]
    if record.automatic and 2 * len(namesakes) > len(trained_names):
        trained_on = namesakes
    if trained_on and not is_named:
        raise _refusal(data, split, f"it was trained on {first_few(trained_on)}")
    if trained_on:
        log.warning(f"The model was trained on {first_few(trained_on)}, so this score is too high.")


def _restore_validation(data: SegmentationData, record: SplitRecord) -> None:
    """Find the images that the run held out, by their pixels or else by their names."""
    catalog = data.catalog
    samples = [*catalog.labeled, *catalog.val]
    by_digest = {data.findings.digests[sample.path]: sample for sample in samples}
    by_name = {_name(sample.path): sample for sample in samples}
    found = {path: by_digest.get(digest) or by_name.get(_name(path)) for path, digest in record.val.items()}
    missing = [path for path, sample in found.items() if sample is None]
    is_automatic_here = catalog.holdout is not None
    if found and not missing and (record.automatic or is_automatic_here):
        catalog.val = [sample for sample in found.values() if sample]
    elif is_automatic_here:
        reason = f"it was validated on {first_few(missing)}, which have no label here"
        raise _refusal(data, "val", reason if found else "its run held out no image")


def _name(path: str) -> str:
    return os.path.splitext(path)[0]


def _is_as_released(data: SegmentationData, ckpt_path: str | Path, split: str) -> bool:
    """Release 0.1.0 kept only a hash of each set, beside the checkpoints."""
    is_datasets_own = bool(data.catalog.labeled) and (split == "test" or data.catalog.holdout is None)
    return is_datasets_own or _has_the_runs_hash(data, ckpt_path, split)


def _has_the_runs_hash(data: SegmentationData, ckpt_path: str | Path, split: str) -> bool:
    run = RunFolder(Path(ckpt_path).expanduser().resolve().parent.parent)
    return run.splits.exists() and read_record(run.splits).get(split) == data.catalog.hashes()[split]


def _refusal(data: SegmentationData, split: str, reason: str) -> UserError:
    return UserError(
        f"Cannot find the model's own {split} set in {data.root}: {reason}. Give the run's data, or name "
        f"images that it has not learnt from with --data.{split}."
    )
