"""The record of which pool images were asked for, and what came back."""

import logging
import shutil
from collections import defaultdict
from collections.abc import Container, Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, Self

from semiseg.errors import UserError
from semiseg.io.files import atomic_path, file_digest, read_json, write_json

FORMAT_VERSION = 1
log = logging.getLogger(__name__)


@dataclass
class Entry:
    status: Literal["pending", "done", "skipped"]
    round: int
    digest: str
    size: int
    modified_ns: int = 0
    """Spares reading a file that has not been touched."""
    mask: str | None = None
    """The imported mask, relative to the run folder."""
    had_hidden_mask: bool = False
    """A mask lay on disk before the image was asked for, so it is no answer."""

    @classmethod
    def of(cls, image: Path, round: int) -> Self:
        """A pending entry for this image file."""
        stat = image.stat()
        return cls("pending", round, file_digest(image), stat.st_size, stat.st_mtime_ns)

    def describes(self, image: Path) -> bool:
        if not image.is_file() or (stat := image.stat()).st_size != self.size:
            return False
        return stat.st_mtime_ns == self.modified_ns or file_digest(image) == self.digest


@dataclass
class Pool:
    """`RUN/pool.json`. Changes stay in memory until `save`."""

    run_dir: Path
    root: str | None = None
    classes: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    """By path relative to `root`, in the order they were asked for."""
    lost: list[Entry] = field(default_factory=list)
    """Entries whose image is gone. They return to `entries` if it turns up again."""

    @classmethod
    def load(cls, run_dir: Path | str) -> Self:
        """Read the record of a run, which is empty if nothing was asked for yet."""
        path = Path(run_dir) / "pool.json"
        if not path.exists():
            return cls(path.parent)
        try:
            record = read_json(path)
            if record["version"] > FORMAT_VERSION:
                raise UserError(
                    f"{path} has format version {record['version']}, and this semiseg reads up to "
                    f"{FORMAT_VERSION}. Upgrade semiseg."
                )
            entries = {name: Entry(**entry) for name, entry in record["entries"].items()}
            lost = [Entry(**entry) for entry in record["lost"]]
            return cls(path.parent, record["root"], record["classes"], entries, lost)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise UserError(f"{path} is damaged ({error!r}). Restore it from a backup.") from error

    def save(self) -> None:
        record = asdict(self)
        del record["run_dir"]
        write_json(self.run_dir / "pool.json", {"version": FORMAT_VERSION, **record})

    def copy_to(self, run_dir: Path) -> None:
        """Start another run from this record and its imported masks."""
        for mask in [entry.mask for entry in (*self.entries.values(), *self.lost) if entry.mask]:
            with atomic_path(run_dir / mask) as partial:
                shutil.copyfile(self.run_dir / mask, partial)
        replace(self, run_dir=run_dir).save()

    def ask(self, root: Path, paths: Iterable[str], round: int, hidden: Container[str] = ()) -> None:
        """Mark images as pending. One that is already on record keeps its entry."""
        self.root = str(root.resolve())
        for path in paths:
            if path not in self.entries:
                self.entries[path] = replace(Entry.of(root / path, round), had_hidden_mask=path in hidden)

    def mark_done(self, paths: Iterable[str]) -> None:
        """Mark images as labelled. Paths that were never asked for are passed over."""
        for path in self.entries.keys() & set(paths):
            self.entries[path].status = "done"

    def pending(self) -> list[str]:
        return [path for path, entry in self.entries.items() if entry.status == "pending"]

    def imported_masks(self) -> dict[str, Path]:
        """Image path to a PNG of indices into `classes`."""
        return {path: self.run_dir / entry.mask for path, entry in self.entries.items() if entry.mask}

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
