"""A run's folder: its description and lock, its draws, its events, and its cached figures."""

import contextlib
import errno
import fcntl
import hashlib
import io
import itertools
import logging
import mmap
import os
import secrets
import shutil
import time
import zipfile
from collections.abc import Callable, Iterable
from functools import lru_cache, partial
from pathlib import Path
from typing import Self

import numpy as np
from pydantic import BaseModel, ValidationError

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.model.events import ChainClosed, ChainStarted, Event, VerdictReached, identities
from streamdiag.model.record import Record, first_problem
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import listing
from streamdiag.model.verdict import Verdict
from streamdiag.wire import first_release
from streamdiag.wire.connection import write_private
from streamdiag.wire.messages import FLOAT, RELEASE, Refusal, drop_later_settings, run_deleted

log = logging.getLogger(__name__)

FORMAT = 1
Unsynced = dict[str, int]  # for each file, the first byte that a power cut could still lose
_BYTES_AT_ONCE = 1 << 20
# Any other error in reading a file may pass, as a shortage of memory or of descriptors does.
_DAMAGE = (errno.ENOENT, errno.EISDIR, errno.ENOTDIR, errno.EACCES, errno.EIO)
_MOST_MAPS = 1024  # for one reader; Linux allows a process about 65,000


class LaterVersion(Refusal):
    """A run is sound, but needs a later streamdiag. Its samplers keep their draws meanwhile."""

    def __init__(self, run: str, what: str) -> None:
        super().__init__(
            "busy",
            f"Run {run} is from a later version of streamdiag ({what}). "
            "Upgrade the streamdiag that runs this monitor.",
        )


class _Versioned(Record):
    format: int
    release: int = 1  # of the streamdiag that started the run


class Label(_Versioned):
    """`run.json`: small, so that listing many runs is quick."""

    name: str
    key: str
    host: str
    started: float
    order: float | None = None  # `started`, but always greater than an earlier run's


