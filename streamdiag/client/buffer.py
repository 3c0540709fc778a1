"""A chain's draws, from `push` until the monitor has stored them.

Ctrl-C can come between any two bytecodes of a sampler's thread, so that thread takes no lock and
accepts draws in one step, a `list.append`. Only the sender's thread takes them out again.
"""

import math
import os
import secrets
import time
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any

import numpy as np

from streamdiag.client.locator import Locator
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError, StreamdiagError, UndeliveredError
from streamdiag.stats.checkpoints import next_checkpoint
from streamdiag.store.outbox import Batch
from streamdiag.wire import messages as m

_FULL_BYTES = 1 << 19  # a buffer with this much is sent at once
_BATCH_BYTES = 1 << 20
_BATCH_CHAINS = 256  # each is a file for the monitor to write, while other runs wait
_MOST_BATCHES = 16  # that are gathered at once
_ORDERS_SECONDS = 2.0  # that a process which begins to push needs to get the monitor's orders
_NO_PHASE = object()  # neither warm-up nor after it, so the next push makes all the checks

Position = tuple[int | None, int]


@dataclass
class RunRef:
    """What a chain needs to know of its run, in whichever process it ends up."""

    locator: Locator
    id: str
    names: tuple[str, ...]
    earliest_stop: int
    held: int = 0  # draws that each chain began with
    stop: bool = False
    limit: float = math.inf
    deadline: float = math.inf  # by the wall clock, which means the same in another process
    notice: str | None = None
    notice_shown: str | None = None
    keep: bool = True  # if not, the run may be deleted while its last draws are on their way
    revision: int = 0  # how often the rule has changed
    settings: dict[str, Any] | None = None  # of the rule, once it has
    made_in: int = field(default_factory=os.getpid)

    def obey(self, orders: m.Ack) -> None:
        """Take the monitor's orders. A stop is never lifted, and a limit only by a later rule."""
        if orders.stop:
            self.stop = True
        if orders.revision >= self.revision:
            left = orders.seconds_left
            self.deadline = math.inf if left is None else time.time() + left
        limit = math.inf if orders.limit is None else orders.limit
        self._take_limit(orders.revision, orders.rule, limit)
        self.notice = orders.notice

    def adopt(self, other: RunRef) -> None:
        """Take the orders that another reference to the same run has had."""
        if other.stop:
            self.stop = True
        if other.revision >= self.revision:
            is_later = other.revision > self.revision
            self.deadline = other.deadline if is_later else min(self.deadline, other.deadline)
        self._take_limit(other.revision, other.settings, other.limit)
        self.notice = other.notice

    def _take_limit(self, revision: int, settings: dict[str, Any] | None, limit: float) -> None:
        if revision > self.revision:
            self.settings, self.limit, self.revision = settings, limit, revision
        elif revision == self.revision and limit < self.limit:
            self.limit = limit


class _Queue:
    """`items` is the count of bytes taken so far, then the blocks that wait, as bytes.

    One slice assignment removes blocks and counts them, so no thread sees half of that.
    """

    def __init__(self, taken: int) -> None:
        self.items: list[Any] = [taken]
        self._measured = taken, 1, taken  # the last answer of `measure`, to add to

    @property
    def taken(self) -> int:
        return self.items[0]  # type: ignore[no-any-return]

    @property
    def total(self) -> int:
        return self.measure()[2]

    @property
    def waiting(self) -> int:
        taken, _, total = self.measure()
        return total - taken

    def measure(self) -> tuple[int, int, int]:
        """Bytes taken, the length of `items`, and bytes in all, as they were at one moment."""
        while True:
            taken, seen, total = self._measured
            if taken != self.items[0]:
                taken = total = self.items[0]
                seen = 1
            added = self.items[seen:]
            if taken == self.items[0]:
                if added:
                    seen, total = seen + len(added), total + sum(map(len, added))
                self._measured = found = taken, seen, total
                return found


