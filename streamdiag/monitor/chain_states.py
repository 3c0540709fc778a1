"""What each chain has sent, who writes it, and whether it has gone quiet."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from streamdiag.model.events import ChainClosed, ChainStarted, Event, Trouble
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import duration, plural
from streamdiag.store.folder import ChainFiles, Journal
from streamdiag.wire.messages import Push, Refusal

_RATE_SECONDS, _RATE_DRAWS = 10.0, 10  # the least that a speed is measured over
_LONGER_THAN_USUAL = 5  # times the chain's longest pause so far
_SOONER_WHEN_AHEAD = 0.2  # of the patience, once another chain has the draws for a verdict


@dataclass
class ChainState:
    draws: int
    warmup: int
    last_grew: float  # or when the run was loaded
    closed: bool = False
    writer: str | None = None
    displaced: set[str] = field(default_factory=set)
    longest_pause: float = 0.0
    _marks: list[tuple[float, int]] = field(default_factory=list)

    @property
    def total(self) -> int:
        return self.draws + self.warmup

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


class ChainStates:
    """Stores every draw once, in order, however often and by whomever it is sent."""

    def __init__(self, chains: int, files: ChainFiles, journal: Journal, now: float) -> None:
        self.chains = [
            ChainState(files.length(chain, False), files.length(chain, True), now)
            for chain in range(chains)
        ]
        self._closed_at: dict[int, int] = {}
        self.cap: int | None = None  # the length of the shortest closed chain
        self._files = files
        self._journal = journal
        for event in journal.events:
            if isinstance(event, ChainClosed) and event.chain < chains:
                self._close(event.chain, event.draws)

    def counts(self) -> list[int]:
        return [state.draws for state in self.chains]

    def record(self, push: Push, payload: memoryview, now: float) -> None:
        """Store a batch. A refused one may be stored in part, which its repeat then overlaps."""
        each = push.rows * self._files.row_bytes
        if push.chain + push.chains > len(self.chains):
            last = len(self.chains) - 1
            raise Refusal("invalid", f"This run has chains 0 to {last}. Send to one of those.")
        if len(payload) != push.chains * each:
            raise Refusal(
                "invalid",
                f"The batch has {len(payload):,} bytes, but its header means {push.chains * each:,}"
                ". Send one little-endian float64 for each column of each row.",
            )
        events: list[Event] = []
        try:
            for place in range(push.chains):
                rows = payload[place * each : (place + 1) * each]
                self._record_chain(push.chain + place, push, rows, now, events)
        finally:
            if events:
                self._journal.add(events)

    def _record_chain(
        self, chain: int, push: Push, rows: memoryview, now: float, events: list[Event]
    ) -> None:
        state = self.chains[chain]
        stored = state.stored(push.warmup)
        if push.start > stored:
            held = plural(stored, "warm-up draw" if push.warmup else "draw")
            raise Refusal(
                "gap",
                f"Chain {chain} has {held} stored, so it cannot go on from draw {push.start:,}. "
                f"Go on from draw {stored:,} or earlier.",
            )
        if state.writer not in (None, push.writer):
            if push.close and not push.rows:
                return  # a handle that was passed on; the chain is no longer its to close
            self._check_takeover(chain, push)
        repeated = min(push.rows, stored - push.start)
        if repeated:
            self._check_repeat(chain, push, rows[: repeated * self._files.row_bytes], repeated)
        if state.writer not in (None, push.writer):
            state.displaced.add(state.writer)
        state.writer = push.writer
        if fresh := push.rows - repeated:
            self._check_open(chain, push, stored + fresh)
            self._files.append(chain, push.warmup, stored, rows[repeated * self._files.row_bytes :])
            if not state.total:
                events.append(chain_started(chain))
            state.grow(fresh, push.warmup, now)
        if push.close and not state.closed:
            self._close(chain, state.draws)
            message = f"Chain {chain} closed with {state.draws:,} draws."
            events.append(ChainClosed(chain=chain, draws=state.draws, message=message))

    def _close(self, chain: int, draws: int) -> None:
        self.chains[chain].closed = True
        self._closed_at[chain] = draws
        self.cap = draws if self.cap is None else min(self.cap, draws)

    def _check_takeover(self, chain: int, push: Push) -> None:
        state = self.chains[chain]
        if push.writer in state.displaced or not push.resume:
            raise Refusal(
                "conflict",
                f"Chain {chain} has another writer. Give each sampler its own chain; to rejoin "
                f"after a restart, state the draw: run.chain({chain}, start={state.draws}).",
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


def _hint(spec: RunSpec) -> str:
    """What to do about a chain that has not started."""
    if spec.sequential:
        return "Check its sampler."
    setting = spec.setting("sequential", True)
    if spec.interface == "command":
        return f"If the chains run one after another, start them together, or pipe with {setting}."
    return f"If the chains run one after another, start the run with {setting}."


class QuietChains:
    """Chains that never start or that go quiet. These troubles depend on the clock."""

    def __init__(self, spec: RunSpec, chains: list[ChainState], patience: float) -> None:
        self.troubles: dict[int, Trouble] = {}
        self._spec, self._chains, self._patience = spec, chains, patience
        self._first_draw: float | None = None

    @property
    def notice(self) -> str | None:
        """Words for the samplers that are running, which will otherwise run for ever."""
        absent = (t.message for t in self.troubles.values() if t.kind == "never_started")
        return next(absent, None)

    def check(self, now: float, limit: int | None) -> list[Trouble]:
        """Bring `troubles` up to date, and return the new ones."""
        before, self.troubles = self.troubles, dict(self._find(now, limit))
        return [trouble for chain, trouble in self.troubles.items() if chain not in before]

    def _find(self, now: float, limit: int | None) -> Iterator[tuple[int, Trouble]]:
        overdue = self._start_is_overdue(now, limit)
        hint = _hint(self._spec)
        for chain, state in enumerate(self._chains):
            if state.finished(limit):
                continue
            pause, usual = now - state.last_grew, _LONGER_THAN_USUAL * state.longest_pause
            if overdue and not state.total:
                text = f"Chain {chain} has not started, and no verdict can come without it. {hint}"
                yield chain, Trouble(kind="never_started", chain=chain, draws=0, message=text)
            elif state.total and pause > max(self._patience, usual):
                text = f"Chain {chain} has been silent for {duration(pause)}. Check its sampler."
                yield chain, Trouble(kind="silent", chain=chain, draws=state.total, message=text)

    def _start_is_overdue(self, now: float, limit: int | None) -> bool:
        started = [state for state in self._chains if state.total]
        if not started:
            return False
        if self._spec.sequential:  # a later chain is only due once the earlier ones have finished
            waited = now - max(state.last_grew for state in started)
            return waited > self._patience and all(state.finished(limit) for state in started)
        if self._first_draw is None:
            self._first_draw = now
        ahead = max(state.draws for state in started) >= self._spec.rule.min_draws
        return now - self._first_draw > self._patience * (_SOONER_WHEN_AHEAD if ahead else 1)
