"""One pipe from start to end: rows in, the stop line out, and the verdict."""

import contextlib
import os
import select
import signal
import sys
import time
import warnings

from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.errors import InputError
from streamdiag.piping.feed import Feed
from streamdiag.piping.joining import SIBLING_SECONDS, Plan, join
from streamdiag.piping.rows import RowReader, split_names
from streamdiag.text import printable
from streamdiag.wire.verdict import Verdict

_STDIN, _STDOUT = 0, 1
_CHUNK_BYTES = 1 << 20
_LISTEN_SECONDS = 0.05
# A sampler has this long to end by itself, or this many of its longest pauses between rows.
_GRACE_SECONDS, _GRACE_PAUSES = 2.0, 3
_FADING = 0.99  # a pause long ago says little of the next


def run_pipe(
    plan: Plan, names: str | None, warmup: int, monitor: MonitorArgument
) -> Verdict | None:
    if not (sys.stdin and sys.stdout):  # a socket would take the closed descriptor's number
        raise InputError("Standard input or output is closed. Use /dev/null for one not needed.")
    if plan.chain is not None and plan.chain >= plan.chains:
        raise InputError(
            f"There is no chain {plan.chain} with --chains {plan.chains}. Number the chains "
            "from 0, and give every pipe their count as --chains."
        )
    reader = RowReader(None if names is None else split_names(names))
    observer = Observer(monitor)
    observer.runs()  # a wrong connection file fails now, and not at the first rows
    warnings.showwarning = lambda message, *_, **__: _say(str(message))
    session = _Session(observer, plan, reader, warmup)
    feed = session.relay()
    verdict = _verdict(observer, feed, plan.sequential)
    if verdict:
        print(verdict, file=sys.stderr)
    else:
        _say(f"No verdict until the other chains have run. See `streamdiag wait {feed.run.id}`.")
    return verdict


class _Session:
    def __init__(self, observer: Observer, plan: Plan, reader: RowReader, warmup: int) -> None:
        self._observer, self._plan, self._reader, self._warmup = observer, plan, reader, warmup
        self._feed: Feed | None = None
        self._heard: float | None = None
        self._longest_pause = 0.0
        self._ended = False
        self._signal = 0

    def relay(self) -> Feed:
        """Send rows until they end or there are enough, and close the chains.

        After an error or SIGTERM, the rows are delivered at exit and the chains stay open, to be
        rejoined with --start.
        """
        try:
            self._take_rows()
        finally:
            with contextlib.suppress(OSError):  # the sampler may be gone, or may never read
                os.write(_STDOUT, b"stop\n")
            for note in self._reader.notes():
                _say(note)
            self._let_sampler_end()
        if self._feed and self._signal == signal.SIGINT:
            self._feed.run.stop()
        elif self._signal:
            sys.exit(128 + self._signal)
        if not self._feed:
            raise InputError(
                "No row of numbers came on standard input. Print one draw a line, and check "
                "that the sampler started."
            )
        self._feed.close()
        return self._feed

    def _take_rows(self) -> None:
        """Signals are noted and not raised, so that no row is lost."""
        before = {
            number: signal.signal(number, lambda caught, _: setattr(self, "_signal", caught))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            last = False
            while not (last or self._ended or (self._feed and self._feed.should_stop())):
                last = bool(self._signal)  # one more read takes what was printed before it
                if (data := self._read()) is not None:
                    for block in self._reader.read(data):
                        self._feed = self._feed or self._join()
                        self._feed.add(block)
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _read(self) -> bytes | None:
        """None if nothing comes for a moment."""
        if not select.select([_STDIN], [], [], _LISTEN_SECONDS)[0]:
            return None
        now = time.monotonic()
        if self._feed and self._heard:
            self._longest_pause = max(_FADING * self._longest_pause, now - self._heard)
        self._heard = now if self._feed else None
        data = os.read(_STDIN, _CHUNK_BYTES)
        self._ended = not data
        return data

    def _join(self) -> Feed:
        plan = self._plan
        if plan.chains > 1 and plan.chain is None and not self._reader.labels_chains:
            raise InputError(
                f"The run has {plan.chains} chains. Say which one this pipe carries with --chain, "
                "or print a column named chain."
            )
        assert self._reader.names
        return Feed(join(self._observer, plan, self._reader.names), plan, self._warmup)

    def _let_sampler_end(self) -> None:
        """Leaving at once would kill, by SIGPIPE, a sampler that is about to read the stop."""
        deadline = time.monotonic() + max(_GRACE_SECONDS, _GRACE_PAUSES * self._longest_pause)
        while not (self._ended or self._signal) and time.monotonic() < deadline:
            self._read()


def _verdict(observer: Observer, feed: Feed, sequential: bool) -> Verdict | None:
    """Wait for the other chains while they run; those yet to start may be waiting for this one."""
    patience = time.monotonic() + 2 * SIBLING_SECONDS * (not sequential)
    while not (status := observer.status(feed.run.id)).verdict:
        idle = any(chain.phase in ("waiting", "silent") for chain in status.chains)
        if idle and time.monotonic() > patience:
            return None
        with contextlib.suppress(TimeoutError):
            return feed.run.wait(timeout=1)
    return status.verdict


def _say(text: str) -> None:
    print(f"streamdiag: {printable(text)}", file=sys.stderr)
