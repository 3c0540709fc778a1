"""A run's draws: a file of float64 rows for each chain, and another for its warm-up.

No file stays open, so thousands of chains cost no handles. A file's size gives its length, and a
row cut short by a crash does not count.
"""

import mmap
import threading
from pathlib import Path

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.store.folder import RunFolder, sync, write_at
from streamdiag.wire.messages import FLOAT

_PAGE_VALUES = mmap.PAGESIZE // 8


class ChainFiles:
    def __init__(self, folder: RunFolder, columns: int) -> None:
        self.row_bytes = 8 * columns
        self.unsynced_bytes = 0
        self._folder = folder
        self._columns = columns
        self._unsynced: set[str] = set()
        self._syncing = threading.Lock()

    def length(self, chain: int, warmup: bool) -> int:
        path = Path(self._path(chain, warmup))
        return path.stat().st_size // self.row_bytes if path.exists() else 0

    def append(self, chain: int, warmup: bool, length: int, rows: memoryview) -> None:
        path = self._path(chain, warmup)
        write_at(path, length * self.row_bytes, rows)
        self._unsynced.add(path)
        self.unsynced_bytes += len(rows)

    def distrust(self, chains: int) -> None:
        """Sync everything next time: an earlier monitor may have died before it could."""
        paths = (self._path(chain, warmup) for chain in range(chains) for warmup in (False, True))
        self._unsynced.update(path for path in paths if Path(path).exists())

    def sync(self) -> None:
        """Return once all that was appended before the call is on the disk."""
        with self._syncing:
            self.unsynced_bytes = 0
            paths = list(self._unsynced)
            for path in paths:
                self._unsynced.discard(path)
                sync(path)
            if paths:
                sync(self._folder.path)
                sync(self._folder.path.parent)

    def read(self, chains: range, start: int, stop: int, warmup: bool = False) -> Array:
        values = np.empty((len(chains), stop - start, self._columns), FLOAT)
        for chain, rows in zip(chains, values if values.size else (), strict=False):
            with Path(self._checked(chain, warmup, stop)).open("rb") as file:
                file.seek(start * self.row_bytes)
                file.readinto(rows.data)
        return values

    def rows(self, chains: int, start: int, stop: int) -> Array:
        return self.read(range(chains), start, stop)

    def columns(self, chains: int, start: int, stop: int, columns: Indices) -> Array:
        """Through a map, which touches only the pages that hold these columns."""
        values = np.empty((chains, stop - start, len(columns)))
        for chain in range(chains if values.size else 0):
            with (
                Path(self._checked(chain, False, stop)).open("rb") as file,
                mmap.mmap(file.fileno(), stop * self.row_bytes, prot=mmap.PROT_READ) as mapped,
            ):
                if self._columns > 16 * _PAGE_VALUES:  # reading ahead would fetch other columns
                    mapped.madvise(mmap.MADV_RANDOM)
                stored = np.frombuffer(mapped, FLOAT).reshape(stop, self._columns)
                np.take(stored[start:], columns, axis=1, out=values[chain], mode="clip")
                del stored
        return values

    def _checked(self, chain: int, warmup: bool, least: int) -> str:
        if (length := self.length(chain, warmup)) < least:
            raise self._folder.damage(f"chain {chain} holds {length:,} draws of {least:,}")
        return self._path(chain, warmup)

    def _path(self, chain: int, warmup: bool) -> str:
        return f"{self._folder.path}/{'warmup' if warmup else 'chain'}-{chain}.f64"
