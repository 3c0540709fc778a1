"""What is known of every run in a home without opening it, so that many runs cost little."""

import contextlib
import os
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, get_args

from streamdiag.model.record import Record
from streamdiag.model.status import RunOverview
from streamdiag.model.verdict import Status
from streamdiag.store.folder import Label, LaterVersion, RunFolder
from streamdiag.wire.connection import write_private
from streamdiag.wire.messages import Refusal

_FINISHED = frozenset(get_args(Status))
_WORTH_SAVING = 200  # runs; fewer are read from their folders as quickly
_SETTLED_NANOSECONDS = 2 * 10**9  # a folder's time can stay the same through changes this close


class Entry(Record):
    label: Label | None  # None if it cannot be read
    overview: RunOverview
    saved_at: int = -1  # the time of the `overview.json` that it was read from

    @property
    def order(self) -> float:
        return (self.label.order or self.label.started) if self.label else 0.0


def unreadable(
    run_id: str, label: Label | None, error: Exception, was: Entry | None = None
) -> Entry:
    overview = RunOverview(
        id=run_id,
        name=label.name if label else run_id,
        state="newer" if isinstance(error, LaterVersion) else "damaged",
        started=label.started if label else 0.0,
        bytes_on_disk=was.overview.bytes_on_disk if was else 0,
        reason=str(error),
    )
    return Entry(label=label, overview=overview)


class Scan(NamedTuple):
    before: dict[str, Entry]
    changes: dict[str, Entry | None]  # None for a run that has gone
    folder_time: int | None
    differs_from_saved: bool


class RunIndex:
    """It belongs to one thread. Another may `scan` or `save` a copy of its `entries`."""

    def __init__(
        self, root: Path, file: Path, describe: Callable[[RunFolder], RunOverview]
    ) -> None:
        """`describe` gives the overview of a run that has none saved."""
        self.entries: dict[str, Entry] = {}
        self.by_key: dict[str, str] = {}
        self.bytes_on_disk = 0
        self.unsaved = False
        self._root, self._file, self._describe = root, file, describe
        self._folder_time: int | None = None
        self._last_order = 0.0

    def next_order(self) -> float:
        """For a new run: the time, unless the clock has stepped back."""
        self._last_order = max(time.time(), self._last_order + 1e-6)
        return self._last_order

    def put(self, run_id: str, entry: Entry | None) -> None:
        if old := self.entries.pop(run_id, None):
            self.bytes_on_disk -= old.overview.bytes_on_disk
            self.by_key.pop(old.label.key if old.label else "", None)
        if entry:
            self.entries[run_id] = entry
            self.bytes_on_disk += entry.overview.bytes_on_disk
            self._last_order = max(self._last_order, entry.order)
            if entry.label:
                self.by_key[entry.label.key] = run_id
        self.unsaved = True

    def newest(self, name: str) -> str | None:
        named = [(e.order, i) for i, e in self.entries.items() if e.label and e.label.name == name]
        return max(named)[1] if named else None

    def is_complete(self) -> bool:
        """Whether no run has come or gone since the last scan."""
        with contextlib.suppress(OSError):
            return self._root.stat().st_mtime_ns == self._folder_time
        return False

    def scan(self, before: dict[str, Entry], skipped: Iterable[str]) -> Scan:
        """Find the runs that have come, gone or changed. Only unfinished ones can change."""
        folder_time, names = None, []
        with contextlib.suppress(FileNotFoundError):
            folder_time = self._root.stat().st_mtime_ns
            with os.scandir(self._root) as found:
                names = [f.name for f in found if not f.name.startswith(".") and f.is_dir()]
            if abs(time.time_ns() - folder_time) < _SETTLED_NANOSECONDS:
                folder_time = None
        known = before or self._saved()
        changes: dict[str, Entry | None] = dict.fromkeys(before.keys() - names)
        for run_id in set(names).difference(skipped):
            entry = known.get(run_id)
            if not (entry and entry.overview.state in _FINISHED):
                entry = self._read(run_id, entry)
            if entry is not before.get(run_id):
                changes[run_id] = entry
        differs = any(entry is not known.get(run_id) for run_id, entry in changes.items())
        return Scan(before, changes, folder_time, differs)

    def apply(self, scan: Scan) -> None:
        """What was put in while the scan ran is the more recent."""
        self._folder_time, unsaved = scan.folder_time, self.unsaved or scan.differs_from_saved
        for run_id, entry in scan.changes.items():
            if self.entries.get(run_id) is scan.before.get(run_id):
                self.put(run_id, entry)
        self.unsaved = unsaved

    def save(self, entries: Iterable[Entry]) -> None:
        """It can be rebuilt from the folders, so this may fail."""
        lines = [entry.model_dump_json() for entry in entries if entry.label]
        with contextlib.suppress(OSError):
            if len(lines) >= _WORTH_SAVING:
                write_private(self._file, "\n".join(lines).encode())
            else:
                self._file.unlink()

    def _saved(self) -> dict[str, Entry]:
        try:
            entries = map(Entry.model_validate_json, self._file.read_bytes().splitlines())
            return {entry.overview.id: entry for entry in entries}
        except OSError, ValueError:
            return {}

    def _read(self, run_id: str, known: Entry | None) -> Entry:
        saved_at, label = 0, None
        with contextlib.suppress(OSError):
            saved_at = os.stat(f"{self._root}/{run_id}/overview.json").st_mtime_ns  # noqa: PTH116
        if known and known.saved_at == saved_at:
            return known
        folder = RunFolder(self._root / run_id)
        try:
            folder.check_format(label := folder.label())
            overview = folder.load_record("overview", RunOverview) or self._describe(folder)
        except (Refusal, OSError) as error:
            return unreadable(run_id, label, error)
        if (overview.id, overview.name) != (run_id, label.name):  # the folder is a copy
            overview = overview.model_copy(update={"id": run_id, "name": label.name})
        return Entry(label=label, overview=overview, saved_at=saved_at)
