"""What a sampler holds: it takes draws, and says when to stop."""

import contextlib
import multiprocessing
import os
import struct
import time
import warnings
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any, Self

import numpy as np
from numpy import ndarray

from streamdiag.client.buffer import ChainBuffer, RunRef
from streamdiag.client.sender import SEND_SECONDS, error_text, guard_worker, sender
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.model.labelled import PLAIN_NUMBERS, in_name_order
from streamdiag.wire.messages import FLOAT

FLOAT64 = np.dtype(FLOAT)
_REAL_DTYPES = frozenset(map(np.dtype, PLAIN_NUMBERS))


class Chain:
    """One chain of a run, from `run.chain(index)`. Leaving `with chain:` closes it.

    It can be pickled, or inherited by a fork: the copy goes on from the draws so far, and takes
    the chain over at its first push. Threads that share it store their draws in the order pushed.
    """

    def __init__(self, buffer: ChainBuffer) -> None:
        self._buffer = buffer
        buffer.holder = weakref.ref(self)
        self._shape = (len(buffer.run.names),)
        self._pack = struct.Struct(f"<{self._shape[0]}d").pack
        self._entered_in = os.getpid()
        guard_worker()

    @property
    def index(self) -> int:
        """Which chain of the run this is, counted from 0."""
        return self._buffer.chains.start

    @property
    def count(self) -> int:
        """The draws after warm-up so far, with any held: the index of the next."""
        return self._buffer.count

    def push(self, draw: Any, warmup: bool = False) -> bool:
        """Copy one draw, and return True once this chain should stop. It never awaits the monitor.

        `draw` has a real number for each of the run's names: in their order, or labelled with
        them, as a dict or a Series is. A masked value is NaN. Warm-up draws come first.
        """
        if (kind := type(draw)) is ndarray and draw.shape == self._shape:
            if draw.dtype is FLOAT64:
                return self._buffer.push(draw.tobytes(), warmup)
            if draw.dtype in _REAL_DTYPES:
                return self._buffer.push(draw.astype(FLOAT64).tobytes(), warmup)
        elif (kind is list or kind is tuple) and PLAIN_NUMBERS.issuperset(map(type, draw)):
            try:
                return self._buffer.push(self._pack(*draw), warmup)
            except struct.error:
                pass  # the checks below say what is wrong
        values, (columns,) = in_name_order(draw, self._buffer.run.names, 1), self._shape
        if values.ndim > 1 or values.size != columns:
            raise self._wrong_shape(values.shape, f"({columns},), or use extend() for many draws")
        return self._buffer.push(values.astype(FLOAT64, copy=False).tobytes(), warmup)

    def extend(self, block: Any, warmup: bool = False) -> bool:
        """As `push`, for (draws, names). If Ctrl-C cuts it short, `count` says how far it got."""
        values, (columns,) = in_name_order(block, self._buffer.run.names, 2), self._shape
        if values.ndim == 1 and (columns == 1 or not values.size):
            values = values.reshape(-1, columns)
        if values.shape[1:] != self._shape:
            raise self._wrong_shape(values.shape, f"(draws, {columns}), or use push() for one draw")
        return self._buffer.extend(values[None], warmup)

    def flush(self) -> None:
        """Wait until the monitor has stored every draw so far; do this before a checkpoint."""
        sender.flush([self._buffer])

    def close(self) -> None:
        """Deliver the last draws and end the chain, which caps the length of the others.

        Raises `UndeliveredError`, saying where the draws are kept, if the monitor stays away.
        """
        close_chains([self._buffer])

    def fail(self, error: BaseException | str) -> None:
        """Deliver the draws, and report that the sampler has died; `with chain:` does this itself.

        The other chains warn, and the run ends `failed` unless this one rejoins in time.
        """
        fail_chains([self._buffer], error)

    def __enter__(self) -> Self:
        self._entered_in = os.getpid()
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        """A sampler that fails or is interrupted leaves its chain open, to be rejoined."""
        buffer = self._buffer
        is_ours = buffer.used or (self._entered_in == os.getpid() and not buffer.copied)
        if is_ours and isinstance(error, Exception):
            self.fail(error)
        elif error is not None:
            flush_or_warn([self._buffer])
        elif is_ours:
            self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        buffer = self._buffer
        if buffer.used and not (buffer.copied or buffer.run.stop):
            buffer.report(handed_on=True)
        return _unpickled, (buffer.run, buffer.chains, *buffer.note_copy())

    def __repr__(self) -> str:
        return f"<{self._buffer.label} of run {self._buffer.run.id}, {self.count:,} draws>"

    def _wrong_shape(self, shape: tuple[int, ...], wanted: str) -> InputError:
        return InputError(
            f"{self._buffer.label} was given shape {shape}, but the run has {self._shape[0]:,} "
            f"names. Give one value for each name, in shape {wanted}."
        )


def new_buffer(
    run: RunRef, chains: range, start: int | None = None, warmup_start: int = 0
) -> ChainBuffer:
    """A buffer whose draws this process's sender delivers."""
    return ChainBuffer(run, chains, start, warmup_start, sender.notify)


def _unpickled(*arguments: Any) -> Chain:
    return Chain(new_buffer(*arguments))


def _send_to_worker(chain: Chain) -> tuple[Any, ...]:
    chain._buffer.sent_to_worker_at = chain._buffer.position
    return chain.__reduce__()


ForkingPickler.register(Chain, _send_to_worker)


def close_chains(buffers: Sequence[ChainBuffer]) -> None:
    """Close chains of one run with one wait, except those that a worker may yet go on with.

    The monitor ignores the close of a chain that a copy has taken over.
    """
    sent = {buffer for buffer in buffers if buffer.sent_to_worker_at == buffer.position}
    left_open = sent if sent and multiprocessing.active_children() else set()
    closing = [buffer for buffer in buffers if buffer not in left_open]
    if any(buffer.copied and not buffer.closed for buffer in closing):
        time.sleep(SEND_SECONDS)  # a copy's first draws may be on their way
    for buffer in closing:
        buffer.close()
    sender.flush(buffers)


def fail_chains(buffers: Sequence[ChainBuffer], error: BaseException | str) -> None:
    """Report the death of these chains' sampler. This never raises over the sampler's error."""
    with contextlib.suppress(StreamdiagError):
        for buffer in buffers:
            buffer.report(error=error_text(error))
    flush_or_warn(buffers)


def flush_or_warn(buffers: Sequence[ChainBuffer]) -> None:
    """Flush chains of one run, and warn of any trouble that the user has not seen."""
    try:
        sender.flush([buffer for buffer in buffers if not buffer.error_shown])
    except StreamdiagError as error:
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)