class RunFolder:
    """One thread writes and takes the lock; any may read, and use the caches."""

    def __init__(self, path: Path) -> None:
        self.path, self.id = path, path.name
        self.unsynced: Unsynced = {}
        self.later_settings: list[str] = []  # of its rule, which `spec` had to leave out
        self._lock: int | None = None

    @classmethod
    def create(
        cls, root: Path, spec: RunSpec, key: str, host: str, order: float | None = None
    ) -> Self:
        """The folder appears whole or not at all, and nothing a client sent is in its name.

        A continued run gets its own copy of the earlier run's draws and saved states.
        """
        name = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + secrets.token_hex(3)
        draft = cls(root / f".new-{name}")
        draft.path.mkdir(mode=0o700)
        try:
            draft.lock()  # which tells it from a draft that a crash has left
            write_private(draft.path / "spec.json", first_release.stored_spec(spec), durable=True)
            if spec.continued_from:
                draft._copy_from(cls(root / spec.continued_from), spec)
            label = Label(
                format=FORMAT,
                name=spec.name,
                key=key,
                host=host,
                started=time.time(),
                order=order,
                release=RELEASE,
            )
            write_private(draft.path / "run.json", label.model_dump_json().encode(), durable=True)
            draft.path.rename(root / name)
        finally:
            draft.unlock()
            shutil.rmtree(draft.path, ignore_errors=True)
        return cls(root / name)

    @classmethod
    def delete_leftovers(cls, root: Path) -> None:
        """Delete the folders that a crash has left half made or half deleted."""
        for removed in root.glob(".old-*"):
            shutil.rmtree(removed, ignore_errors=True)
        for draft in (cls(spec.parent) for spec in root.glob(".new-*/spec.json")):
            with contextlib.suppress(OSError):
                if (draft.path / "lock").exists() and draft.lock():
                    draft.unlock()
                    shutil.rmtree(draft.path)

    def label(self) -> Label:
        return self._read("run.json", Label.model_validate_json)

    def check_format(self, label: Label) -> None:
        if label.format > FORMAT:
            raise LaterVersion(self.id, f"it is stored in format {label.format}")

    def spec(self) -> RunSpec:
        def parse(content: bytes) -> RunSpec:
            fields = first_release.stored_spec_fields(content)
            self.later_settings = drop_later_settings(fields)
            return RunSpec.model_validate(fields)

        return self._read("spec.json", parse)

    def replace_spec(self, spec: RunSpec) -> None:
        """Change the rule in one step. What was worked out under the old one goes first."""
        for pattern in ("tracker-*.json", "standing.json", "resting-*"):
            for cache in self.path.glob(pattern):
                cache.unlink(missing_ok=True)
        before = (file := self.path / "spec.json").read_bytes()
        write_private(file, first_release.stored_spec(spec), durable=True)
        try:
            _sync(self.path)
        except OSError:
            write_private(file, before, durable=True)  # the change is refused
            raise

    def note_finished(self, spec: RunSpec) -> None:
        """The first release can no longer misjudge the run, so let it read any rule."""
        if first_release.unknown_settings(spec.rule):
            with contextlib.suppress(OSError):
                content = first_release.stored_spec(spec, finished=True)
                write_private(self.path / "spec.json", content, durable=True)

    def check_settings(self) -> None:
        """A rule that is only partly understood may be shown, but never applied."""
        if self.later_settings:
            raise LaterVersion(self.id, f"its rule sets {listing(self.later_settings)}")

    def lock(self) -> bool:
        """Become the one monitor that judges this run, unless another is."""
        descriptor = os.open(self.path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            os.close(descriptor)
            if isinstance(error, BlockingIOError):
                return False
            raise
        self._lock = descriptor
        return True

    def unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None

    def discard(self) -> Callable[[], None]:
        """Hide the run at once by renaming it, and return a function that deletes its files."""
        try:
            if not self.lock():
                raise Refusal(
                    "busy", "Another host's monitor has this run. Send the request there."
                )
            hidden = self.path.rename(self.path.with_name(f".old-{self.id}"))
        except OSError:  # a full disk may have no room for the lock, or for the new name
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.path)
            return lambda: None
        finally:
            self.unlock()
        return partial(shutil.rmtree, hidden, ignore_errors=True)

    def unreadable(self, what: str) -> Refusal:
        """For a file that this version makes no sense of, which a later one may have written."""
        with contextlib.suppress(OSError, ValidationError):
            stamp = _Versioned.model_validate_json((self.path / "run.json").read_bytes())
            if stamp.format > FORMAT or stamp.release > RELEASE:
                return LaterVersion(self.id, what)
        return self.damage(what)

    def damage(self, what: str) -> Refusal:
        return Refusal(
            "damaged",
            f"Run {self.id} is damaged: {what}. Restore {self.path} from a backup, or delete it "
            f"with `streamdiag rm {self.id}`.",
        )

    def append(self, path: str, size: int, data: bytes | memoryview) -> None:
        """Add to a file that has `size` sound bytes. A failure leaves nothing half written."""
        try:
            _write_at(path, size, data)
        except OSError:
            with contextlib.suppress(OSError):
                os.truncate(path, size)
            raise
        self.unsynced.setdefault(path, size)

    def recover(self, path: str, size: int) -> None:
        """The last monitor may have died partway through a write, or before it could sync."""
        if size:
            self.unsynced[path] = 0
            with contextlib.suppress(OSError):
                os.truncate(path, size)

    def sync(self, unsynced: Unsynced) -> None:
        """Put these files on the disk. This changes no state, so any thread may call it."""
        for path, start in unsynced.items():
            _sync(path, start)
        if 0 in unsynced.values():  # a new file needs its name too
            _sync(self.path)
            _sync(self.path.parent)

    def save_state(self, name: str, data: bytes) -> None:
        """Keep a sampler's state, in place of any with this name. Any thread may call this."""
        write_private(self._state_path(name), data, durable=True)
        _sync(self.path)

    def saved_state(self, name: str) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return self._state_path(name).read_bytes()
        return None

    def save_cache(self, name: str, content: BaseModel | Figures) -> None:
        """Keep what is slow to work out. It can be rebuilt from the draws, so this may fail."""
        with contextlib.suppress(OSError):
            if isinstance(content, BaseModel):
                write_private(self.path / f"{name}.json", content.model_dump_json().encode())
            else:
                np.savez(packed := io.BytesIO(), allow_pickle=False, **content)
                write_private(self.path / f"{name}.npz", packed.getvalue())

    def load_record[M: BaseModel](self, name: str, model: type[M]) -> M | None:
        with contextlib.suppress(OSError, ValidationError):
            return model.model_validate_json((self.path / f"{name}.json").read_bytes())
        return None

    def load_figures(self, name: str) -> Figures:
        try:
            with np.load(self.path / f"{name}.npz", allow_pickle=False) as arrays:
                return dict(arrays)
        except OSError, ValueError, EOFError, zipfile.BadZipFile:
            return {}

    def _state_path(self, name: str) -> Path:
        return self.path / f"state-{hashlib.sha256(name.encode()).hexdigest()[:32]}"

    def _copy_from(self, earlier: RunFolder, spec: RunSpec) -> None:
        try:
            for state in earlier.path.glob("state-*"):
                write_private(self.path / state.name, state.read_bytes(), durable=True)
            source, files = (ChainFiles(folder, len(spec.names)) for folder in (earlier, self))
            step = max(1, _BYTES_AT_ONCE // files.row_bytes)
            for chain, start in itertools.product(range(spec.chains), range(0, spec.held, step)):
                rows = source.read(range(chain, chain + 1), start, min(start + step, spec.held))
                files.append(chain, False, start, rows.data.cast("B"))
        except Refusal, FileNotFoundError:
            if earlier.path.exists():
                raise
            raise run_deleted(earlier.id) from None
        self.sync(self.unsynced)

    def _read[M: BaseModel](self, file: str, parse: Callable[[bytes], M]) -> M:
        try:
            return parse((self.path / file).read_bytes())
        except OSError as error:
            if error.errno not in _DAMAGE:
                raise
            raise self.unreadable(f"{file}: {error.strerror}") from None
        except ValueError as error:
            problem = first_problem(error) if isinstance(error, ValidationError) else error
            raise self.unreadable(f"{file}: {problem}") from None


class ChainFiles:
    """A run's draws: a file of float64 rows for each chain, and another for its warm-up.

    No file stays open, so thousands of chains cost no handles. A file's size gives its length, and
    a row cut short by a crash does not count. Any thread may read.
    """

    def __init__(self, folder: RunFolder, columns: int) -> None:
        self.row_bytes = 8 * columns
        self._folder, self._columns = folder, columns

    def length(self, chain: int, warmup: bool) -> int:
        path = Path(self._path(chain, warmup))
        return path.stat().st_size // self.row_bytes if path.exists() else 0

    def common_length(self, chains: int) -> int:
        """The draws after warm-up that every chain has now."""
        return min(self.length(chain, False) for chain in range(chains))

    def append(self, chain: int, warmup: bool, length: int, rows: memoryview) -> None:
        self._folder.append(self._path(chain, warmup), length * self.row_bytes, rows)

    def recover(self, chains: int) -> None:
        for file in itertools.product(range(chains), (False, True)):
            self._folder.recover(self._path(*file), self.length(*file) * self.row_bytes)

    def read(self, chains: range, start: int, stop: int, warmup: bool = False) -> Array:
        values = np.empty((len(chains), stop - start, self._columns), FLOAT)
        for chain, rows in zip(chains, values if values.size else (), strict=False):
            with Path(self._checked(chain, warmup, stop)).open("rb") as file:
                file.seek(start * self.row_bytes)
                file.readinto(rows.data)
        return values

    def rows(self, chains: int, start: int, stop: int) -> Array:
        return self.read(range(chains), start, stop)

    def columns(self, chains: int, start: int, stop: int, columns: Indices, step: int = 1) -> Array:
        values = np.empty((chains, len(draws := range(start, stop, step)), len(columns)))
        for chain in range(chains):
            self._copy_columns(chain, False, draws, columns, values[chain])
        return values

    def chain_columns(self, chain: int, warmup: bool, draws: range, columns: Indices) -> Array:
        """One chain's (draws, columns), whatever the lengths of the others."""
        values = np.empty((len(draws), len(columns)))
        self._copy_columns(chain, warmup, draws, columns, values)
        return values

    def series_reader(self, chains: int, draws: range) -> Callable[[Indices], Array]:
        """What reads any columns of these draws, as (columns, chains, draws).

        To map a wide file costs more than to copy a few of its columns, so the maps are kept for
        as long as the reader is. They hold no file handles.
        """
        from streamdiag.stats.series import copy_series  # late, as samplers must not load numba

        @lru_cache(_MOST_MAPS)
        def mapped(chain: int) -> Array:
            return self._mapped(chain, False, draws)[None]

        def read(columns: Indices) -> Array:
            series = np.empty((len(columns), chains, len(draws)))
            for chain in range(chains if series.size else 0):
                copy_series(mapped(chain), columns, series, chain)
            return series

        return read

    def picked(self, chains: Indices, draws: Indices) -> Array:
        pairs = zip(chains.tolist(), draws.tolist(), strict=True)
        return np.array([self.read(range(c, c + 1), draw, draw + 1)[0, 0] for c, draw in pairs])

    def _copy_columns(
        self, chain: int, warmup: bool, draws: range, columns: Indices, out: Array
    ) -> None:
        if not out.size:
            return
        stored = self._mapped(chain, warmup, draws)
        if draws.step == 1:
            np.take(stored, columns, axis=1, out=out, mode="clip")
        else:  # `take` would first copy every column of these rows
            out[:] = stored[:, columns]

    def _mapped(self, chain: int, warmup: bool, draws: range) -> Array:
        """One or more draws. Only the pages that are used get read; the map goes with the array."""
        stop = draws[-1] + 1
        size = stop * self.row_bytes
        with Path(self._checked(chain, warmup, stop)).open("rb") as file:
            mapped = mmap.mmap(file.fileno(), size, prot=mmap.PROT_READ, trackfd=False)
        if self.row_bytes > 16 * mmap.PAGESIZE:  # reading ahead would fetch other columns
            mapped.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(mapped, FLOAT).reshape(stop, -1)[draws.start :: draws.step]

    def _checked(self, chain: int, warmup: bool, least: int) -> str:
        if (length := self.length(chain, warmup)) < least:
            raise self._folder.damage(f"chain {chain} holds {length:,} draws of {least:,}")
        return self._path(chain, warmup)

    def _path(self, chain: int, warmup: bool) -> str:
        return f"{self._folder.path}/{'warmup' if warmup else 'chain'}-{chain}.f64"


class Journal:
    """A run's event log, `events.jsonl`, which is also the record of closed chains and the verdict.

    `events` and `verdict` hold only what a restart would find again. An event appears once it is
    written; a verdict, with the events that came with it, once it is synced too.
    """

    def __init__(self, folder: RunFolder) -> None:
        self.error: OSError | None = None  # why some events are not written yet
        self._folder, self._path = folder, folder.path / "events.jsonl"
        content = self._path.read_bytes() if self._path.exists() else b""
        self._size = content.rfind(b"\n") + 1  # what follows was cut short by a crash
        try:
            self._written = [
                *map(first_release.read_event_line, content[: self._size].splitlines())
            ]
        except ValueError:
            raise folder.unreadable("events.jsonl has a line that is no event") from None
        self._unwritten: list[Event] = []
        self._known = {key for event in self._written for key in identities(event)}
        self.verdict = _verdict_in(self._written)
        self.unsynced_verdict: Verdict | None = None
        try:
            if self.verdict:  # the monitor that wrote it may have died before it could sync
                _sync(self._path, 0)
        except OSError:
            self.verdict, self.unsynced_verdict = None, self.verdict
            self.recover()
        self.events = [] if self.unsynced_verdict else list(self._written)

    def recover(self) -> None:
        self._folder.recover(str(self._path), self._size)

    def is_current(self) -> bool:
        """Whether no other monitor has added to it."""
        with contextlib.suppress(OSError):
            return self._path.stat().st_size == self._size
        return False

    def add(self, events: Iterable[Event]) -> None:
        """Write these events, after any that an `error` has kept waiting."""
        for event in events:
            keys = identities(event)
            if not (keys and keys <= self._known):  # a rebuilt run repeats its events
                self._known |= keys
                stamp = {"seq": len(self._written) + len(self._unwritten), "time": time.time()}
                self._unwritten.append(event.model_copy(update=stamp))
        if not (lines := "".join(map(first_release.event_line, self._unwritten)).encode()):
            return
        try:
            self._folder.append(str(self._path), self._size, lines)
        except OSError as error:
            self.error = error
            return
        self.error, self._size = None, self._size + len(lines)
        written, self._unwritten = self._unwritten, []
        self._written += written
        self.unsynced_verdict = self.unsynced_verdict or _verdict_in(written)
        if not self.unsynced_verdict:
            self.publish()

    def publish(self) -> None:
        """With `unsynced_verdict` set, call this only after a sync that began when it was."""
        self.verdict, self.unsynced_verdict = self.verdict or self.unsynced_verdict, None
        for event in self._written[len(self.events) :]:
            self.events.append(event)
            if not isinstance(event, ChainStarted | ChainClosed):  # there may be thousands
                log.info("%s: %s", self._folder.id, event.message)


def _verdict_in(events: list[Event]) -> Verdict | None:
    return next((event.verdict for event in events if isinstance(event, VerdictReached)), None)


def _write_at(path: str | Path, offset: int, data: bytes | memoryview) -> None:
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        while data:
            written = os.pwrite(descriptor, data, offset)
            data, offset = data[written:], offset + written
    finally:
        os.close(descriptor)


def _sync(path: str | Path, start: int | None = None) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Linux marks the pages that it failed to write as clean, so the next fsync would succeed
        # without them. Writing the same bytes again makes it try them again.
        while start is not None and (data := os.pread(descriptor, _BYTES_AT_ONCE, start)):
            _write_at(path, start, data)
            start += len(data)
        raise
    finally:
        os.close(descriptor)
