"""A client's unsent draws, and the `*.batches` files under `unsent/` that they overflow to."""

import os
import shutil
import struct
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from streamdiag.model.errors import MonitorError
from streamdiag.store.home import Home
from streamdiag.wire.messages import Push, encode

MEMORY_BYTES = 64 << 20
_SIZES = struct.Struct("<II")


class Batch(NamedTuple):
    """The two frames of a push."""

    header: Push
    payload: bytes

    @property
    def cost(self) -> int:
        """About how many bytes of memory it takes."""
        return len(self.payload) + 1000


class Outbox:
    """Batches that the monitor has not acknowledged, oldest first: in memory, then on disk."""

    def __init__(self) -> None:
        self.in_memory: deque[Batch] = deque()
        self._memory_bytes = self._read_at = self._write_at = 0
        self._folder: Path | None = None

    def add(self, batch: Batch) -> None:
        """Raises `OSError` if the batch has to go to disk and cannot."""
        if self._read_at == self._write_at and self._memory_bytes < MEMORY_BYTES:
            self.keep_in_memory(batch, len(self.in_memory))
            return
        with self._open("later") as file:
            file.seek(self._write_at)
            _write(file, [batch])
            end = file.tell()
        self._write_at = end

    def keep_in_memory(self, batch: Batch, place: int) -> None:
        """Put a batch at this place in the order, however much memory is in use."""
        self.in_memory.insert(place, batch)
        self._memory_bytes += batch.cost

    def pop(self) -> Batch:
        """Take away the oldest. The folder goes with the last."""
        self._memory_bytes -= (batch := self.in_memory.popleft()).cost
        if self._folder and not self.in_memory and self._read_at == self._write_at:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder, self._read_at, self._write_at = None, 0, 0
        return batch

    def refill(self) -> None:
        """Read batches back from disk as memory allows, or raise `OSError`."""
        while self._read_at < self._write_at and self._memory_bytes <= MEMORY_BYTES // 4:
            with self._open("later") as file:
                file.seek(self._read_at)
                if not (batch := _read(file)):
                    raise OSError(0, "it was cut short")
                self.keep_in_memory(batch, len(self.in_memory))
                self._read_at = file.tell()

    def save(self) -> Path:
        """Put on disk what is only in memory, and return the folder that then has everything."""
        with self._open("first") as file:
            _write(file, self.in_memory)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        assert self._folder
        return self._folder

    def _open(self, name: str) -> BinaryIO:
        try:
            self._folder = self._folder or Path(
                tempfile.mkdtemp(dir=Home().private("unsent"), prefix="draws-")
            )
        except MonitorError as error:
            raise OSError(0, str(error)) from None
        path = self._folder / f"{name}.batches"
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _write(file: BinaryIO, batches: Iterable[Batch]) -> None:
    """Write a record for each: the sizes of its frames, then the frames."""
    for header, payload in batches:
        encoded = encode(header)
        file.write(_SIZES.pack(len(encoded), len(payload)) + encoded)
        file.write(payload)


def _read(file: BinaryIO) -> Batch | None:
    """None at the end, or at a batch that a full disk cut short."""
    if len(sizes := file.read(_SIZES.size)) < _SIZES.size:
        return None
    header_size, payload_size = _SIZES.unpack(sizes)
    header, payload = file.read(header_size), file.read(payload_size)
    if len(header) + len(payload) < header_size + payload_size:
        return None
    return Batch(Push.model_validate_json(header), payload)


def saved_batches(folder: Path) -> Iterator[Batch]:
    """Every batch in a folder's files, in an order that leaves no gaps."""
    places = []
    for path in sorted(folder.glob("*.batches")):
        with path.open("rb") as file:
            offset = 0
            while batch := _read(file):
                header = batch.header
                places.append((not header.warmup, header.start, header.close, path, offset))
                offset = file.tell()
    for *_, path, offset in sorted(places):
        with path.open("rb") as file:
            file.seek(offset)
            if batch := _read(file):
                yield batch
