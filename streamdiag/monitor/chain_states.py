"""What each chain has sent and who writes it: every draw is stored once, in order."""

from dataclasses import dataclass, field

from streamdiag.model.events import ChainClosed, ChainStarted, Event
from streamdiag.model.text import plural
from streamdiag.store.chains import ChainFiles
from streamdiag.store.journal import Journal
from streamdiag.wire.messages import Push, Refusal

_RATE_SECONDS, _RATE_DRAWS = 10.0, 10  # the least that a speed is measured over


@dataclass
class ChainState:
    draws: int
    warmup: int
    heard: float  # when it last grew, or when the run was loaded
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
        if not self._marks or self.heard <= self._marks[0][0]:
            return None
        then, total = self._marks[0]
        return (self.total - total) / (self.heard - then)

    def grow(self, rows: int, warmup: bool, now: float) -> None:
        if self._marks:
            self.longest_pause = max(self.longest_pause, now - self.heard)
        self.heard = now
        self.warmup += rows * warmup
        self.draws += rows * (not warmup)
        then, total = self._marks[-1] if self._marks else (-_RATE_SECONDS, -_RATE_DRAWS)
        if now - then >= _RATE_SECONDS and self.total - total >= _RATE_DRAWS:
            self._marks = [*self._marks[-1:], (now, self.total)]


def chain_started(chain: int) -> ChainStarted:
    return ChainStarted(chain=chain, message=f"Chain {chain} started.")


class ChainStates:
    def __init__(self, chains: int, files: ChainFiles, journal: Journal, now: float) -> None:
        self.accounts = [
            ChainState(files.length(chain, False), files.length(chain, True), now)
            for chain in range(chains)
        ]
        self.closed: dict[int, int] = {}
        self.cap: int | None = None  # the length of the shortest closed chain
        self._files = files
        self._journal = journal
        for event in journal.events:
            if isinstance(event, ChainClosed) and event.chain < chains:
                self._close(event.chain, event.draws)

    def counts(self) -> list[int]:
        return [account.draws for account in self.accounts]

    def record(self, push: Push, payload: memoryview, now: float) -> None:
        """Store a batch. A refused one may be stored in part, which its repeat then overlaps."""
        each = push.rows * self._files.row_bytes
        if push.chain + push.chains > len(self.accounts):
            last = len(self.accounts) - 1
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
        account = self.accounts[chain]
        stored = account.warmup if push.warmup else account.draws
        if push.start > stored:
            held = plural(stored, "warm-up draw" if push.warmup else "draw")
            raise Refusal(
                "gap",
                f"Chain {chain} has {held} stored, so it cannot go on from draw {push.start:,}. "
                f"Go on from draw {stored:,} or earlier.",
            )
        if account.writer not in (None, push.writer):
            if push.close and not push.rows:
                return  # a handle that was passed on; the chain is no longer its to close
            self._check_takeover(chain, push)
        repeated = min(push.rows, stored - push.start)
        if repeated:
            self._check_repeat(chain, push, rows[: repeated * self._files.row_bytes], repeated)
        if account.writer not in (None, push.writer):
            account.displaced.add(account.writer)
        account.writer = push.writer
        if fresh := push.rows - repeated:
            self._check_open(chain, push, stored + fresh)
            self._files.append(chain, push.warmup, stored, rows[repeated * self._files.row_bytes :])
            if not account.total:
                events.append(chain_started(chain))
            account.grow(fresh, push.warmup, now)
        if push.close and not account.closed:
            self._close(chain, account.draws)
            message = f"Chain {chain} closed with {account.draws:,} draws."
            events.append(ChainClosed(chain=chain, draws=account.draws, message=message))

    def _close(self, chain: int, draws: int) -> None:
        self.accounts[chain].closed = True
        self.closed[chain] = draws
        self.cap = draws if self.cap is None else min(self.cap, draws)

    def _check_takeover(self, chain: int, push: Push) -> None:
        account = self.accounts[chain]
        if push.writer in account.displaced or not push.resume:
            raise Refusal(
                "conflict",
                f"Chain {chain} has another writer. Give each sampler its own chain; to rejoin "
                f"after a restart, state the draw: run.chain({chain}, start={account.draws}).",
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
        if chain in self.closed and not push.warmup and length > self.closed[chain]:
            raise Refusal(
                "conflict",
                f"Chain {chain} was closed at {self.closed[chain]:,} draws and takes no more. "
                "Start a new run.",
            )
