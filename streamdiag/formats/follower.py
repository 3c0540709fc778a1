"""Read a file as it grows."""

import contextlib
import os
import stat
import time
import weakref
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from streamdiag.formats.delimited import CHUNK
from streamdiag.formats.files import Parser
from streamdiag.formats.options import ReadOptions
from streamdiag.formats.reader import Block
from streamdiag.model.errors import InputError

_END_BYTES = 1024
_KEPT_BYTES = 1 << 20
# Seconds that NUL bytes may last before a message says so, and before `finish` stops waiting.
_NUL_NOTICE, _NUL_TIMEOUT = 5.0, 10.0
_FileState = tuple[int, int, int]  # size, time of change and inode


class Replaced(Exception):
    """The file no longer starts with what was read from it. Follow it afresh."""


class Prefix(NamedTuple):
    """A file's first `size` bytes, which are recognised by their two ends."""

    size: int = 0
    head: bytes = b""
    tail: bytes = b""

    @staticmethod
    def of(file: BinaryIO, size: int) -> Prefix:
        length, descriptor = min(size, _END_BYTES), file.fileno()
        ends = (os.pread(descriptor, length, place) for place in (0, size - length))
        return Prefix(size, *ends)

    def plus(self, data: bytes) -> Prefix:
        head = self.head + data[: _END_BYTES - len(self.head)]
        return Prefix(self.size + len(data), head, (self.tail + data[-_END_BYTES:])[-_END_BYTES:])

    def starts(self, file: BinaryIO) -> bool:
        return Prefix.of(file, self.size) == self


class _OpenFile:
    def __init__(self, path: Path) -> None:
        self.file = path.open("rb", buffering=0)
        weakref.finalize(self, self.file.close)

    def status(self) -> os.stat_result:
        return os.fstat(self.file.fileno())


class OldContents(NamedTuple):
    """What a file held before its sampler was launched."""

    prefix: Prefix = Prefix()
    opening: bytes = b""  # the first _KEPT_BYTES
    is_intact: bool = True  # the file still starts with it


