"""Which samplers are there, and which chains are missing. All of this depends on the clock.

A sampler is there while its socket is connected. ZeroMQ keeps that up on a thread of its own, so a
sampler that is busy or suspended is still there, however long it sends nothing.
"""

from collections.abc import Callable, Iterator, Sequence

from streamdiag.model.events import Trouble
from streamdiag.model.record import Record
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import duration
from streamdiag.monitor.chain_states import ChainState
from streamdiag.monitor.sockets import Listener, Peer
from streamdiag.wire.messages import Ack, Push

_PROBE_SECONDS = 3.0  # longer than a client waits between its pings
_LEAST_ABSENCE = 2.0  # seconds; a client that replaces its socket is away for less
_LONGER_THAN_USUAL = 5  # times the longest pause so far, or what other chains took to start
_FEW_DRAWS = 10  # which tell little of a chain's pace
# These multiply `silent_after`.
_WITH_FEW_DRAWS = 20
_LONGEST_START = 20
_SOONER_WHEN_ALONE = 0.2  # once the only chain so far has the draws for a verdict


class SavedSamplers(Record):
    """What a restarted monitor needs to find the samplers again."""

    chains: dict[str, list[int]] = {}  # by routing id, in hex  # noqa: RUF012
    handed_on: tuple[int, ...] = ()
    nameless: bool = False  # whether some sampler has no routing id of its own
    longest_pause: float = 0.0


class Samplers:
    """The sockets that have pushed to a run or pinged it, for as long as they stay connected."""

    def __init__(
        self,
        chains: list[ChainState],
        listeners: Sequence[Listener],
        saved: SavedSamplers,
        silent_after: float,
        since: float,
    ) -> None:
        """No sampler is known to have been there after `since`."""
        self.heard: dict[Peer, float] = {}  # when each was last known to be connected
        self.seen = False  # whether any has been, since the run was loaded
        self.changed = False  # whether there is something new to save
        self.silent_after = max(silent_after, _LEAST_ABSENCE)
        self._chains, self._listeners = chains, listeners
        self._probe_seconds = min(_PROBE_SECONDS, self.silent_after / 4)
        self._searched_at = -_PROBE_SECONDS
        # A busy sampler with no routing id cannot be found again until its next push.
        self._present_at = since + (
            _LONGER_THAN_USUAL * saved.longest_pause if saved.nameless else 0
        )
        self._writers = set(map(bytes.fromhex, saved.chains))  # the routing ids that have pushed
        for identity, written in saved.chains.items():
            for chain in written:
                chains[chain].sampler = bytes.fromhex(identity)
        for chain in saved.handed_on:
            chains[chain].handed_on = True
        for state in chains:
            state.longest_pause = saved.longest_pause

    def saved(self) -> SavedSamplers:
        self.changed = False
        chains: dict[str, list[int]] = {identity.hex(): [] for identity in self._writers}
        for chain, state in enumerate(self._chains):
            if state.sampler:
                chains[state.sampler.hex()].append(chain)
        return SavedSamplers(
            chains=chains,
            handed_on=tuple(chain for chain, state in enumerate(self._chains) if state.handed_on),
            nameless=any(state.total and not state.sampler for state in self._chains),
            longest_pause=max(state.longest_pause for state in self._chains),
        )

    def note(self, peer: Peer, now: float) -> None:
        self.changed |= peer not in self.heard
        self.heard[peer], self.seen = now, True

    def note_push(self, peer: Peer, push: Push, now: float) -> None:
        identity, self._present_at = peer.identity if peer.is_named else None, now
        self.changed |= push.handed_on
        for state in self._chains[push.chain : push.chain + push.chains]:
            if state.writer == push.writer and state.sampler != identity:
                state.sampler, self.changed = identity, True
        if identity:
            self._writers.add(identity)

    def tell(self, orders: Ack) -> None:
        """Send orders to all, which also shows who has gone."""
        self.heard = {peer: at for peer, at in self.heard.items() if peer.send(orders)}

    def probe(self, orders: Callable[[], Ack], limit: int | None, now: float) -> None:
        """Learn whether the quiet ones are connected, and whether any that was missing is back."""
        for peer in [peer for peer, at in self.heard.items() if now - at >= self._probe_seconds]:
            if peer.send(orders()):
                self.heard[peer] = now
            else:
                del self.heard[peer]
        if now - self._searched_at >= self._probe_seconds:
            self._searched_at = now
            for identity in set(self._of_unfinished_chains(limit)) - self.connected():
                for peer in (Peer(listener, identity) for listener in self._listeners):
                    if peer.send(orders()):
                        self.note(peer, now)
        if self.present(limit):
            self._present_at = now

    def connected(self) -> set[bytes]:
        return {peer.identity for peer in self.heard}

    def present(self, limit: int | None) -> bool:
        """Whether one is connected that may yet push, and has not handed all its chains on."""
        connected = self.connected()
        return bool(
            connected - self._writers or not connected.isdisjoint(self._of_unfinished_chains(limit))
        )

    def all_gone(self, now: float) -> bool:
        return now - self._present_at > self.silent_after

    def note_suspension(self, seconds: float) -> None:
        self._present_at += seconds

    def _of_unfinished_chains(self, limit: int | None) -> Iterator[bytes]:
        unfinished = (
            state for state in self._chains if not (state.finished(limit) or state.failure)
        )
        return (state.sampler for state in unfinished if state.sampler)


