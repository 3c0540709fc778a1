"""A run's warm-up traces: a panel for the run's screen, and a screen of their own."""

from functools import partial
from typing import ClassVar

from textual.app import ComposeResult

from streamdiag.client.observer import Observer
from streamdiag.model.status import RunOverview, WarmupTraces
from streamdiag.views.run_text import line
from streamdiag.views.top import charts
from streamdiag.views.top.panels import Drawing, Panel, quiet
from streamdiag.views.top.polling import Poll, WatchedRun
from streamdiag.views.top.screens import COMMON_KEYS, Bindings, TopScreen, key

_TITLES = {"lp__": "log density", "stepsize__": "step size", "n_leapfrog__": "steps a draw"}
_LOGARITHMIC = ("stepsize__", "n_leapfrog__")
_PANELS = 3


class Warmup:
    """The latest traces of one run: the usual ones, or the parameters' from an offset on."""

    def __init__(self, run: WatchedRun) -> None:
        self._run = run
        self._answer: WarmupTraces | None = None

    def poll(self, offset: int | None = None) -> Poll:
        """Keeps the traces fresh."""
        return Poll(self._fetch, self._receive, (offset,))

    def _fetch(self, observer: Observer, offset: int | None) -> WarmupTraces:
        return observer.warmup(self._run.overview.id, offset=offset, points=400)

    def _receive(self, answer: WarmupTraces, _: int | None) -> None:
        self._answer = answer

    def drawing(self, place: int, note: str, width: int, height: int) -> Drawing:
        """One of the traces, if there are that many."""
        if not (answer := self._answer) or place >= len(answer.traces):
            return Drawing([] if answer else quiet("…"))
        name, chains = [*answer.traces.items()][place]
        facts = ["warm-up", f"draws 0 to {answer.draws:,}"]
        if is_logarithmic := name in _LOGARITHMIC:
            facts.append("log scale")
        if (shown := min(len(chains), charts.lanes(width))) < self._run.overview.chain_count:
            facts.append(f"{shown} of {self._run.overview.chain_count:,} chains")
        title = line((_TITLES.get(name, name), "bold"), *(f" · {fact}" for fact in facts))
        return Drawing(charts.warmup_trace(chains, is_logarithmic, width, height), title, note)


class WarmupScreen(TopScreen):
    """The log density, step size and steps in warm-up; further down, each parameter."""

    BINDINGS: ClassVar[Bindings] = [
        key("up,k,pageup", "move(-1)", "parameters", "↑↓"),
        key("down,j,pagedown,space", "move(1)"),
        *COMMON_KEYS,
    ]

    def __init__(self, run: WatchedRun) -> None:
        super().__init__("warm-up")
        self._run, self._warmup = run, Warmup(run)
        self._page = 0  # the log density and the tuning; later pages have the parameters

    def compose(self) -> ComposeResult:
        yield self.header
        for place in range(_PANELS):
            yield Panel(partial(self._warmup.drawing, place, ""), f"warmup-{place}")
        yield self.footer

    def current_run(self) -> RunOverview:
        return self._run.overview

    def polls(self) -> tuple[Poll, Poll]:
        offset = _PANELS * (self._page - 1) if self._page else None
        return self._run.poll(), self._warmup.poll(offset)

    def action_move(self, rows: int, pages: int = 0) -> None:
        last = -(-self._run.overview.parameter_count // _PANELS)
        self._page = min(max(self._page + rows, 0), last)
