"""Batches that the monitor has not acknowledged, oldest first: in memory, then on disk."""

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
_OVERHEAD_BYTES = 1000  # of a batch's Python objects
_SIZES = struct.Struct("<II")


class Batch(NamedTuple):
    header: Push
    payload: bytes

    @property
    def cost(self) -> int:
        return len(self.payload) + _OVERHEAD_BYTES


class Outbox:
    def __init__(self) -> None:
        self.held: deque[Batch] = deque()
        self._held_bytes = 0
        self._folder: Path | None = None
        self._read_at = self._write_at = 0

    def add(self, batch: Batch) -> None:
        """Raises `OSError` if the batch has to go to disk and cannot."""
        if self._read_at == self._write_at and self._held_bytes < MEMORY_BYTES:
            self._hold(batch)
            return
        with self._open("later") as file:
            file.seek(self._write_at)
            _write(file, [batch])
            end = file.tell()
        self._write_at = end

    def pop(self) -> Batch:
        """Take away the oldest, which makes room for some from the disk."""
        batch = self.held.popleft()
        self._held_bytes -= batch.cost
        if self._read_at < self._write_at and self._held_bytes < MEMORY_BYTES // 4:
            with self._open("later") as file:
                file.seek(self._read_at)
                for _ in range(2):
                    if self._read_at < self._write_at and (later := read_batch(file)):
                        self._hold(later)
                        self._read_at = file.tell()
        if self._folder and not self.held:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder, self._read_at, self._write_at = None, 0, 0
        return batch

    def put_back(self, batches: list[Batch]) -> None:
        self.held.extendleft(reversed(batches))
        self._held_bytes += sum(batch.cost for batch in batches)

    def save(self) -> Path:
        """Put on disk what is only in memory, and return the folder that then has everything."""
        with self._open("first") as file:
            _write(file, self.held)
            file.truncate()
            file.flush()
            os.fsync(file.fileno())
        return self._made_folder()

    def _hold(self, batch: Batch) -> None:
        self.held.append(batch)
        self._held_bytes += batch.cost

    def _made_folder(self) -> Path:
        if self._folder is None:
            try:
                parent = Home().private("unsent")
            except MonitorError as error:
                raise OSError(0, str(error)) from None
            self._folder = Path(tempfile.mkdtemp(dir=parent, prefix="draws-"))
        return self._folder

    def _open(self, name: str) -> BinaryIO:
        path = self._made_folder() / f"{name}.batches"
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b")


def _write(file: BinaryIO, batches: Iterable[Batch]) -> None:
    for header, payload in batches:
        encoded = encode(header)
        file.write(_SIZES.pack(len(encoded), len(payload)) + encoded)
        file.write(payload)


def read_batch(file: BinaryIO) -> Batch | None:
    """None at the end, or at a batch that a full disk cut short."""
    if len(sizes := file.read(_SIZES.size)) < _SIZES.size:
        return None
    header_size, payload_size = _SIZES.unpack(sizes)
    header, payload = file.read(header_size), file.read(payload_size)
    if len(header) + len(payload) < header_size + payload_size:
        return None
    return Batch(Push.model_validate_json(header), payload)


def saved_batches(folder: Path) -> Iterator[Batch]:
    """Every batch in a folder that `save` returned, in an order that leaves no gaps."""
    places = []
    for path in sorted(folder.glob("*.batches")):
        with path.open("rb") as file:
            offset = 0
            while batch := read_batch(file):
                header = batch.header
                places.append((not header.warmup, header.start, header.close, path, offset))
                offset = file.tell()
    for *_, path, offset in sorted(places):
        with path.open("rb") as file:
            file.seek(offset)
            if batch := read_batch(file):
                yield batch
