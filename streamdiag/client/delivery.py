"""Gets batches to the monitor exactly once, without ever waiting. The caller holds the lock."""

import contextlib
from collections import deque
from collections.abc import Callable
from itertools import count, islice
from typing import cast

import zmq

from streamdiag.client.locator import Locator, Socket
from streamdiag.client.outbox import Batch, Outbox
from streamdiag.wire import messages as m

_WINDOW_BYTES, _WINDOW_BATCHES = 8 << 20, 256
_PING_SECONDS = 2.0
_SHORTEST_PATIENCE, _LONGEST_PATIENCE = 1.0, 8.0
_GAP_TRIES = 10
_READABLE = int(zmq.POLLIN)  # an enum's & is slow
# What a monitor acknowledged but had not synced is gone if its machine loses power.
_KEEP_SECONDS, _KEEP_BYTES = 15.0, 16 << 20


class Delivery:
    def __init__(
        self,
        locator: Locator,
        run: str,
        obey: Callable[[m.Ack], None],
        settle: Callable[[m.Push, m.Failure | None], None],
    ) -> None:
        """`settle` hears once of each batch: that it is stored, or why it never will be."""
        self.outbox = Outbox()
        self.unanswered = False  # whether the monitor may need starting again
        self.obstacle = "the monitor does not answer"
        self._locator, self._run, self._obey, self._settle = locator, run, obey, settle
        self._socket: Socket | None = None
        self._ids = count(1)
        self._flying: deque[int] = deque()  # ids of the first batches of the outbox
        self._flying_bytes = 0
        self._recent: deque[tuple[float, Batch]] = deque()
        self._recent_bytes = self._resent = self._gaps = 0
        self._patience = _SHORTEST_PATIENCE
        self._asked: float | None = None  # since when a reply has been owed
        self._sent = self._resume_at = 0.0

    @property
    def backlogged(self) -> bool:
        """Whether a monitor that is taking batches has more to take."""
        return 0 < len(self._flying) < len(self.outbox.held) and not self.unanswered

    def pump(self, now: float, *, ping: bool) -> None:
        """With `ping`, keep asking after the run, so that a stop is heard across a restart."""
        while self._socket and cast(int, self._socket.get(zmq.EVENTS)) & _READABLE:
            self._take(m.decode_reply(self._socket.recv()), now)
        if self._asked is not None and now - self._asked > self._patience:
            self._patience = min(2 * self._patience, _LONGEST_PATIENCE)
            self.unanswered, self.obstacle = True, "the monitor does not answer"
            self.close()
        if now >= self._resume_at:
            for batch in list(islice(self.outbox.held, len(self._flying), _WINDOW_BATCHES)):
                if self._flying_bytes > _WINDOW_BYTES or not self._send_batch(batch, now):
                    break
        if ping and now - self._sent > _PING_SECONDS and not self._flying:
            self._send([m.encode(m.Ping(run=self._run))], now)
        elif not (ping or self.outbox.held) and now - self._sent > _PING_SECONDS:
            self.unanswered = False
            self.close()

    def close(self) -> None:
        """Drop the socket and whatever it has queued; the next `pump` sends all that again."""
        if self._socket:
            self._socket.close()
        self._socket, self._asked, self._sent = None, None, 0.0
        self._rewind(0.0)

    def _send_batch(self, batch: Batch, now: float) -> bool:
        header = batch.header.model_copy(update={"id": next(self._ids)})
        if sent := self._send([m.encode(header), batch.payload], now):
            self._flying.append(header.id)
            self._flying_bytes += batch.cost
        return sent

    def _send(self, frames: list[bytes], now: float) -> bool:
        self._asked = now if self._asked is None else self._asked
        with contextlib.suppress(zmq.ZMQError):
            if self._socket is None:
                self._socket = self._locator.socket()
                self._socket.connect(self._locator.info.address)
            self._socket.send_multipart(frames, zmq.NOBLOCK, copy=False)
            self._sent = now
            return True
        return False

    def _take(self, reply: m.Reply, now: float) -> None:
        self.unanswered = False
        if isinstance(reply, m.Ack):
            self._obey(reply)
        elif isinstance(reply, m.Failure) and reply.code == "unknown_run":
            self._obey(m.Ack(stop=True))
        if self._flying and reply.id == self._flying[0]:
            self._take_for_oldest(reply, now)
        elif self._flying and reply.id > self._flying[0]:
            self._rewind(now)  # an earlier batch or its reply went missing
        elif self._flying:
            return
        self._asked = now if self._flying else None

    def _take_for_oldest(self, reply: m.Reply, now: float) -> None:
        failure = reply if isinstance(reply, m.Failure) else None
        if failure and self._worth_retrying(failure):
            self.obstacle = failure.message
            self._rewind(now + 0.5)
            return
        self._flying.popleft()
        batch = self.outbox.pop()
        self._flying_bytes -= batch.cost
        self._patience = max(_SHORTEST_PATIENCE, 0.99 * self._patience)
        if self._resent:
            self._resent -= 1
        else:
            self._gaps *= bool(failure)
            self._settle(batch.header, failure)
        if not failure:
            self._remember(batch, now)

    def _worth_retrying(self, failure: m.Failure) -> bool:
        if failure.code != "gap":
            return failure.code in ("busy", "full", "internal", "damaged")
        if self._resent or self._gaps >= _GAP_TRIES:
            return False
        # Either the monitor lost its last draws, or a parent process has yet to deliver its own.
        self._gaps += 1
        self.outbox.put_back([batch for _, batch in self._recent])
        self._resent, self._recent_bytes = len(self._recent), 0
        self._recent.clear()
        return True

    def _remember(self, batch: Batch, now: float) -> None:
        self._recent.append((now, batch))
        self._recent_bytes += batch.cost
        while self._recent and (
            self._recent_bytes > _KEEP_BYTES or now - self._recent[0][0] > _KEEP_SECONDS
        ):
            self._recent_bytes -= self._recent.popleft()[1].cost

    def _rewind(self, resume_at: float) -> None:
        self._flying.clear()
        self._flying_bytes, self._resume_at = 0, resume_at