class ChainBuffer:
    """The draws of one chain, or of all chains in step, that one writer has accepted."""

    def __init__(
        self,
        run: RunRef,
        chains: range,
        start: int | None,
        warmup_start: int,
        notify: Callable[[ChainBuffer, bool], None],
    ) -> None:
        """`notify` tells the sender that there are draws, and whether they are to go at once."""
        self.run, self.chains, self._notify = run, chains, notify
        first, last = chains[0], chains[-1]
        self.label = f"Chain {first}" if first == last else f"Chains {first} to {last}"
        self.holder: Callable[[], object] = lambda: self  # gives None once nothing can push
        self.stop = self.closed = False
        self._row_bytes = 8 * len(chains) * len(run.names)
        # Many chains go in several batches, each of which should still hold many draws.
        batches = min(-(-len(chains) // _BATCH_CHAINS), _MOST_BATCHES)
        self._full_bytes, self._batch_bytes = batches * _FULL_BYTES, batches * _BATCH_BYTES
        self._begin(start, warmup_start)
        _buffers.add(weakref.ref(self, _buffers.discard))

    def _begin(self, start: int | None, warmup_start: int) -> None:
        self.writer, self.resume = secrets.token_hex(8), start is not None
        self._draws = _Queue((self.run.held if start is None else start) * self._row_bytes)
        self._warmup = _Queue(warmup_start * self._row_bytes)
        self._phase, self._room = _NO_PHASE, 0  # which draws may go the fast way, and how many
        self.used = False  # whether this process has pushed to it
        self.error_shown = self._loss_shown = False
        self.undeliverable = False  # whether the user has been told so, and no flush waits for it
        # Its positions when it was last copied, last sent to a worker process, and failed.
        self._copied_at: Position | None = None
        self.sent_to_worker_at: Position | None = None
        self._failed_at: Position | None = None
        self._reports: list[tuple[Position, dict[str, Any]]] = []  # the fields to send at each
        self._stopped_at: int | None = None  # the limit that it has told its sampler to stop at
        # Written by the sender's thread alone:
        self.registered, self._close_taken = False, self.closed
        self.batched = self.settled = 0
        self._stop_taken: int | None = None
        self._refusal: m.Failure | None = None  # the user's mistake, so `push` raises it
        self.loss: str | None = None  # not the sampler's fault, so only `flush` raises it

    @property
    def count(self) -> int:
        """The draws after warm-up so far."""
        return self._draws.total // self._row_bytes

    @property
    def position(self) -> Position:
        """The `start` and `warmup_start` from which another writer would go on."""
        count, warmup = self.count, self._warmup.total // self._row_bytes
        return count if self.resume or count > self.run.held or warmup else None, warmup

    @property
    def waiting_bytes(self) -> int:
        """How much the sender has yet to take."""
        return self._warmup.waiting + self._draws.waiting

    @property
    def pending(self) -> bool:
        """Whether any draw, or the close, has yet to be stored or given up."""
        untaken = self.waiting_bytes > 0 or self.closed != self._close_taken or bool(self._reports)
        return untaken or self._stopped_at != self._stop_taken or self.settled < self.batched

    @property
    def copied(self) -> bool:
        """Whether a copy could go on from its present position."""
        return self._copied_at == self.position

    def note_copy(self) -> Position:
        """Note a pickle or a fork, and return the position that the copy goes on from."""
        self._copied_at = position = self.position
        return position

    def push(self, row: bytes, warmup: bool) -> bool:
        """Accept one draw, and return whether to stop."""
        if warmup is self._phase and self._room > 0:
            self._room -= 1
            (self._warmup if warmup else self._draws).items.append(row)
            if warmup is self._phase:  # else the sender may have let go before the append
                return self.stop
            return self._accept((), warmup)
        return self._accept((row,), bool(warmup))

    def extend(self, block: Array, warmup: bool) -> bool:
        """Accept (chains, draws, names), a batch at a time so that memory stays bounded."""
        step = max(1, self._batch_bytes // self._row_bytes)
        parts = (block[:, first : first + step] for first in range(0, block.shape[1], step))
        return self._accept((p.astype(m.FLOAT, copy=False).tobytes() for p in parts), bool(warmup))

    def close(self) -> None:
        """Accept no more draws, and end the chain after those accepted."""
        self._room = 0
        self.closed, self._phase = True, _NO_PHASE

    def report(self, **fields: Any) -> None:
        """After the draws so far, send a push with no rows and these fields."""
        if not self.closed and self._failed_at != (position := self.position):
            self._failed_at = position if fields.get("error") else None
            self._reports.append((position, fields))
            self._notify(self, True)

    def error(self) -> StreamdiagError | None:
        """Why some draws will never be stored. The caller is to show it."""
        if not (self._refusal or self.loss):
            return None
        self.error_shown, self.undeliverable = True, self.closed
        return self._refusal.error() if self._refusal else UndeliveredError(self.loss)

    def _accept(self, blocks: Iterable[bytes], warmup: bool) -> bool:
        self._room, before, run = 0, self.count, self.run
        if warmup and before > run.held:
            raise InputError(f"{self.label} is past its warm-up. Send warm-up draws first.")
        self._phase = warmup  # before the checks, so that a later change by the sender undoes it
        if self._refusal and (error := self.error()):
            raise error
        self._check_open()
        if not self.used and run.made_in != os.getpid() and time.time() > run.deadline:
            run.deadline = time.time() + _ORDERS_SECONDS  # it may have risen since the copy
        self.used = True
        if not self.registered:
            self._notify(self, False)
        for block in blocks:
            (self._warmup if warmup else self._draws).items.append(block)
            if self.waiting_bytes >= self._full_bytes:
                self._notify(self, True)
        self._check_open()  # another thread may have closed it since
        count = self.count
        # The first draws go at once too, so that the monitor knows who writes the chain.
        due = self._next_check(before)
        self._notify(self, (count >= due or not self.batched) and self.waiting_bytes > 0)
        if count >= (limit := run.limit) and not (self.stop or run.stop):
            self._stopped_at = int(limit)
        if run.stop or count >= limit or time.time() > run.deadline:
            self.stop = True
        room = (self._full_bytes - self.waiting_bytes) // self._row_bytes
        self._room = room if warmup else min(room, self._next_check(count) - count - 1)
        if (notice := run.notice) not in (None, run.notice_shown):
            run.notice_shown = notice
            warnings.warn(str(notice), RuntimeWarning, stacklevel=4)
        if self.loss and not self._loss_shown:
            self._loss_shown = True
            warnings.warn(f"{self.loss} Sampling goes on.", RuntimeWarning, stacklevel=4)
        return self.stop

    def _check_open(self) -> None:
        if self.closed:
            raise InputError(f"{self.label} is closed, and takes no more draws.")

    def _next_check(self, count: int) -> int:
        """The next length that could bring a verdict, and so is sent without delay."""
        checkpoint = next_checkpoint(max(count, self.run.earliest_stop - 1))
        return int(min(checkpoint, self.run.limit)) if count < self.run.limit else checkpoint

    def recheck(self) -> None:
        """Make the next push look at the run's orders."""
        self._phase = _NO_PHASE

    def take(self) -> Iterator[Batch]:
        """For the sender: remove what waits, as batches. Each must be settled once."""
        self.registered, closing = True, self.closed and not self._close_taken
        reports, stopped_at = self._reports[:], self._stopped_at
        yield from self._take_draws()
        for position, fields in reports:
            start, warmup = position
            if position == self.position and not self.waiting_bytes:  # or the sampler has gone on
                if start and start > self.run.held:
                    yield from self._batch(start * self._row_bytes, b"", **fields)
                else:
                    yield from self._batch(warmup * self._row_bytes, b"", warmup=True, **fields)
        del self._reports[: len(reports)]
        if stopped_at != self._stop_taken and not self.closed:  # the limit may have risen since
            yield from self._batch(self._draws.taken, b"", stopped_at=stopped_at)
        self._stop_taken = stopped_at
        if closing:
            yield from self._batch(self._draws.taken, b"", close=True)
            self._close_taken = True

    def _take_draws(self) -> Iterator[Batch]:
        draws_end = self._draws.total  # first, so that all the warm-up before it is seen
        for queue, end in ((self._warmup, self._warmup.total), (self._draws, draws_end)):
            while queue.taken < end:
                taken, length, total = queue.measure()
                blocks, size = queue.items[1:length], total - taken
                while size > self._batch_bytes and len(blocks) > 1:
                    blocks = blocks[: len(blocks) // 2]
                    size = sum(map(len, blocks))
                is_first = not self.batched and taken == self.run.held * self._row_bytes
                if self.resume and is_first and queue is self._draws:
                    # Empty, and refused until the writer before has delivered its warm-up.
                    yield from self._batch(self._warmup.taken, b"", warmup=True)
                yield from self._batch(taken, self._joined(blocks), warmup=queue is self._warmup)
                queue.items[: len(blocks) + 1] = [taken + size]

    def settle(self, header: m.Push, failure: m.Failure | None) -> None:
        """For the sender: a batch is stored, or `failure` says why it never will be."""
        was_deleted = failure and failure.code == "unknown_run" and not self.run.keep
        if was_deleted or header.handed_on:
            failure = None
        if failure and failure.code not in ("gap", "unknown_run", "full"):
            self._refusal, self._phase = self._refusal or failure, _NO_PHASE
        elif failure and (header.rows or (header.close and failure.code != "unknown_run")):
            draws = "warm-up draws" if header.warmup else "draws"
            self._lose(f"{draws} from {header.start} on", failure.message)
        self.settled += 1

    def give_up(self, cause: str) -> None:
        """For the sender: none of the batches that are unsettled will be stored."""
        if self.settled < self.batched:
            self._lose("its last draws", cause)
            self.settled = self.batched

    def unregister(self) -> bool:
        """For the sender: whether to forget this buffer, which a later push would bring back."""
        has_died = self._failed_at and self._failed_at == self.position
        is_over = self.closed or self.run.stop or self.loss or self._refusal or has_died
        if is_over or self.holder() is None:
            self.registered, self._phase = False, _NO_PHASE
            self.registered = self.pending  # looked at last, as a push may have come in between
        return not self.registered

    def _lose(self, draws: str, cause: str) -> None:
        if not (self.loss or self._refusal):
            self.loss = f"{self.label}: {draws} are not recorded: {cause.rstrip('.')}."
            self.recheck()

    def _joined(self, blocks: list[bytes]) -> bytes:
        """Blocks that are each ordered by chain, as one that is."""
        if len(self.chains) == 1 or len(blocks) == 1:
            return b"".join(blocks)
        parts = []
        for size, alike in groupby(blocks, len):
            shape = -1, len(self.chains), size // (8 * len(self.chains))
            values = np.frombuffer(b"".join(alike), m.FLOAT).reshape(shape)
            parts.append(values.swapaxes(0, 1).reshape(len(self.chains), -1))
        return (np.hstack(parts) if len(parts) > 1 else parts[0]).tobytes()

    def _batch(self, offset: int, payload: bytes, **flags: Any) -> Iterator[Batch]:
        """Nothing after a refusal or a loss, since no draw may follow a gap."""
        each = len(payload) // len(self.chains)
        for first in range(0, len(self.chains), _BATCH_CHAINS):
            if self._refusal or self.loss:
                return
            chains = self.chains[first : first + _BATCH_CHAINS]
            header = m.Push(
                run=self.run.id,
                writer=self.writer,
                chain=chains.start,
                chains=len(chains),
                start=offset // self._row_bytes,
                rows=len(payload) // self._row_bytes,
                resume=self.resume,
                **flags,
            )
            self.batched += 1
            yield Batch(header, payload[first * each : (first + len(chains)) * each])


# Not a WeakSet, whose callback is Python code that Ctrl-C could land in.
_buffers: set[weakref.ref[ChainBuffer]] = set()


def live_buffers() -> list[ChainBuffer]:
    """Every buffer of this process."""
    return [buffer for reference in list(_buffers) if (buffer := reference())]


def _become_new_writers() -> None:
    """After a fork the parent delivers what it holds, and the child goes on from there."""
    for buffer in live_buffers():
        buffer._begin(*buffer.position)


os.register_at_fork(
    after_in_child=_become_new_writers,
    after_in_parent=lambda: [buffer.note_copy() for buffer in live_buffers()],
)
