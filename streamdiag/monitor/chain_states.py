"""What each chain has sent, who writes it, and whether its sampler has reported an error."""

import time
from dataclasses import dataclass, field

from streamdiag.model.events import (
    ChainClosed,
    ChainStarted,
    ChainStopped,
    Event,
    Rejoined,
    Trouble,
)
from streamdiag.model.text import plural, printable
from streamdiag.store.folder import ChainFiles, Journal
from streamdiag.wire.messages import Push, Refusal

_RATE_SECONDS, _RATE_DRAWS = 10.0, 10  # the least that a speed is measured over


@dataclass
class ChainState:
    draws: int
    warmup: int
    last_grew: float  # or when the run was loaded
    loaded_at: float = 0.0
    held: int = 0  # of its draws, those that came from an earlier run
    began: float | None = None  # when its first draws came, if that was since the run was loaded
    closed: bool = False
    writer: str | None = None
    sampler: bytes | None = None  # the routing id of that writer's sockets, if it chose one
    may_keep_old_limit: bool = False  # whether that writer is from before a limit could rise
    handed_on: bool = False  # whether that writer may leave the chain to a copy
    failure: Trouble | None = None  # the error that its sampler reported, until it rejoins
    failed_at: float = 0.0
    displaced: set[str] = field(default_factory=set)  # the writers that it was taken from
    longest_pause: float = 0.0
    _marks: list[tuple[float, int]] = field(default_factory=list)  # two times, and `total` at each

    @property
    def total(self) -> int:
        """The draws that its samplers have sent, with warm-up."""
        return max(0, self.draws - self.held) + self.warmup

    @property
    def is_past_warmup(self) -> bool:
        return self.draws > self.held

    @property
    def rate(self) -> float | None:
        """Draws a second, of late."""
        if not self._marks or self.last_grew <= self._marks[0][0]:
            return None
        then, total = self._marks[0]
        return (self.total - total) / (self.last_grew - then)

    def stored(self, warmup: bool) -> int:
        return self.warmup if warmup else self.draws

    def finished(self, limit: int | None) -> bool:
        return self.closed or (limit is not None and self.draws >= limit)

    def grow(self, rows: int, warmup: bool, now: float) -> None:
        if self._marks:
            self.longest_pause = max(self.longest_pause, now - self.last_grew)
        if not self.total:
            self.began = now
        self.last_grew = now
        if warmup:
            self.warmup += rows
        else:
            self.draws += rows
        then, total = self._marks[-1] if self._marks else (-_RATE_SECONDS, -_RATE_DRAWS)
        if now - then >= _RATE_SECONDS and self.total - total >= _RATE_DRAWS:
            self._marks = [*self._marks[-1:], (now, self.total)]


def chain_started(chain: int) -> ChainStarted:
    return ChainStarted(chain=chain, message=f"Chain {chain} started.")


def _check_no_gap(chain: int, push: Push, stored: int) -> None:
    if push.start > stored:
        count = plural(stored, "warm-up draw" if push.warmup else "draw")
        raise Refusal(
            "gap",
            f"Chain {chain} has {count} stored, so it cannot go on from draw {push.start:,}. "
            f"Go on from draw {stored:,} or earlier.",
        )