class Follower(Parser):
    """Follows a path, which need not exist yet. It only reads, and parses each byte once.

    If the file is renamed or deleted, it is still followed until another takes its place.
    """

    def __init__(
        self, path: Path, options: ReadOptions | None = None, *, skip_present: bool = False
    ) -> None:
        """With `skip_present`, the draws that the file holds now are ignored.

        A resumed sampler may write them again. They are then given, and counted in `repeated`.
        """
        super().__init__(path, options)
        self.repeated = 0
        self.messages: list[str] = []  # for the user to see at once; the caller empties it
        self._file: _OpenFile | None = None
        self._is_gone = False
        self._nul_since: float | None = None
        self._is_nul_told = False
        self._read = Prefix()
        self._old = OldContents()
        self._differs = False  # from what the file held earlier
        self._caught_up: _FileState | None = None
        if skip_present and (size := self.size()):
            with path.open("rb") as file:
                self._old = OldContents(Prefix.of(file, size), file.read(min(size, _KEPT_BYTES)))

    def afresh(self) -> Follower:
        """A follower of the same file from its start, which still skips what this one skips."""
        follower = Follower(self.path, self.options)
        follower._old, follower._file, follower._is_gone = self._old, self._file, self._is_gone
        return follower

    def holds(self, path: Path) -> bool:
        """Whether this is the file being followed, under any name."""
        with contextlib.suppress(FileNotFoundError):
            return bool(self._file and os.path.samestat(self._file.status(), path.stat()))
        return False

    @property
    def position(self) -> int:
        return self._read.size

    @property
    def is_repeating(self) -> bool:
        """Whether the file is being written again as it was, so far."""
        is_short = self.position < self._old.prefix.size
        return is_short and not (self._old.is_intact or self._differs)

    def size(self) -> int:
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            return self.path.stat().st_size or self._own_size()
        return self._own_size()

    def poll(self) -> list[Block] | None:
        """The draws in the next few megabytes; None if nothing is new. May raise `Replaced`."""
        self._reopen()
        if self._file is None and not self.position:
            self._old = self._old._replace(is_intact=False)
        if self._file is None or (state := _state(self._file.status())) == self._caught_up:
            return None
        data = self._before_nuls(self._next(self._file.file, state[0]))
        if not data:
            # Data can take the place of NULs with no change of size or time.
            self._caught_up = None if self._nul_since else state
            return None
        is_old = self._old.is_intact and self.position < self._old.prefix.size
        same = self._same_length(data) if self.is_repeating else 0
        self._read = self._read.plus(data)
        blocks = list(self.feed(data[:same])) if same else []
        self.repeated += sum(len(block.values) for block in blocks if not block.warmup)
        return [*blocks, *self.feed(data[same:], ignore=is_old)]

    def finish(self) -> list[Block]:
        """The last blocks, once the writer has gone. It waits a while for data to replace NULs."""
        blocks = []
        while self._nul_since and time.monotonic() < self._nul_since + _NUL_TIMEOUT:
            time.sleep(0.05)
            while (more := self.poll()) is not None:
                blocks += more
        if self._nul_since:
            self.messages.append(
                f"{self.path} is read only up to its NUL bytes, at {self.position:,}."
            )
        return [*blocks, *self.feed(b"", final=True)]

    def _own_size(self) -> int:
        return self._file.status().st_size if self._file else 0

    def _reopen(self) -> None:
        """Opening the path again is also what makes a network file system look for new data."""
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):
                raise InputError(f"{self.path} is not a regular file. Name each chain's own file.")
            found = _OpenFile(self.path)
        except FileNotFoundError, NotADirectoryError:
            found = None
        old = self._file if self.position or self._is_gone else None
        # Log rotation leaves an empty file in the old one's place.
        if found and (old is None or found.status().st_size or self.holds(self.path)):
            self._file, self._is_gone = found, False
        elif old is None:
            self._file = None
        elif not self._is_gone:
            self._is_gone = True
            how = "was renamed" if old.status().st_nlink else "is gone"
            self.messages.append(
                f"{self.path} {how}. Whatever its sampler still writes to it is read."
            )

    def _before_nuls(self, data: bytes) -> bytes:
        """A network file system may show a file's new size before its data, as NULs."""
        data, nul, _ = data.partition(b"\0")
        now = time.monotonic()
        if data or not nul or not self._nul_since:
            self._nul_since, self._is_nul_told = now if nul else None, False
        elif now > self._nul_since + _NUL_NOTICE and not self._is_nul_told:
            self._is_nul_told = True
            self.messages.append(
                f"Waiting for data in place of the NUL bytes in {self.path}, at byte "
                f"{self.position:,}. If they stay, the file is damaged or is not UTF-8 text."
            )
        return data

    def _next(self, file: BinaryIO, size: int) -> bytes:
        earlier = self._old.prefix
        if self._old.is_intact and not self.position:
            if not earlier.starts(file):
                self._old = self._old._replace(is_intact=False)
            elif size == earlier.size:
                return b""
        old = earlier.size - self.position
        file.seek(self.position)
        data = file.read(min(old, CHUNK) if old > 0 and self._old.is_intact else CHUNK)
        # Checked after the read, so that a rewrite in between cannot splice two runs.
        if not self._read.starts(file):
            raise Replaced(self.path)
        return data

    def _same_length(self, data: bytes) -> int:
        """How many bytes of `data` repeat the old contents. Only their `opening` is compared."""
        expected = np.frombuffer(self._old.opening[self.position :][: len(data)], np.uint8)
        changes = np.flatnonzero(expected != np.frombuffer(data, np.uint8)[: len(expected)])
        self._differs = bool(len(changes))
        return int(changes[0]) if self._differs else self._old.prefix.size - self.position


def _state(status: os.stat_result) -> _FileState:
    return status.st_size, status.st_mtime_ns, status.st_ino
