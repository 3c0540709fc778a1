"""Read a file as it grows."""

import codecs
import io
import os
import stat
from pathlib import Path
from typing import BinaryIO

from streamdiag.errors import InputError
from streamdiag.readers.base import Block, Reader
from streamdiag.readers.formats import READERS, recognise

CHUNK = 1 << 22
_LANDMARK = 1024


class Replaced(Exception):
    """The file no longer starts with what was read from it. Follow it afresh."""


class Lines:
    """Whole lines from bytes that are cut anywhere."""

    def __init__(self, path: Path) -> None:
        self._path = path
        decoder = codecs.getincrementaldecoder("utf-8-sig")("backslashreplace")
        self._decoder = io.IncrementalNewlineDecoder(decoder, translate=True)
        self._begun = False
        self.rest = ""

    def feed(self, data: bytes, *, final: bool = False) -> list[str]:
        if not self._begun and b"\0" in data[:_LANDMARK]:
            raise InputError(
                f"{self._path} is not UTF-8 text. If it is compressed, unpack it; if it is a "
                "workbook or UTF-16 text, save it as 'CSV UTF-8'."
            )
        self._begun |= bool(data)
        *lines, self.rest = (self.rest + self._decoder.decode(data, final)).split("\n")
        return lines


class Parser:
    """Bytes in, blocks out. The format is recognised from the first lines unless it is given."""

    def __init__(self, path: Path, format: str | None = None) -> None:
        self.path = path
        self.format = format
        self.reader: Reader | None = None
        self.ignored_lines = 0
        self._lines = Lines(path)
        self._waiting: list[str] = []

    @property
    def names(self) -> tuple[str, ...] | None:
        return self.reader.names if self.reader else None

    @property
    def finished(self) -> bool:
        return self.reader is not None and self.reader.finished

    def notes(self) -> list[str]:
        return self.reader.notes() if self.reader else []

    def feed(self, data: bytes, *, ignore: bool = False, final: bool = False) -> list[Block]:
        """With `ignore`, rows in `data` are not draws, though its header still counts."""
        lines = self._waiting + self._lines.feed(data, final=final)
        if ignore:
            self.ignored_lines = len(lines) + (self.reader.lines_seen if self.reader else 0)
        if self.reader is None:
            self.format = self.format or recognise(self.path, lines, ended=final)
            if self.format is None:
                self._waiting = lines
                return []
            self.reader, self._waiting = READERS[self.format](self.path), []
        self.reader.ignored_lines = self.ignored_lines
        blocks = self.reader.feed(lines)
        return blocks + self.reader.finish(self._lines.rest) if final else blocks


class Extent:
    """A file's first `size` bytes, known again by their two ends."""

    def __init__(self) -> None:
        self.size = 0
        self._head = self._tail = b""

    def extend(self, data: bytes) -> None:
        self.size += len(data)
        self._head += data[: _LANDMARK - len(self._head)]
        self._tail = (self._tail + data[-_LANDMARK:])[-_LANDMARK:]

    def cover(self, file: BinaryIO, size: int) -> None:
        self.size = size
        self._head, self._tail = self._ends(file)

    def starts(self, file: BinaryIO) -> bool:
        return self._ends(file) == (self._head, self._tail)

    def _ends(self, file: BinaryIO) -> tuple[bytes, bytes]:
        length = min(self.size, _LANDMARK)
        descriptor = file.fileno()
        return os.pread(descriptor, length, 0), os.pread(descriptor, length, self.size - length)


class Follower(Parser):
    """Follows a path, which need not exist yet. It only reads, and parses each byte once."""

    def __init__(self, path: Path, format: str | None = None, *, skip_present: bool = False):
        """With `skip_present`, the draws that the file holds now are ignored."""
        super().__init__(path, format)
        self._given_format = format
        self._read = Extent()
        self._stale = Extent()
        self._stale_stamp: tuple[int, ...] | None = None
        self._caught_up: tuple[int, ...] | None = None
        if skip_present and (status := self._status()):
            with path.open("rb") as file:
                self._stale.cover(file, status.st_size)
            self._stale_stamp = self._caught_up = _stamp(status)

    def afresh(self) -> "Follower":
        """A follower of the same file from its start, which still skips what this one skips."""
        follower = Follower(self.path, self._given_format)
        follower._stale = self._stale
        follower._stale_stamp = follower._caught_up = self._stale_stamp
        return follower

    @property
    def position(self) -> int:
        return self._read.size

    def size(self) -> int:
        status = self._status()
        return status.st_size if status else 0

    def poll(self) -> list[Block] | None:
        """The draws in the next few megabytes; None if nothing is new. May raise `Replaced`."""
        status = self._status()
        if status is None or _stamp(status) == self._caught_up:
            return None
        try:
            with self.path.open("rb") as file:
                data = self._next(file, status)
        except FileNotFoundError:
            return None
        if not data:
            self._caught_up = _stamp(status)
            return None
        ignore = self._read.size < self._stale.size
        self._read.extend(data)
        return self.feed(data, ignore=ignore)

    def finish(self) -> list[Block]:
        """The writer has gone: give what was held back."""
        return self.feed(b"", final=True)

    def _next(self, file: BinaryIO, status: os.stat_result) -> bytes:
        if not self._read.size and (
            status.st_size <= self._stale.size or not self._stale.starts(file)
        ):
            self._stale, self._stale_stamp = Extent(), None  # written anew, not appended to
        skipping = self._stale.size - self._read.size
        file.seek(self._read.size)
        data = file.read(min(skipping, CHUNK) if skipping > 0 else CHUNK)
        # Checked after the read, so that a rewrite in between cannot splice two runs.
        if not self._read.starts(file):
            raise Replaced(self.path)
        return data

    def _status(self) -> os.stat_result | None:
        try:
            status = self.path.stat()
        except FileNotFoundError:
            return None
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{self.path} is not a regular file. Name each chain's own file.")
        return status


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns
