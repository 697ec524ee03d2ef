"""The record of which pool images were asked for, and what came back."""

import hashlib
import logging
import shutil
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

import numpy as np

from semiseg.errors import UserError
from semiseg.io.files import atomic_path, file_digest, read_json, write_bytes, write_json
from semiseg.io.pictures import write_mask
from semiseg.runs.folder import RunFolder

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclass
class Entry:
    """One image on the record. It is known by its content, so that it is found after a rename."""

    status: Literal["pending", "done", "skipped"]
    round: int
    digest: str
    size: int
    modified_ns: int = 0
    """Spares reading a file that has not been touched."""
    mask: str | None = None
    """The imported mask, relative to the run folder."""
    had_hidden_mask: bool = False
    """Masks that existed before the query do not count as new labels."""
    known_classes: int | None = None
    """How many of the record's classes there were when the mask was made, if some were added since."""

    @classmethod
    def of(cls, image: Path, round: int) -> Self:
        """Make a pending entry for an image file."""
        status = image.stat()
        return cls(
            "pending", round, digest=file_digest(image), size=status.st_size, modified_ns=status.st_mtime_ns
        )

    def describes(self, image: Path) -> bool:
        """Tell whether a file holds this entry's image."""
        if not image.is_file():
            return False
        status = image.stat()
        if status.st_size != self.size:
            return False
        return status.st_mtime_ns == self.modified_ns or file_digest(image) == self.digest


