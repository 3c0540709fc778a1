"""Gets a run's batches stored exactly once: a state machine, told of each reply and the time."""

import sys
from collections import deque
from itertools import count, islice

from streamdiag.client.buffer import ChainBuffer
from streamdiag.store.outbox import Batch, Outbox
from streamdiag.wire import messages as m

_WINDOW_BYTES, _WINDOW_BATCHES = 8 << 20, 256
_PING_SECONDS, _RETRY_SECONDS = 2.0, 0.5
_OVERDUE_SECONDS = 1.0  # without a reply, before it pings to ask why
_SHORTEST_TIMEOUT, _LONGEST_TIMEOUT = 8.0, 512.0  # before it gives up a socket
_GAP_TRIES = 10
# What a monitor acknowledged but had not synced is gone if its machine loses power.
_KEEP_SECONDS, _KEEP_BYTES = 15.0, 16 << 20
_NO_ANSWER = "the monitor does not answer"


class Delivery:
    """What to send for one run, and what each reply means. Any message may go missing."""

    def __init__(self, run: str) -> None:
        self.buffers: dict[str, ChainBuffer] = {}  # by writer
        self.outbox = Outbox()
        self.progress = 0  # batches that have left the outbox
        self.unanswered = False  # whether the monitor may need starting again
        self.obstacle = _NO_ANSWER
        self._run, self._ids = run, count(1)
        self._in_flight: deque[Batch] = deque()  # the first of the outbox, with the ids as sent
        self._recent: deque[tuple[float, Batch]] = deque()
        self._flight_bytes = self._recent_bytes = self._resent = self._gaps = 0
        self._timeout = _SHORTEST_TIMEOUT
        self._awaited_since: float | None = None  # None while no reply is due
        self._ping_at = self._retry_at = 0.0

    def take(self, buffer: ChainBuffer) -> None:
        """Queue what a buffer has, behind the draws of any writer that it goes on from."""
        if buffer.resume and not buffer.batched:
            for other in self.buffers.values():
                if other is buffer:
                    break
                if other.chains == buffer.chains:
                    self._queue(other)
        self.buffers[buffer.writer] = buffer
        self._queue(buffer)

    def take_all(self) -> None:
        """Queue what every buffer has, and let go of those that are finished."""
        for buffer in list(self.buffers.values()):
            self._queue(buffer)
            if buffer.unregister():
                del self.buffers[buffer.writer]
                if buffer.holder() is None and not buffer.error_shown and (error := buffer.error()):
                    print(f"streamdiag: {error}", file=sys.stderr)
        if not self.buffers:  # at once: a garbage cycle may keep this object for long
            self._recent, self._recent_bytes = deque(), 0

    def expired(self, now: float) -> bool:
        """Whether the monitor has been silent for so long that a new socket should take over.

        Until then nothing is resent unless a reply shows it lost, since a slow monitor would
        only be slowed further.
        """
        silence = 0.0 if self._awaited_since is None else now - self._awaited_since
        if silence > _OVERDUE_SECONDS and not self.unanswered:
            self.unanswered, self.obstacle, self._ping_at = True, _NO_ANSWER, now
        if silence <= self._timeout:
            return False
        self._timeout = min(2 * self._timeout, _LONGEST_TIMEOUT)
        self.begin_again(now)
        return True

    def begin_again(self, now: float) -> None:
        """Send everything again, as a new socket must."""
        self._awaited_since, self._ping_at = None, now
        self._rewind(now)

    def outgoing(self, now: float) -> list[list[bytes]]:
        """The messages to send now. A ping hears a stop across a restart, and uncovers a loss."""
        self._refill()
        messages = []
        window = _WINDOW_BATCHES if now >= self._retry_at else 0
        for header, payload in islice(self.outbox.in_memory, len(self._in_flight), window):
            if self._flight_bytes > _WINDOW_BYTES or self._must_wait(header):
                break
            sent = Batch(header.model_copy(update={"id": next(self._ids)}), payload)
            self._in_flight.append(sent)
            self._flight_bytes += sent.cost
            messages.append([m.encode(sent.header), payload])
        if now >= self._ping_at and not messages and (self.unanswered or not self._in_flight):
            messages.append([m.encode(m.Ping(id=next(self._ids), run=self._run))])
        if messages:
            self._ping_at = now + _PING_SECONDS
            self._awaited_since = now if self._awaited_since is None else self._awaited_since
        while self._recent and (
            self._recent_bytes > _KEEP_BYTES or now - self._recent[0][0] > _KEEP_SECONDS
        ):
            self._recent_bytes -= self._recent.popleft()[1].cost
        return messages

    def receive(self, reply: m.Reply, now: float) -> None:
        """Replies come in order, so one that skips a batch shows that something went missing."""
        if not reply.id:  # new orders, which answer nothing
            return
        self.unanswered = False
        if self._in_flight and reply.id >= (oldest := self._in_flight[0].header.id):
            failure = reply if isinstance(reply, m.Failure) else None
            if reply.id > oldest:
                self._rewind(now)
            elif failure and self._worth_retrying(failure):
                self.obstacle = failure.message
                self._rewind(now + _RETRY_SECONDS)
            else:
                self._settle_oldest(failure, now)
        self._awaited_since = now if self._in_flight else None

    def _queue(self, buffer: ChainBuffer) -> None:
        for batch in buffer.take():
            try:
                self.outbox.add(batch)
            except OSError as error:
                cause = f"they cannot be kept on disk ({error.strerror})"
                buffer.settle(batch.header, m.Failure(code="full", message=cause))

    def _refill(self) -> None:
        try:
            self.outbox.refill()
        except OSError as error:
            if not self.outbox.in_memory:
                self.outbox = Outbox()
                for buffer in self.buffers.values():
                    buffer.give_up(f"their file cannot be read ({error.strerror})")

    def _must_wait(self, header: m.Push) -> bool:
        """Whether it could shut out warm-up, or a writer, that has yet to be delivered."""
        earlier = (batch.header for batch in self._in_flight if batch.header.chain == header.chain)
        return any(
            other.warmup != header.warmup or (header.resume and other.writer != header.writer)
            for other in earlier
        )

    def _settle_oldest(self, failure: m.Failure | None, now: float) -> None:
        self._flight_bytes -= self._in_flight.popleft().cost
        batch = self.outbox.pop()
        self._timeout = max(_SHORTEST_TIMEOUT, 0.99 * self._timeout)
        self.progress += 1
        if self._resent:
            self._resent -= 1
        else:
            self._gaps = self._gaps if failure else 0
            self.buffers[batch.header.writer].settle(batch.header, failure)
        if not failure:
            self._recent.append((now, batch))
            self._recent_bytes += batch.cost

    def _worth_retrying(self, failure: m.Failure) -> bool:
        if failure.code != "gap":
            return failure.code in ("busy", "full", "internal", "damaged")
        if self._resent or self._gaps >= _GAP_TRIES:
            return False
        # Either the monitor lost its last draws, or a parent process has yet to deliver its own.
        self._gaps += 1
        latest = {batch.header.chain: batch.header.writer for _, batch in self._recent}
        while self._recent:
            _, batch = self._recent.pop()
            if latest[batch.header.chain] == batch.header.writer:  # or it would displace that one
                self.outbox.keep_in_memory(batch, 0)
                self._resent += 1
        self._recent_bytes = 0
        return True

    def _rewind(self, retry_at: float) -> None:
        self._in_flight.clear()
        self._flight_bytes, self._retry_at = 0, retry_at