class ChainStates:
    """Stores every draw once, in order, however often and by whomever it is sent."""

    def __init__(
        self, chains: int, files: ChainFiles, journal: Journal, now: float, held: int = 0
    ) -> None:
        self.chains = [
            ChainState(files.length(chain, False), files.length(chain, True), now, now, held)
            for chain in range(chains)
        ]
        self._closed_at: dict[int, int] = {}
        self.cap: int | None = None  # the length of the shortest closed or stopped chain
        self.rows = sum(state.draws + state.warmup for state in self.chains)
        self._reported: set[tuple[str, int, int, bool]] = set()  # errors, which a resend repeats
        self._files = files
        self._journal = journal
        for event in journal.events:
            if (chain := getattr(event, "chain", None)) is None or chain >= chains:
                continue
            state = self.chains[chain]
            if isinstance(event, ChainClosed):
                self._close(event.chain, event.draws)
            elif isinstance(event, ChainStopped):
                self._lower_cap(event.draws)
            elif isinstance(event, Trouble) and event.kind == "chain_failed":
                state.failure, state.failed_at = event, now - max(0, time.time() - event.time)
            elif isinstance(event, Rejoined):
                state.failure = None

    def counts(self) -> list[int]:
        return [state.draws for state in self.chains]

    @property
    def common(self) -> int:
        """The draws after warm-up that every chain has."""
        return min(self.counts())

    def note_stop(self, chain: int, limit: int) -> None:
        """A chain has obeyed this limit, so no other need pass it, whatever the rule now says."""
        if self.cap is None or limit < self.cap:
            self._lower_cap(limit)
            message = f"Chain {chain} stopped at {plural(limit, 'draw')}, so the run ends there."
            self._journal.add([ChainStopped(chain=chain, draws=limit, message=message)])

    def record(self, push: Push, payload: memoryview, now: float) -> bool:
        """Store a batch, and return whether a chain has failed or rejoined.

        A refused one may be stored in part, which its repeat then overlaps.
        """
        chains, each = push.chains_among(len(self.chains)), push.rows * self._files.row_bytes
        if len(payload) != push.chains * each:
            raise Refusal(
                "invalid",
                f"The batch has {len(payload):,} bytes, but its header means {push.chains * each:,}"
                ". Send one little-endian float64 for each column of each row.",
            )
        events: list[Event] = []
        try:
            for place, chain in enumerate(chains):
                rows = payload[place * each : (place + 1) * each]
                self._record_chain(chain, push, rows, now, events)
        finally:
            if events:
                self._journal.add(events)
        return any(isinstance(event, Trouble | Rejoined) for event in events)

    def _record_chain(
        self, chain: int, push: Push, rows: memoryview, now: float, events: list[Event]
    ) -> None:
        state = self.chains[chain]
        if push.stopped_at is not None and not (push.rows or push.close):
            return  # it says nothing of who writes the chain
        stored, is_report = state.stored(push.warmup), bool(push.error or push.handed_on)
        _check_no_gap(chain, push, stored)
        if state.writer not in (None, push.writer):
            if (push.close or is_report) and not push.rows:
                return  # a handle that was passed on; the chain is no longer its to end
            self._check_takeover(chain, push)
        repeated = min(push.rows, stored - push.start)
        if repeated:
            self._check_repeat(chain, push, rows[: repeated * self._files.row_bytes], repeated)
        if push.warmup and push.rows > repeated:
            self._check_warming_up(chain, push)
        if state.writer not in (None, push.writer):
            state.displaced.add(state.writer)
        is_new_writer = state.writer != push.writer and not is_report
        if push.rows or not is_report:  # a sampler that failed before any draw may just be rerun
            state.writer = push.writer
        state.handed_on, state.may_keep_old_limit = push.handed_on, push.release == 1
        if fresh := push.rows - repeated:
            self._check_open(chain, push, stored + fresh)
            self._files.append(chain, push.warmup, stored, rows[repeated * self._files.row_bytes :])
            if not state.total:
                events.append(chain_started(chain))
            state.grow(fresh, push.warmup, now)
            self.rows += fresh
        if state.failure and (fresh or push.close or is_new_writer):
            state.failure = None
            events.append(Rejoined(chain=chain, message=f"Chain {chain} has rejoined."))
        if push.error and chain == push.chain and not (state.closed or self._journal.verdict):
            self._fail(push, now, events)
        if push.close and not state.closed:
            self._close(chain, state.draws)
            message = f"Chain {chain} closed with {state.draws:,} draws."
            events.append(ChainClosed(chain=chain, draws=state.draws, message=message))

    def _fail(self, push: Push, now: float, events: list[Event]) -> None:
        """Chains that share a sampler have one failure, under the first of them."""
        if (report := (push.writer, push.chain, push.start, push.warmup)) in self._reported:
            return
        self._reported.add(report)
        state, error = self.chains[push.chain], printable(push.error or "").rstrip(".")
        message = f"Chain {push.chain} failed after {plural(state.draws, 'draw')}: {error}."
        state.failure = Trouble(
            kind="chain_failed", chain=push.chain, draws=state.draws, message=message
        )
        state.failed_at = now
        events.append(state.failure)

    def _close(self, chain: int, draws: int) -> None:
        self.chains[chain].closed = True
        self._closed_at[chain] = draws
        self._lower_cap(draws)

    def _lower_cap(self, draws: int) -> None:
        self.cap = draws if self.cap is None else min(self.cap, draws)

    def _check_takeover(self, chain: int, push: Push) -> None:
        state = self.chains[chain]
        if push.writer in state.displaced or not push.resume:
            raise Refusal(
                "conflict",
                f"Chain {chain} has another writer. Give each sampler its own chain; to rejoin "
                f"after a restart, state the draw: run.chain({chain}, start={state.draws}).",
            )

    def _check_warming_up(self, chain: int, push: Push) -> None:
        """Verdicts depend on warm-up, so it is complete once a later draw is stored.

        A client of the first release does not wait for its warm-up to be acknowledged, so it may
        have to send some again after later draws have got through.
        """
        state = self.chains[chain]
        may_be_resent = push.release == 1 and state.writer in (None, push.writer)
        if state.is_past_warmup and not may_be_resent:
            raise Refusal(
                "conflict",
                f"Chain {chain} has draws after warm-up, so it takes no more warm-up draws. Send "
                f"those first. A sampler that rejoins and tunes again should leave them out.",
            )

    def _check_repeat(self, chain: int, push: Push, rows: memoryview, count: int) -> None:
        span = push.start, push.start + count
        stored = self._files.read(range(chain, chain + 1), *span, push.warmup).tobytes()
        if stored != (sent := bytes(rows)):
            first = next(at for at in range(len(sent)) if stored[at] != sent[at])
            raise Refusal(
                "conflict",
                f"Draw {push.start + first // self._files.row_bytes:,} of chain {chain} differs "
                "from the one stored. Restore the sampler's random state with its checkpoint, or "
                "go on from the last stored draw.",
            )

    def _check_open(self, chain: int, push: Push, length: int) -> None:
        if chain in self._closed_at and not push.warmup and length > self._closed_at[chain]:
            raise Refusal(
                "conflict",
                f"Chain {chain} was closed at {self._closed_at[chain]:,} draws and takes no more. "
                "Start a new run.",
            )
