"""Which images a run learnt from and was scored on. Its folder and its checkpoints both keep this."""

from dataclasses import asdict, dataclass
from typing import Self

from semiseg.datasets.catalog import Catalog
from semiseg.datasets.checks import Findings, pool_digests
from semiseg.datasets.holdout import Holdout
from semiseg.io.files import JsonObject
from semiseg.runs.folder import RunFolder, read_record


@dataclass
class SplitRecord:
    """Each set's images, with a hash of their pixels. Of the pool there are only a few."""

    labeled: dict[str, str]
    val: dict[str, str]
    test: dict[str, str]
    unlabeled: dict[str, str]
    automatic: JsonObject | None
    """The sides of the automatic split, if the validation set came from one."""

    @classmethod
    def of(cls, catalog: Catalog, findings: Findings) -> Self:
        """Describe a dataset that has been checked."""
        labeled, val, test = (
            {sample.path: findings.digests[sample.path] for sample in samples}
            for samples in (catalog.labeled, catalog.val, catalog.test)
        )
        automatic: JsonObject | None = None
        if holdout := catalog.holdout:
            automatic = {side: sorted(getattr(holdout, side)) for side in ("train", "val", "between")}
            automatic["by_hash_alone"] = holdout.by_hash_alone
        return cls(labeled, val, test, unlabeled=pool_digests(catalog), automatic=automatic)

    @classmethod
    def read(cls, run: RunFolder) -> Self | None:
        """Read a run's record. Those that release 0.1.0 began have none."""
        return cls(**read_record(run.images)) if run.images.exists() else None

    def to_dict(self) -> JsonObject:
        """Convert the record to builtins."""
        return asdict(self)

    def holdout(self) -> Holdout:
        """Return the automatic split, which is empty if there was none."""
        if self.automatic is None:
            return Holdout()
        train, val, between = (set(self.automatic[side]) for side in ("train", "val", "between"))
        return Holdout(train, val, between, by_hash_alone=self.automatic["by_hash_alone"])

    def replaced_since(self, earlier: Self) -> list[str]:
        """Return the images that have kept their name, but not their pixels."""
        before = earlier.labeled | earlier.val | earlier.test | earlier.unlabeled
        now = self.labeled | self.val | self.test | self.unlabeled
        return [path for path, digest in now.items() if before.get(path, digest) != digest]


def holdout_of(run: RunFolder) -> Holdout | None:
    """Return the automatic split that a run's images must keep, or None if it has not begun."""
    if not run.has_begun():
        return None
    record = SplitRecord.read(run)
    return record.holdout() if record else Holdout(by_hash_alone=True)
