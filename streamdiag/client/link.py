"""A process's connection to one run, shared by its chains there."""

import contextlib
import math
import shlex
import threading
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from streamdiag.client.delivery import Delivery
from streamdiag.client.locator import Locator
from streamdiag.client.outbox import Batch
from streamdiag.client.requests import error_for
from streamdiag.client.writer import Writer
from streamdiag.model.errors import StreamdiagError, UndeliveredError
from streamdiag.wire import messages as m

_SEND_SECONDS = 0.25  # the longest that a draw waits for company
_CLOSE_SECONDS = 20.0  # without progress
_CLOSE_AGAIN_SECONDS = 1.0  # once that long a wait has already failed


@dataclass
class Ticket:
    """What a chain needs to know of its run, in whichever process it ends up."""

    locator: Locator
    run: str
    columns: int
    first_look: int  # no verdict comes before this many draws
    stop: bool = False
    limit: float = math.inf
    deadline: float = math.inf  # by the wall clock, which means the same in another process

    def obey(self, orders: m.Ack) -> None:
        self.stop |= orders.stop
        if orders.limit is not None:
            self.limit = min(self.limit, orders.limit)
        if orders.seconds_left is not None:
            self.deadline = time.time() + orders.seconds_left


class Link:
    def __init__(self, ticket: Ticket) -> None:
        self.ticket = ticket
        self.lock = threading.RLock()
        self.writers: dict[str, Writer] = {}
        self.warnings: list[str] = []  # for a sampler's thread to raise
        self.delivery = Delivery(ticket.locator, ticket.run, self._obey, self._settle)
        self._drained = self._progressed = 0.0
        self._noticed = self._gave_up = False

    def enqueue(self, writer: Writer, batches: Iterable[Batch]) -> None:
        for batch in batches:
            if writer.refusal or writer.loss:
                continue
            try:
                self.delivery.outbox.add(batch)
                writer.pending += 1
            except OSError as error:
                self._lose(writer, batch.header, f"they cannot be kept on disk ({error.strerror})")

    def tend(self) -> None:
        """Send what is due and take what has come, without waiting."""
        with self.lock:
            if (now := time.monotonic()) - self._drained >= _SEND_SECONDS:
                self._drained = now
                for writer in self.writers.values():
                    self.enqueue(writer, writer.drain())
            try:
                self.delivery.pump(now, ping=not self.ticket.stop)
            except OSError as error:  # the spilled batches cannot be read back
                for writer in self.writers.values():
                    writer.pending = 0
                    self._lose(writer, None, f"their file cannot be read ({error.strerror})")

    def seek_monitor(self) -> None:
        """Look again for a monitor that has gone quiet. This may block, so `push` never does it."""
        if self.delivery.unanswered:
            with contextlib.suppress(OSError, StreamdiagError):
                self.ticket.locator.refresh()
                self.ticket.locator.revive()

    def flush(self, writers: Sequence[Writer], *, close: bool = False) -> None:
        """Return once the monitor has stored all that these writers were given."""
        with self.lock:
            for writer in writers:
                self.enqueue(writer, writer.drain())
                if close and not writer.closed:
                    self.enqueue(writer, [writer.farewell()])
                if close:
                    writer.closed, writer.room = True, 0
        began = time.monotonic()
        while any(writer.pending for writer in writers):
            waited = time.monotonic() - max(began, self._progressed)
            if waited > (_CLOSE_AGAIN_SECONDS if self._gave_up else _CLOSE_SECONDS):
                raise self._undelivered(writers)
            self.tend()
            self.seek_monitor()
            time.sleep(min(0.02, 0.0002 + waited / 10))
        for writer in writers:
            if writer.refusal or writer.loss:
                writer.told = True
                raise writer.refusal or UndeliveredError(writer.loss)

    def _obey(self, orders: m.Ack) -> None:
        self.ticket.obey(orders)
        if orders.notice and not self._noticed:
            self._noticed = True
            self.warnings.append(orders.notice)

    def _settle(self, header: m.Push, failure: m.Failure | None) -> None:
        self._progressed, self._gave_up = time.monotonic(), False
        if not (writer := self.writers.get(header.writer)):
            return
        writer.pending = max(0, writer.pending - 1)
        if failure and failure.code == "unknown_run" and not header.rows:
            return  # closing a chain of a deleted run loses nothing
        if failure and failure.code in ("gap", "unknown_run"):
            self._lose(writer, header, failure.message.rstrip("."))
        elif failure:
            writer.refusal, writer.room = writer.refusal or error_for(failure), 0

    def _lose(self, writer: Writer, first: m.Push | None, cause: str) -> None:
        if not (writer.loss or writer.refusal):
            which = f"{'warm-up ' * first.warmup}draws from {first.start} on" if first else "draws"
            writer.loss = f"{writer.label}: {which} are not recorded: {cause}."
            self.warnings.append(f"{writer.loss} Sampling goes on.")

    def _undelivered(self, writers: Sequence[Writer]) -> UndeliveredError:
        with self.lock:
            self._gave_up = True
            outbox, cause = self.delivery.outbox, self.delivery.obstacle.rstrip(".")
            try:
                command = ["streamdiag", "deliver", str(outbox.save())]
            except OSError as error:
                starts = [f"draws from {batch.header.start} on" for batch in outbox.held]
                return UndeliveredError(
                    f"{writers[0].label}: {(starts or ['some draws'])[0]} are lost: {cause}, and "
                    f"they cannot be kept on disk ({error.strerror})."
                )
        if self.ticket.locator.file:
            command += ["--monitor", str(self.ticket.locator.file)]
        losses = "".join(f" {writer.loss}" for writer in writers if writer.loss)
        return UndeliveredError(
            f"Some draws are not delivered: {cause}.{losses} The unsent draws are kept in "
            f"{command[2]}. Once the monitor is back, run: {shlex.join(command)}"
        )
