"""The list of runs, and the screen of one run: its state, rule, chains, events and parameters."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding
from textual.containers import Horizontal
from textual.widgets import Input, Label

from streamdiag.client.observer import Observer
from streamdiag.model.events import Event
from streamdiag.model.record import LONGEST_NAME
from streamdiag.model.status import ChainStatus, Condition, RunOverview, RunStatus
from streamdiag.model.text import duration, plural, printable, short_count, size
from streamdiag.views import status as shared
from streamdiag.views.palette import ACCENT, BAD, GOOD, QUIET, STATES, WARN
from streamdiag.views.status import PASSED, UNFINISHED, Cells, line
from streamdiag.views.top import charts
from streamdiag.views.top.panels import Drawing, Lines, ListPanel, Panel, hanging, table, wrapped
from streamdiag.views.top.parameters import ParameterList
from streamdiag.views.top.polling import Poll, WatchedRun
from streamdiag.views.top.screens import (
    COMMON_KEYS,
    Bindings,
    TextScreen,
    TopScreen,
    key,
    moving_keys,
)

_NO_RUNS = "No runs yet. One shows here as soon as it starts; try `streamdiag demo`."
_OPEN_KEY = key("enter,right", "open", "open", "enter")
_EVENTS_IN_PANEL, _EVENTS_IN_LOG = 10, 500
_EVENT_SIGNS = {
    "trouble": ("!", BAD),
    "convergence_lost": ("!", WARN),
    "converged": ("✓", GOOD),
    "verdict": ("■", "bold"),
}


class RunListScreen(TopScreen):
    """Every run on the monitor, newest first."""

    BINDINGS: ClassVar[Bindings] = [*moving_keys(), _OPEN_KEY, *COMMON_KEYS]

    def __init__(self, runs: list[RunOverview]) -> None:
        super().__init__()
        self._runs, self._list = runs, ListPanel(self._table, "runs")
        self._list.total = len(runs)

    def compose(self) -> ComposeResult:
        yield from (self.header, self._list, Panel(self._preview, "overview"), self.footer)

    def current_run(self) -> RunOverview | None:
        return self._runs[self._list.index] if self._runs else None

    def polls(self) -> tuple[Poll, None]:
        return Poll(Observer.runs, self._receive), None

    def _receive(self, runs: list[RunOverview]) -> None:
        # The cursor stays with its run when a newer one arrives above it.
        current, ids = self.current_run(), [run.id for run in runs]
        if current and current.id in ids:
            self._list.index = ids.index(current.id)
        self._runs, self._list.total = runs, len(runs)
        self._list.move()

    async def action_open(self) -> None:
        if run := self.current_run():
            await self.app.push_screen(RunScreen(run))

    def _table(self, width: int, _: int) -> Drawing:
        if not self._runs:
            return Drawing(wrapped(line((_NO_RUNS, QUIET)), width), "runs")
        widths, bar = {"state": 15}, 8
        if width >= 120:
            widths, bar = {"state": 15, "chains": 6, "params": 6, "started": 13, "disk": 9}, 20
        widths |= {"draws": 5, "/s": 5, "left": 9}
        name = width - sum(widths.values()) - len(widths) - bar - 7
        runs = [self._runs[index] for index in self._list.shown]
        lines = table({"run": name, **widths}, map(_run_cells, runs), left=("run", "state"))
        bars = [line(("progress", "bold")), *(_progress(run, bar) for run in runs)]
        lines = [text + line("  ") + end for text, end in zip(lines, bars, strict=True)]
        note = f"~ estimate · {self._list.index + 1:,} of {plural(len(self._runs), 'run')}"
        return Drawing(self._list.marked(lines), "runs", note)

    def _preview(self, width: int, height: int) -> Drawing:
        run = self.current_run()
        return _overview(run, width, height) if run else Drawing([])


class FilterInput(Input):
    """An input that edits at once. Textual's own lets letters overtake a backspace or enter."""

    BINDINGS: ClassVar[Bindings] = [
        replace(binding, priority=True) for binding in Binding.make_bindings(Input.BINDINGS)
    ]

    def __init__(self, edited: Callable[[str], None]) -> None:
        self._edited = edited
        super().__init__(compact=True, select_on_focus=False)
        self.cursor_blink = False

    def enter(self, text: str) -> None:
        """Insert typed or pasted text, as far as a name's length allows."""
        self.replace(printable(text)[: LONGEST_NAME - len(self.value)], *self.selection)

    def watch_value(self, value: str) -> None:
        self._edited(value)


