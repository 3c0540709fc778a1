"""Read a file as it grows."""

import os
import stat
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from streamdiag.formats.delimited import CHUNK
from streamdiag.formats.files import Parser
from streamdiag.formats.reader import Block
from streamdiag.model.errors import InputError

_END_BYTES = 1024
_KEPT_BYTES = 1 << 20
FileState = tuple[int, int, int]


class Replaced(Exception):
    """The file no longer starts with what was read from it. Follow it afresh."""


class Prefix(NamedTuple):
    """A file's first `size` bytes, known again by their two ends."""

    size: int = 0
    head: bytes = b""
    tail: bytes = b""

    @staticmethod
    def of(file: BinaryIO, size: int) -> "Prefix":
        length, descriptor = min(size, _END_BYTES), file.fileno()
        ends = (os.pread(descriptor, length, place) for place in (0, size - length))
        return Prefix(size, *ends)

    def plus(self, data: bytes) -> "Prefix":
        head = self.head + data[: _END_BYTES - len(self.head)]
        return Prefix(self.size + len(data), head, (self.tail + data[-_END_BYTES:])[-_END_BYTES:])

    def starts(self, file: BinaryIO) -> bool:
        return Prefix.of(file, self.size) == self


class OldContents(NamedTuple):
    """What a file held before its sampler was launched."""

    prefix: Prefix = Prefix()
    opening: bytes = b""
    is_intact: bool = True


class Follower(Parser):
    """Follows a path, which need not exist yet. It only reads, and parses each byte once."""

    def __init__(self, path: Path, format: str | None = None, *, skip_present: bool = False):
        """With `skip_present`, the draws that the file holds now are ignored.

        A resumed sampler may write them again. They are then given, and counted in `repeated`.
        """
        super().__init__(path, format)
        self.repeated = 0
        self._given_format = format
        self._read = Prefix()
        self._old = OldContents()
        self._differs = False  # from what the file held earlier
        self._caught_up: FileState | None = None
        if skip_present and (size := self.size()):
            with path.open("rb") as file:
                self._old = OldContents(Prefix.of(file, size), file.read(min(size, _KEPT_BYTES)))

    def afresh(self) -> "Follower":
        """A follower of the same file from its start, which still skips what this one skips."""
        follower = Follower(self.path, self._given_format)
        follower._old = self._old
        return follower

    @property
    def position(self) -> int:
        return self._read.size

    @property
    def is_repeating(self) -> bool:
        """Whether the file is being written again as it was, so far."""
        is_short = self.position < self._old.prefix.size
        return is_short and not (self._old.is_intact or self._differs)

    def size(self) -> int:
        state = self._file_state()
        return state[0] if state else 0

    def poll(self) -> list[Block] | None:
        """The draws in the next few megabytes; None if nothing is new. May raise `Replaced`."""
        state = self._file_state()
        if state is None and not self.position:
            self._old = self._old._replace(is_intact=False)
        if state is None or state == self._caught_up:
            return None
        try:
            with self.path.open("rb") as file:
                data = self._next(file, state[0])
        except FileNotFoundError:
            return None
        if not data:
            self._caught_up = state
            return None
        is_old = self._old.is_intact and self.position < self._old.prefix.size
        same = self._same_length(data) if self.is_repeating else 0
        self._read = self._read.plus(data)
        blocks = self.feed(data[:same]) if same else []
        self.repeated += sum(len(block.values) for block in blocks if not block.warmup)
        return blocks + self.feed(data[same:], ignore=is_old)

    def finish(self) -> list[Block]:
        """The writer has gone: give what was held back."""
        return self.feed(b"", final=True)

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
        """How much of `data` is as it was. Past the opening that was kept, all is taken to be."""
        expected = np.frombuffer(self._old.opening[self.position :][: len(data)], np.uint8)
        changes = np.flatnonzero(expected != np.frombuffer(data, np.uint8)[: len(expected)])
        self._differs = bool(len(changes))
        return int(changes[0]) if self._differs else self._old.prefix.size - self.position

    def _file_state(self) -> FileState | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{self.path} is not a regular file. Name each chain's own file.")
        return status.st_size, status.st_mtime_ns, status.st_ino
