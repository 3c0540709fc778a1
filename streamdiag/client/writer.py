"""One sampler's side of a chain: a buffer of rows, and where they belong."""

import secrets
from collections.abc import Iterator

import numpy as np

from streamdiag.client.outbox import Batch
from streamdiag.model.draws import Array
from streamdiag.model.errors import StreamdiagError
from streamdiag.wire.messages import FLOAT, Push

_BUFFER_BYTES = 1 << 19
_BATCH_BYTES = 1 << 20


class Writer:
    """The sampler's thread fills `rows` with no lock; all else happens under the link's lock."""

    def __init__(
        self, run: str, chains: range, columns: int, start: int | None, warmed: int
    ) -> None:
        self.run, self.chains, self.columns = run, chains, columns
        self.resume = start is not None
        self._before = {False: start or 0, True: warmed}  # rows ahead of the buffer, by phase
        self.warmup = self.stop = self.closed = False
        self._capacity = max(1, _BUFFER_BYTES // (8 * len(chains) * columns))
        self._buffer = np.empty((len(chains), 0, columns))
        self.rows: Array = self._buffer[0]
        self.filled = self._batched = 0
        self.restart()

    def restart(self) -> None:
        """Become a new writer at the same place, as a forked child must."""
        self._before[self.warmup] = self.length(self.warmup)
        self.resume |= any(self._before.values())
        self.token = secrets.token_hex(8)
        self.filled = self._batched = self.room = self.pending = 0
        self.due = 0.0
        self.told = False  # whether the user has seen the refusal or the loss
        self.refusal: StreamdiagError | None = None  # the user's to mend, so it is raised at once
        self.loss: str | None = None  # not the sampler's fault, so it waits for `close`

    def length(self, warmup: bool) -> int:
        return self._before[warmup] + self.filled * (warmup == self.warmup)

    @property
    def free(self) -> int:
        return self._capacity - self.filled

    def hold(self, block: Array) -> None:
        """Buffer (chains, draws, columns) that fit."""
        self.make_room(0)
        self._buffer[:, self.filled : self.filled + block.shape[1]] = block
        self.filled += block.shape[1]

    def make_room(self, rows: int) -> None:
        """Let the sampler add up to this many rows by itself."""
        if not self._buffer.size:
            self._buffer = np.empty((len(self.chains), self._capacity, self.columns))
            self.rows = self._buffer[0]
        self.room = min(self._capacity, self.filled + rows)

    def drain(self, *, reuse: bool = False) -> Iterator[Batch]:
        """Batch the buffered rows. Only the sampler's thread may `reuse` the buffer."""
        first, self._batched = self._batched, self.filled
        start = self._before[self.warmup] + first
        block = self._buffer[:, first : self._batched]
        if reuse:
            self._before[self.warmup] += self.filled
            self.filled = self._batched = self.room = 0
        return self._batches(block, start)

    def bypass(self, block: Array) -> Iterator[Batch]:
        """Batch a block that is too large for the buffer, which must be empty."""
        start = self._before[self.warmup]
        self._before[self.warmup] += block.shape[1]
        return self._batches(block, start)

    def farewell(self) -> Batch:
        return Batch(self._header(self.length(False), 0, close=True), b"")

    def _batches(self, block: Array, start: int) -> Iterator[Batch]:
        step = max(1, _BATCH_BYTES // (8 * len(self.chains) * self.columns))
        for first in range(0, block.shape[1], step):
            part = block[:, first : first + step].astype(FLOAT, copy=False)
            yield Batch(self._header(start + first, part.shape[1]), part.tobytes())

    def _header(self, start: int, rows: int, *, close: bool = False) -> Push:
        return Push(
            run=self.run,
            writer=self.token,
            chain=self.chains.start,
            chains=len(self.chains),
            start=start,
            rows=rows,
            warmup=self.warmup and not close,
            resume=self.resume,
            close=close,
        )

    @property
    def label(self) -> str:
        first, last = self.chains[0], self.chains[-1]
        return f"Chain {first}" if first == last else f"Chains {first} to {last}"
