"""A run as the monitor holds it. Only `judging` is used off the socket loop."""

import time
from collections.abc import Hashable

from streamdiag.model.events import RunStarted
from streamdiag.model.text import duration, plural, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker, Verdict
from streamdiag.monitor.chain_states import ChainStates, chain_started
from streamdiag.monitor.judging import Ending, Judging
from streamdiag.monitor.silence import Silence
from streamdiag.store.chains import ChainFiles
from streamdiag.store.folder import RunFolder
from streamdiag.store.journal import Journal
from streamdiag.wire.messages import Ack

_RESEND_GRACE = 5.0  # seconds in which samplers deliver what they made while the monitor was away


class ServedRun:
    def __init__(self, folder: RunFolder, patience: float, *, adopt: bool) -> None:
        """Load a run. An unfinished one is judged here if `adopt` and no other monitor has it."""
        self.folder = folder
        self.label, self.spec = folder.label(), folder.spec()
        self.loaded = self.asked = self.synced = time.monotonic()
        self.owned = adopt and folder.lock()  # first, or the files could grow after they are read
        try:
            self.journal = Journal(folder)
            self.files = ChainFiles(folder, len(self.spec.names))
            self.ledger = ChainStates(self.spec.chains, self.files, self.journal, self.loaded)
        except BaseException:
            folder.unlock()
            raise
        self.silence = Silence(self.spec, self.ledger, patience)
        self.judging = Judging(folder, self.spec, self.files, self.journal)
        self.listeners: dict[Hashable, float] = {}  # samplers to tell of a stop, and when heard
        self.told = (False, self.limit)
        self.disk_full = False
        self.ending: Ending | None = None
        self._grace = self.loaded + _RESEND_GRACE * bool(self.journal.events)
        if self.verdict:
            folder.unlock()
        elif self.owned:
            self.files.distrust(self.spec.chains)
            chains = plural(self.spec.chains, "chain")
            message = f"Run {printable(self.spec.name)} started, with {chains}."
            # A crash may have come between a chain's first draw and its event.
            begun = [i for i, account in enumerate(self.ledger.accounts) if account.total]
            self.journal.add([RunStarted(message=message), *map(chain_started, begun)])

    @property
    def verdict(self) -> Verdict | None:
        return self.judging.verdict

    @property
    def live(self) -> bool:
        return self.owned and not self.verdict

    @property
    def limit(self) -> int | None:
        caps = self.spec.rule.max_draws, self.judging.release, self.ledger.cap
        return min((cap for cap in caps if cap is not None), default=None)

    @property
    def seconds_left(self) -> float | None:
        most = self.spec.rule.max_time
        return None if most is None else max(0.0, self.label.started + most - time.time())

    def orders(self, reply_to: int = 0) -> Ack:
        """Every acknowledgement repeats the stop, so a lost one costs only a delay."""
        stop = bool(self.verdict or self.ending)
        notice = None if stop else self.silence.notice
        return Ack(
            id=reply_to, stop=stop, limit=self.limit, seconds_left=self.seconds_left, notice=notice
        )

    def caps(self) -> list[int]:
        """Chains that close once time is up do not make the run merely `ended`."""
        return [] if self.ledger.cap is None or self.seconds_left == 0 else [self.ledger.cap]

    def stop(self) -> None:
        self.ending = self.ending or Ending(
            "stopped", self.ledger.counts(), self.caps(), self.absences()
        )

    def tick(self, now: float) -> None:
        if self.journal.behind:
            self.journal.add([])
        if not self.live:
            return
        if not (self.disk_full or self.ending) and (new := self.silence.check(now, self.limit)):
            self.journal.add(new)
        if self.seconds_left == 0 and now >= self._grace and not self.ending:
            most = self.spec.rule.max_time
            message = f"The run has used its max_time of {duration(most)}."
            spent = Blocker(condition="max_time", value=most, target=most, message=message)
            self.ending = Ending(
                "out_of_budget", self.ledger.counts(), [], [spent, *self.absences()]
            )

    def absences(self) -> list[Blocker]:
        """Chains that hold back the common length by sending nothing."""
        found = []
        for chain, account in enumerate(self.ledger.accounts):
            if trouble := self.silence.troubles.get(chain):
                found.append(Blocker(condition=trouble.kind, chain=chain, message=trouble.message))
            elif not account.total:
                message = f"Chain {chain} has not started."
                found.append(Blocker(condition="never_started", chain=chain, message=message))
        return found[:MOST_BLOCKERS]