class MissingChains:
    """Chains that never start, go quiet, or die."""

    def __init__(
        self,
        spec: RunSpec,
        chains: list[ChainState],
        samplers: Samplers,
        silent_after: float,
        started_at: float,
    ) -> None:
        """`started_at` is when the run started, by the monotonic clock."""
        self.troubles: dict[int, Trouble] = {}
        self.deadlines: dict[int, float] = {}  # when each dead chain ends the run
        self._spec, self._chains, self._samplers, self._silent_after = (
            spec,
            chains,
            samplers,
            silent_after,
        )
        self._started_at = self._resumed_at = started_at
        self._gone_since: dict[int, float] = {}
        self._may_return_late: set[bytes | None] = set()
        self.note_failures()

    @property
    def notice(self) -> str | None:
        """A warning for the samplers that are running, which will otherwise run for ever."""
        if self.deadlines:
            chain = next(iter(self.deadlines))
            within = duration(self._spec.rejoin_within)
            return f"{self.troubles[chain].message} The run ends unless it rejoins within {within}."
        absent = (t.message for t in self.troubles.values() if t.kind == "never_started")
        return next(absent, None)

    def note_failures(self) -> None:
        """Take in at once that a chain has failed, or has come back from that."""
        for chain, state in enumerate(self._chains):
            if state.failure:
                self.troubles[chain] = state.failure
                self.deadlines[chain] = state.failed_at + self._spec.rejoin_within
            elif chain in self.deadlines:
                del self.deadlines[chain], self.troubles[chain]

    def set_spec(self, spec: RunSpec) -> None:
        """The rule has changed."""
        self._spec = spec

    def allow_late_return(self) -> None:
        """Samplers that all went may come back one by one, and should not end the run for that."""
        self._may_return_late = {state.sampler for state in self._chains}

    def note_suspension(self, seconds: float, now: float) -> None:
        """The monitor was suspended, and its samplers may have been too."""
        self._resumed_at = now
        self._gone_since = {chain: at + seconds for chain, at in self._gone_since.items()}
        for state in self._chains:
            state.failed_at += seconds

    def check(self, now: float, limit: int | None) -> list[Trouble]:
        """Bring `troubles` and `deadlines` up to date, and return the new troubles."""
        before, self.deadlines = self.troubles, {}
        self.troubles = dict(self._find(now, limit))
        new = (trouble for chain, trouble in self.troubles.items() if chain not in before)
        return [trouble for trouble in new if trouble.kind != "chain_failed"]  # logged on arrival

    def _find(self, now: float, limit: int | None) -> Iterator[tuple[int, Trouble]]:
        overdue, connected = self._start_is_overdue(now, limit), self._samplers.connected()
        self._may_return_late -= connected
        gone_since, self._gone_since = self._gone_since, {}
        lengths = [state.draws for state in self._chains]
        # Other samplers go on, but the draws that all chains have can no longer grow past this.
        stalled_at = (
            min(lengths) if self._samplers.present(limit) and len(set(lengths)) > 1 else None
        )
        for chain, state in enumerate(self._chains):
            if state.finished(limit):
                continue
            if state.failure:
                self.deadlines[chain] = state.failed_at + self._spec.rejoin_within
                yield chain, state.failure
                continue
            if state.sampler and state.sampler not in connected and not state.handed_on:
                self._gone_since[chain] = gone_since.get(chain, now)
            pause = now - max(state.last_grew, self._resumed_at)
            if now - (since := self._gone_since.get(chain, now)) > self._samplers.silent_after:
                if state.draws == stalled_at and state.sampler not in self._may_return_late:
                    self.deadlines[chain] = since + self._spec.rejoin_within
                text = f"Chain {chain}'s sampler has gone, after {state.draws:,} draws."
                yield chain, Trouble(kind="silent", chain=chain, draws=state.total, message=text)
            elif overdue and not state.total:
                text = f"Chain {chain} has not started, and no verdict can come without it."
                text += f" {_hint(self._spec)}"
                yield chain, Trouble(kind="never_started", chain=chain, draws=0, message=text)
            elif state.total and pause > self._longest_expected_pause(state):
                text = f"Chain {chain} has been silent for {duration(pause)}. Check its sampler."
                yield chain, Trouble(kind="silent", chain=chain, draws=state.total, message=text)

    def _longest_expected_pause(self, state: ChainState) -> float:
        usual = _LONGER_THAN_USUAL * state.longest_pause
        if state.total < _FEW_DRAWS and self._samplers.heard:
            usual = max(usual, _WITH_FEW_DRAWS * self._silent_after)
        if state.began == state.last_grew:  # its first batch may have taken all the time until then
            usual = max(usual, self._time_to_start(state.last_grew))
        return max(self._silent_after, usual)

    def _start_is_overdue(self, now: float, limit: int | None) -> bool:
        started = [state for state in self._chains if state.total]
        if len(started) in (0, len(self._chains)):
            return False
        if self._spec.sequential:  # a later chain is only due once the earlier ones have finished
            waited = now - max(self._resumed_at, *(state.last_grew for state in started))
            return waited > self._silent_after and all(state.finished(limit) for state in started)
        latest = max(state.began or state.loaded_at for state in started)
        is_alone = len(started) == 1 and started[0].draws >= self._spec.rule.min_draws
        least = self._silent_after * (_SOONER_WHEN_ALONE if is_alone else 1)
        return now - max(latest, self._resumed_at) > max(least, self._time_to_start(latest))

    def _time_to_start(self, began: float) -> float:
        """The wait that a chain is allowed, if another took until `began` for its first draw."""
        return min(
            _LONGER_THAN_USUAL * (began - self._started_at), _LONGEST_START * self._silent_after
        )


def _hint(spec: RunSpec) -> str:
    """What to do about a chain that has not started."""
    if spec.sequential:
        return "Check its sampler."
    setting = spec.setting("sequential", True)
    if spec.interface == "command":
        return f"If the chains run one after another, start them together, or pipe with {setting}."
    return f"If the chains run one after another, start the run with {setting}."
