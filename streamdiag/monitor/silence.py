"""Chains that never start or that go quiet. Only these troubles depend on the clock."""

from collections.abc import Iterator

from streamdiag.model.events import Trouble
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import duration
from streamdiag.monitor.chain_states import ChainStates

_LONGER_THAN_USUAL = 5  # times the chain's longest pause so far
_SOONER_WHEN_AHEAD = 0.2  # of the patience, once another chain has the draws for a verdict
SEQUENTIAL_HINT = "If the chains run one after another, pass sequential=True to start()."


class Silence:
    def __init__(self, spec: RunSpec, ledger: ChainStates, patience: float) -> None:
        self.troubles: dict[int, Trouble] = {}
        self._spec = spec
        self._ledger = ledger
        self._patience = patience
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
        accounts = self._ledger.accounts
        if self._first_draw is None and any(account.total for account in accounts):
            self._first_draw = now
        if self._first_draw is None:
            return
        waited = now - self._first_draw
        if self._spec.sequential:  # a later chain is only due once the earlier ones are quiet
            waited = now - max(account.heard for account in accounts)
            waited *= all(a.closed or not a.total or _done(a.draws, limit) for a in accounts)
        elif max(self._ledger.counts()) >= self._spec.rule.min_draws:
            waited /= _SOONER_WHEN_AHEAD
        hint = "Check its sampler." if self._spec.sequential else SEQUENTIAL_HINT
        for chain, account in enumerate(accounts):
            if account.closed or _done(account.draws, limit):
                continue
            pause = now - account.heard
            if not account.total and waited > self._patience:
                message = f"Chain {chain} has not started, and no verdict can come without it. "
                yield (
                    chain,
                    Trouble(kind="never_started", chain=chain, draws=0, message=message + hint),
                )
            usual = _LONGER_THAN_USUAL * account.longest_pause
            if account.total and pause > max(self._patience, usual):
                message = f"Chain {chain} has been silent for {duration(pause)}. Check its sampler."
                yield (
                    chain,
                    Trouble(kind="silent", chain=chain, draws=account.total, message=message),
                )


def _done(draws: int, limit: int | None) -> bool:
    return limit is not None and draws >= limit