@dataclass
class Pool:
    """`RUN/pool.json`. Changes stay in memory until `save`."""

    run: RunFolder
    root: str | None = None
    classes: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    """By path relative to `root`, in the order they were asked for."""
    lost: list[Entry] = field(default_factory=list)
    """Entries whose image is gone. They return to `entries` if it turns up again."""
    split_by_hash_alone: bool = False
    """True for a record of release 0.1.0, whose labels keep the split that they had."""
    held_out: list[str] = field(default_factory=list)
    """The images whose points were drawn at random, and are only scored on."""
    is_simulated: bool = False
    """Whether the points were answered from masks on disk, which then stay hidden."""

    @classmethod
    def load(cls, run: RunFolder) -> Self:
        """Read the record of a run, which is empty if nothing was asked for yet."""
        if not run.pool.exists():
            return cls(run)
        try:
            record = read_json(run.pool)
            if record["version"] > FORMAT_VERSION:
                raise UserError(
                    f"{run.pool} has format version {record['version']}, and this semiseg reads up to "
                    f"{FORMAT_VERSION}. Upgrade semiseg."
                )
            return cls(
                run,
                root=record["root"],
                classes=record["classes"],
                entries={path: Entry(**entry) for path, entry in record["entries"].items()},
                lost=[Entry(**entry) for entry in record["lost"]],
                split_by_hash_alone=record.get("split_by_hash_alone", True),
                held_out=record.get("held_out", []),
                is_simulated=record.get("is_simulated", False),
            )
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise UserError(f"{run.pool} is damaged ({error!r}). Restore it from a backup.") from error

    @classmethod
    def load_existing(cls, run: RunFolder) -> Self:
        """Read the record that `--labels_from` names."""
        if not run.pool.is_file():
            raise UserError(
                f"--labels_from {run} holds no pool.json. Give the --run_dir of `label` or `import`."
            )
        return cls.load(run)

    def save(self) -> None:
        """Write the record."""
        record = asdict(self)
        del record["run"]
        write_json(self.run.pool, {"version": FORMAT_VERSION, **record})

    def copy_to(self, run: RunFolder) -> None:
        """Start another run from this record with its imported masks and its points."""
        for entry in (*self.entries.values(), *self.lost):
            if entry.mask:
                with atomic_path(run.path / entry.mask) as temporary:
                    shutil.copyfile(self.run.path / entry.mask, temporary)
        if self.run.points.exists():
            write_bytes(run.points, self.run.points.read_bytes())
        replace(self, run=run).save()

    def ask(
        self, root: Path, paths: Iterable[str], round: int, with_hidden_mask: Container[str] = ()
    ) -> None:
        """Mark images as pending. One that is already on record keeps its entry."""
        self.root = str(root.resolve())
        for path in paths:
            if path not in self.entries:
                self.entries[path] = Entry.of(root / path, round)
                self.entries[path].had_hidden_mask = path in with_hidden_mask

    def mark_done(self, paths: Iterable[str]) -> None:
        """Mark those of the images as labelled that were asked for."""
        for path in self.entries.keys() & set(paths):
            self.entries[path].status = "done"

    def add_label(self, root: Path, path: str, mask: np.ndarray) -> None:
        """Store an image's imported mask, whether or not the image was asked for."""
        if path not in self.entries:
            latest_round = max((entry.round for entry in self.entries.values()), default=0)
            self.entries[path] = Entry.of(root / path, latest_round)
        # New content gets a new name, so the record switches over at once and a replaced mask stays on disk.
        file = self.run.labels / f"{path}.{hashlib.sha256(mask.tobytes()).hexdigest()[:8]}.png"
        if not file.exists():
            write_mask(file, mask)
        entry, name = self.entries[path], file.relative_to(self.run.path).as_posix()
        if entry.mask != name:
            entry.mask, entry.known_classes = name, None
        entry.status = "done"

    def set_classes(self, classes: list[str]) -> None:
        """Take a list of classes that may have grown. The masks so far say nothing about the new ones."""
        for entry in (*self.entries.values(), *self.lost):
            if entry.mask and entry.known_classes is None and len(classes) > len(self.classes):
                entry.known_classes = len(self.classes)
        self.classes = classes

    def withdraw(self, paths: Iterable[str]) -> None:
        """Take images that are still pending off the record."""
        for path in set(paths) & set(self.with_status("pending")):
            del self.entries[path]

    def with_status(self, status: str) -> list[str]:
        """Return the images that are pending, done or skipped."""
        return [path for path, entry in self.entries.items() if entry.status == status]

    def next_round(self) -> int:
        """Return the number of the next query."""
        return 1 + max((entry.round for entry in (*self.entries.values(), *self.lost)), default=-1)

    def answerable_rounds(self) -> dict[str, int]:
        """Return the round of each image whose mask, once it is there, is an answer to a query."""
        return {
            path: entry.round
            for path, entry in self.entries.items()
            if entry.mask or not entry.had_hidden_mask
        }

    def imported_masks(self) -> dict[str, Path]:
        """Return, by image, the PNG of indices into `classes`."""
        return {path: self.run.path / entry.mask for path, entry in self.entries.items() if entry.mask}

    def follow_renames(self, root: Path, paths: Iterable[str]) -> None:
        """Move each entry to the one of `paths` that now holds its image.

        `paths` is not even iterated while every recorded image is in place.
        """
        self.root = str(root.resolve())
        moved = {path: entry for path, entry in self.entries.items() if not entry.describes(root / path)}
        if not moved and not self.lost:
            return
        self.entries = {path: entry for path, entry in self.entries.items() if path not in moved}
        sought = defaultdict(list)
        for entry in [*moved.values(), *self.lost]:
            sought[entry.digest].append(entry)
        sizes = {entry.size for entries in sought.values() for entry in entries}
        for path in paths:
            image = root / path
            if path in self.entries or not image.is_file() or image.stat().st_size not in sizes:
                continue
            if matches := sought.get(file_digest(image)):
                self.entries[path] = matches.pop(0)
                self.entries[path].modified_ns = image.stat().st_mtime_ns
        self.lost = [entry for entries in sought.values() for entry in entries]
        if gone := [path for path, entry in moved.items() if entry in sought[entry.digest]]:
            log.warning(
                f"{len(gone)} images on record were removed or changed, such as {root / gone[0]}. "
                "Their labels are kept, and apply again if the images come back."
            )