class RunScreen(TopScreen):
    """One run. To add a panel, write a function that draws it, and give it a size in top.tcss."""

    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "tiny"), (20, "short"), (38, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[Bindings] = [
        *moving_keys(),
        key("enter", "keep_filter"),
        _OPEN_KEY,
        key("slash", "app.filter", "filter"),
        key("escape", "clear_filter"),
        key("s", "sort(1)", "sort"),
        key("S", "sort(-1)"),
        key("r", "reverse"),
        key("w", "why", "why"),
        key("c", "chains", "chains"),
        key("e", "events", "events"),
        *COMMON_KEYS,
    ]

    def __init__(self, run: RunOverview) -> None:
        super().__init__(run.name)
        self._run = WatchedRun(run)
        self._list = ParameterList(self._run)
        self._filter = FilterInput(lambda text: self._list.reorder(match=text))
        keys = line(("enter", f"bold {ACCENT}"), " keep ", ("esc", f"bold {ACCENT}"), " clear")
        self._prompt = Horizontal(Label("filter: "), self._filter, Label(keys), id="prompt")
        self._prompt.display = False

    def compose(self) -> ComposeResult:
        run = self._run

        def panel(draw: Callable[[RunStatus, int, int], Drawing], id: str) -> Panel:
            return Panel(lambda *size: draw(run.status, *size) if run.status else Drawing([]), id)

        yield self.header
        yield Panel(lambda *size: _overview(run.overview, *size), "overview")
        with Horizontal(id="progress"):
            yield panel(_rule, "rule")
            yield panel(partial(_history, charts.RHAT, "worst ~R-hat"), "worst-rhat")
            yield panel(partial(_history, charts.ESS, "least ~ESS"), "least-ess")
        yield Horizontal(panel(_chains, "chains"), Panel(self._events, "events"), id="activity")
        yield from (self._list, self.footer, self._prompt)

    def current_run(self) -> RunOverview:
        return self._run.overview

    def polls(self) -> tuple[Poll, Poll | None]:
        return self._run.poll(_EVENTS_IN_PANEL), self._list.poll()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._prompt.display:
            return action in ("move", "keep_filter", "clear_filter")
        if action == "clear_filter":
            return bool(self._filter.value)
        return action != "keep_filter" and super().check_action(action, parameters)

    def edit_filter(self) -> None:
        """Send what is typed from now on to the filter."""
        self._list.opening = False  # another screen would take the rest of the typing as keys
        self._prompt.display = True
        self._filter.action_end()
        self.set_focus(self._filter, scroll_visible=False)

    def action_keep_filter(self) -> None:
        self._prompt.display = False
        self.set_focus(None)

    def action_clear_filter(self) -> None:
        self._filter.clear()
        self.action_keep_filter()

    def action_open(self) -> None:
        self._list.open()

    def action_sort(self, step: int) -> None:
        self._list.next_sort(step)

    def action_reverse(self) -> None:
        self._list.reorder(reverse=not self._list.asked.reverse)

    def action_why(self) -> None:
        self._show_text("why", _reasons)

    def action_chains(self) -> None:
        self._show_text("chains", lambda status, width: _ChainLines(status.chains, width))

    def action_events(self) -> None:
        self._show_text("events", lambda _, width: _log(self._run.events, width), _EVENTS_IN_LOG)

    def _show_text(
        self, title: str, draw: Callable[[RunStatus, int], Sequence[Text]], events: int = 0
    ) -> None:
        def lines(width: int) -> Sequence[Text]:
            return draw(self._run.status, width) if self._run.status else []

        self.app.push_screen(
            TextScreen(title, lines, self._run.poll(events), headed=title == "chains")
        )

    def _events(self, width: int, height: int) -> Drawing:
        return Drawing(_log(self._run.events[-height:], width, most=2), "events", "all events: e")


def _state(name: str) -> tuple[str, str]:
    sign, style = STATES[name]
    return f"{sign} {name.replace('_', ' ')}", style


def _progress(run: RunOverview, width: int) -> Text:
    """Only a pass fills the bar: an estimate of 100% would read as converged."""
    share = 1 if run.state in PASSED else min(run.progress, 0.99)
    full, label = int(share * width), "100%" if share == 1 else f"~{share:.0%}"
    return line(("━" * full, STATES[run.state][1]), ("┄" * (width - full), QUIET), label.rjust(5))


def _left(run: RunOverview) -> str:
    known = run.state in UNFINISHED and run.seconds_left is not None
    return f"~{duration(run.seconds_left)}" if known else "-"


def _run_cells(run: RunOverview) -> Cells:
    started = time.strftime("%b %d %H:%M", time.localtime(run.started)) if run.started else "-"
    return {
        "run": run.name,
        "state": _state(run.state),
        "chains": short_count(run.chain_count),
        "params": short_count(run.parameter_count),
        "started": started,
        "disk": size(run.bytes_on_disk),
        "draws": short_count(run.draws),
        "/s": short_count(run.draws_per_second),
        "left": _left(run),
    }


def _overview(run: RunOverview, width: int, height: int) -> Drawing:
    facts = [plural(run.draws, "draw")]
    if run.state in UNFINISHED and run.draws_per_second is not None:
        facts.append(f"{short_count(run.draws_per_second)}/s")
    facts.append(f"ran {duration(run.seconds)}")
    if run.state in UNFINISHED:
        facts.append("time left unknown" if run.seconds_left is None else f"{_left(run)} left")
    lines = [_progress(run, max(8, width // 2 - 24)) + line("  ", " · ".join(facts))]
    reasons = [run.reason]
    if isinstance(run, RunStatus):
        reasons += [run.verdict.headline] if run.verdict else []
        reasons += map(str, shared.worst_of_each_kind(run.blockers))
    for place, reason in enumerate(dict.fromkeys(reasons)):
        if len(lines) < height:
            lines += wrapped(line((reason, QUIET if place else "")), width, height - len(lines))
    words, style = _state(run.state)
    shape = f"{plural(run.chain_count, 'chain')} · {plural(run.parameter_count, 'parameter')}"
    return Drawing(lines, line((words, f"bold {style}")), shape)


def _conditions(conditions: Sequence[Condition], width: int) -> Lines:
    widths = {"": 1, "condition": 19, "value": 8, "target": 11, "worst": min(width - 43, 60)}
    rows = (
        shared.condition_cells(each, short=True) | {"": ("✓", GOOD) if each.met else ("✗", WARN)}
        for each in conditions
    )
    return table(widths, rows, left=("condition", "target", "worst"))


def _rule(status: RunStatus, width: int, height: int) -> Drawing:
    conditions, note = status.conditions, f"draws {status.burn_in:,} to {status.judged:,}"
    if (hidden := len(conditions) - (height - 1)) > 0:
        conditions = sorted(conditions, key=lambda each: each.met)
        note = f"{hidden} more: w · {note}"
    return Drawing(_conditions(conditions, width), "rule", note)


def _reasons(status: RunStatus, width: int) -> Lines:
    verdict = status.verdict
    sentences = [*verdict.blockers, *verdict.remarks] if verdict else status.blockers
    lead = line((verdict.headline if verdict else status.reason, "bold"))
    lines = [*wrapped(lead, width), line(), *_conditions(status.conditions, width), line()]
    for sentence in sentences:
        lines += hanging(line("- "), line(str(sentence)), width)
    return lines


def _history(scale: charts.Scale, title: str, status: RunStatus, *size: int) -> Drawing:
    target = getattr(status.rule, scale.field)
    return Drawing(charts.history(status.history, scale, target, *size), title)


class _ChainLines(Sequence[Text]):
    """The headings and a line a chain, each made when asked for: there may be thousands."""

    def __init__(self, chains: Sequence[ChainStatus], width: int) -> None:
        self._chains, self._short = chains, width < 60
        self._widths = {"#": len(str(len(chains) - 1)), "phase": 10}
        if self._short:
            self._widths |= {"draws": 5, "/s": 5, "accept": 6, "div": 5}
        else:
            self._widths |= {"warm-up": 8, "draws": 10, "draws/s": 7, "accept": 6}
            self._widths |= {"divergent": 10, "E-BFMI": 7}

    def __len__(self) -> int:
        return len(self._chains) + 1

    def __getitem__(self, place: int) -> Text:  # type: ignore[override]
        rows = [self._cells(self._chains[place - 1])] if place else []
        return table(self._widths, rows, left=("phase",))[-1]

    def _cells(self, chain: ChainStatus) -> Cells:
        cells = shared.chain_cells(chain)
        cells |= {"#": cells["chain"], "phase": _state(chain.phase)}
        if self._short:
            # With no room for both counts, a chain in warm-up shows that one.
            draws = short_count(chain.warmup if chain.phase == "warmup" else chain.draws)
            cells |= {"draws": draws, "/s": cells["draws/s"], "div": cells["divergent"]}
        return cells


def _chains(status: RunStatus, width: int, height: int) -> Drawing:
    hidden = len(status.chains) - (height - 1)
    lines = _ChainLines(
        shared.troubled_first(status.chains) if hidden > 0 else status.chains, width
    )
    note = f"{hidden:,} more: c" if hidden > 0 else ""
    return Drawing(list(islice(lines, height)), "chains", note)


def _log(events: Sequence[Event], width: int, most: int | None = None) -> Lines:
    """Newest first, each on at most `most` lines. An event of another day shows its date."""
    lines, today = [], time.localtime()[:3]
    for event in reversed(events):
        when = time.localtime(event.time)
        stamp = time.strftime("%H:%M:%S" if when[:3] == today else "%b %d %H:%M", when)
        sign, style = _EVENT_SIGNS.get(event.type, ("·", ""))
        lead = line((stamp, QUIET), (f" {sign} ", style))
        lines += hanging(lead, line((event.message, style)), width, most)
    return lines
