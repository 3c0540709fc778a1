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
from streamdiag.model.events import Event, Trouble
from streamdiag.model.record import LONGEST_NAME
from streamdiag.model.status import (
    ChainStatus,
    Condition,
    RunOverview,
    RunStatus,
    reason_unless_finding,
)
from streamdiag.model.text import duration, plural, printable, short_count, size
from streamdiag.model.verdict import PASSED, beside_findings, worst_of_each_kind
from streamdiag.views import run_text
from streamdiag.views.palette import ACCENT, BAD, GOOD, QUIET, STATES, WARN
from streamdiag.views.run_text import SAMPLER_HEADINGS, UNFINISHED, Cells, line
from streamdiag.views.top import charts
from streamdiag.views.top.panels import Drawing, Lines, ListPanel, Panel, hanging, table, wrapped
from streamdiag.views.top.parameters import ParameterList
from streamdiag.views.top.polling import Poll, WatchedRun
from streamdiag.views.top.rule_editor import RuleDialog
from streamdiag.views.top.screens import (
    COMMON_KEYS,
    Bindings,
    TextScreen,
    TopScreen,
    key,
    moving_keys,
)
from streamdiag.views.top.warmup import Warmup, WarmupScreen

_NO_RUNS = "No runs yet. One shows here as soon as it starts; try `streamdiag demo`."
_OPEN_KEY = key("enter,right", "open", "open", "enter")
_EVENTS_IN_PANEL, _EVENTS_IN_LOG = 10, 500
_EVENT_SIGNS = {
    "trouble": ("!", BAD),
    "convergence_lost": ("!", WARN),
    "converged": ("✓", GOOD),
    "rule_changed": ("»", ACCENT),
    "verdict": ("■", "bold"),
}
# The short heading and the width of each column of chains.
_CHAIN_COLUMNS = {
    "phase": ("phase", 10),
    "warm-up": ("warm-up", 7),
    "draws": ("draws", 5),
    "draws/s": ("/s", 5),
    "accept": ("accept", 6),
    "divergent": ("div", 5),
    "E-BFMI": ("E-BFMI", 6),
    "step size": ("step", 8),
    "steps": ("steps", 5),
    "depth": ("depth", 5),
    "log density": ("log dens", 9),
}
# The order in which those columns are given room, in warm-up and after it.
_WARMUP_ORDER = ("phase", "draws", "draws/s", *SAMPLER_HEADINGS, "divergent", "accept")
_SAMPLING_ORDER = (
    *("phase", "draws", "draws/s", "divergent", "accept"),
    *(*SAMPLER_HEADINGS, "E-BFMI", "warm-up"),
)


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
        widths, bar = {"": 1, "state": 15}, 8
        if width >= 120:
            widths, bar = widths | {"chains": 6, "params": 6, "started": 13, "disk": 9}, 20
        widths |= {"draws": 5, "/s": 5, "left": 11}
        name = width - sum(widths.values()) - len(widths) - bar - 7
        runs = [self._runs[index] for index in self._list.shown]
        lines = table({"run": name, **widths}, map(_run_cells, runs), left=("run", "state"))
        bars = [line(("progress", "bold")), *(_progress(run, bar) for run in runs)]
        lines = [text + line("  ") + end for text, end in zip(lines, bars, strict=True)]
        note = (
            f"! finding · ~ estimate · {self._list.index + 1:,} of {plural(len(self._runs), 'run')}"
        )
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
        key("u", "warmup"),
        key("t", "edit_rule"),
        *COMMON_KEYS,
    ]

    def __init__(self, run: RunOverview) -> None:
        super().__init__(run.name)
        self._run = WatchedRun(run)
        self._list, self._warmup = ParameterList(self._run), Warmup(self._run)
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
        for place in range(2):
            note = "" if place else "more traces: u"
            yield Panel(partial(self._warmup.drawing, place, note), f"warmup-{place}")
        yield from (self._list, self.footer, self._prompt)

    def current_run(self) -> RunOverview:
        return self._run.overview

    def polls(self) -> tuple[Poll, Poll | None]:
        below = self._warmup.poll() if self._is_warming_up else self._list.poll()
        return self._run.poll(_EVENTS_IN_PANEL), below

    @property
    def _is_warming_up(self) -> bool:
        """Until every chain has a draw after warm-up, warm-up traces replace the parameters."""
        status = self._run.status
        return bool(status and not status.draws and any(chain.warmup for chain in status.chains))

    def redraw(self) -> None:
        self.set_class(self._is_warming_up, "warming")
        self.set_class(bool(self._run.status and self._run.status.findings), "troubled")
        super().redraw()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if self._prompt.display:
            return action in ("move", "keep_filter", "clear_filter")
        if action == "edit_rule":
            return self._run.overview.state in UNFINISHED
        if action == "clear_filter":
            return bool(self._filter.value)
        return action != "keep_filter" and super().check_action(action, parameters)

    def edit_filter(self) -> None:
        """Send what is typed from now on to the filter."""
        self._list.cancel_opening()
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
        if self._is_warming_up:
            self.action_warmup()
        else:
            self._list.open()

    def action_sort(self, step: int) -> None:
        self._list.next_sort(step)

    def action_reverse(self) -> None:
        self._list.reorder(reverse=not self._list.asked.reverse)

    def action_edit_rule(self) -> None:
        self._list.cancel_opening()
        self.app.push_screen(RuleDialog(self._run))

    def action_why(self) -> None:
        self._show_text("why", _reasons)

    def action_chains(self) -> None:
        self._show_text("chains", lambda status, width: _ChainLines(status.chains, width))

    def action_warmup(self) -> None:
        self.app.push_screen(WarmupScreen(self._run))

    def action_events(self) -> None:
        self._show_text("events", lambda _, width: _log(self._run.events, width), _EVENTS_IN_LOG)

    def _show_text(
        self, title: str, draw: Callable[[RunStatus, int], Sequence[Text]], events: int = 0
    ) -> None:
        def lines(width: int) -> Sequence[Text]:
            return draw(self._run.status, width) if self._run.status else []

        self.app.push_screen(
            TextScreen(self, title, lines, self._run.poll(events), headed=title == "chains")
        )

    def _events(self, width: int, height: int) -> Drawing:
        latest = [*map(_in_brief, self._run.events[-height:])]
        return Drawing(_log(latest, width, most=2), "events", "all events: e")


def _state(name: str) -> tuple[str, str]:
    sign, style = STATES[name]
    return f"{sign} {name.replace('_', ' ')}", style


def _progress(run: RunOverview, width: int) -> Text:
    """Only a pass fills the bar: an estimate of 100% would read as converged."""
    full = width if run.state in PASSED else int(min(run.progress, 0.99) * width)
    label = run_text.share_done(run).rjust(5)
    return line(("━" * full, STATES[run.state][1]), ("┄" * (width - full), QUIET), label)


def _rate(draws_per_second: float | None) -> str:
    """In five characters, however slow: 12.3k, 0.25, 0.008, 2e-04."""
    if draws_per_second and draws_per_second < 0.01:
        return format(draws_per_second, ".0e" if draws_per_second < 0.001 else ".3f")
    return short_count(draws_per_second)


def _run_cells(run: RunOverview) -> Cells:
    started = time.strftime("%b %d %H:%M", time.localtime(run.started)) if run.started else "-"
    return {
        "run": run.name,
        "": ("!", f"bold {WARN}") if run.cause else "",
        "state": _state(run.state),
        "chains": short_count(run.chain_count),
        "params": short_count(run.parameter_count),
        "started": started,
        "disk": size(run.bytes_on_disk),
        "draws": short_count(run.draws),
        "/s": _rate(run.draws_per_second),
        "left": run_text.time_left_cell(run),
    }


def _overview(run: RunOverview, width: int, height: int) -> Drawing:
    facts = [plural(run.draws, "draw")]
    if run.state in UNFINISHED and run.draws_per_second is not None:
        facts.append(f"{short_count(run.draws_per_second)}/s")
    facts += filter(None, [f"ran {duration(run.seconds)}", run_text.time_left(run)])
    figures = line("  ", " · ".join(facts))
    bar = min(max(8, width // 2 - 24), width - figures.cell_len - 5)
    lines = [_progress(run, bar) + figures if bar > 0 else figures[2:]]
    for sentence in _sentences(run):
        if len(lines) < height:
            lines += wrapped(sentence, width, height - len(lines))
    words, style = _state(run.state)
    note = f"{plural(run.chain_count, 'chain')} · {plural(run.parameter_count, 'parameter')}"
    if isinstance(run, RunStatus) and run.state in UNFINISHED:
        note = f"change the rule: t · {note}"
    if isinstance(run, RunStatus) and run.findings:
        note = f"{plural(len(run.findings), 'finding')}: w · {note}"
    return Drawing(lines, line((words, f"bold {style}")), note)


def _sentences(run: RunOverview) -> list[Text]:
    """A fault outside the draws, the findings, and then the rest of what blocks the stop."""
    if not isinstance(run, RunStatus):
        cause = [line((run.cause, f"bold {WARN}"))] if run.cause else []
        return cause + ([] if cause and run.reason.startswith(run.cause) else [line(run.reason)])
    blockers = worst_of_each_kind(beside_findings(run.blockers, run.findings))
    first = [*map(str, run_text.outside_the_draws(blockers))]
    rest = [*reason_unless_finding(run), *([run.verdict.headline] if run.verdict else [])]
    rest = [each for each in dict.fromkeys([*rest, *map(str, blockers)]) if each not in first]
    leading = [*map(line, first), *map(run_text.finding_text, run.findings)]
    return leading + [line((each, QUIET if leading or n else "")) for n, each in enumerate(rest)]


def _conditions(conditions: Sequence[Condition], width: int) -> Lines:
    rows = [
        run_text.condition_cells(each, short=True) | {"": ("✓", GOOD) if each.met else ("✗", WARN)}
        for each in conditions
    ]
    widths = {"": 1, "condition": 19, "value": 8, "target": 12}
    for heading, least in widths.items():
        widths[heading] = max([least, *(line(row[heading]).cell_len for row in rows)])
    widths["worst"] = min(width - sum(widths.values()) - len(widths), 60)
    return table(widths, rows, left=("condition", "target", "worst"))


def _rule(status: RunStatus, width: int, height: int) -> Drawing:
    conditions, note = status.conditions, f"draws {status.burn_in:,} to {status.judged:,}"
    if (hidden := len(conditions) - (height - 1)) > 0:
        conditions = sorted(conditions, key=lambda each: each.met)
        note = f"{hidden} more: w · {note}"
    return Drawing(_conditions(conditions, width), "rule", note)


def _reasons(status: RunStatus, width: int) -> Lines:
    verdict, lines = status.verdict, []
    blockers = beside_findings(status.blockers, status.findings)
    sentences = [*map(str, blockers), *(verdict.remarks if verdict else ())]
    for lead in [verdict.headline] if verdict else reason_unless_finding(status):
        if lead not in sentences:
            lines += [*wrapped(line((lead, "bold")), width), line()]
    for finding in status.findings:
        lines += [
            *hanging(line(("! ", f"bold {WARN}")), run_text.finding_text(finding), width),
            line(),
        ]
    if status.conditions:
        lines += [*_conditions(status.conditions, width), line()]
    for sentence in sentences:
        lines += hanging(line("- "), line(sentence), width)
    for sentence in run_text.settings_lines(status):
        lines += wrapped(line((sentence, QUIET)), width)
    return lines


def _history(scale: charts.Scale, title: str, status: RunStatus, *size: int) -> Drawing:
    target = min(status.rule.by_pattern(scale.field).values())
    title = charts.UNRANKED if scale is charts.RHAT and status.final else title
    return Drawing(charts.history(status.history, scale, target, *size), title)


class _ChainLines(Sequence[Text]):
    """The headings and a line a chain, each made when asked for: there may be thousands."""

    def __init__(self, chains: Sequence[ChainStatus], width: int) -> None:
        self._chains = chains
        known = run_text.known_headings([run_text.chain_cells(chain) for chain in chains[:16]])
        room, chosen = width - len(str(len(chains) - 1)), set()
        is_warming = not any(chain.draws for chain in chains)
        for heading in _WARMUP_ORDER if is_warming else _SAMPLING_ORDER:
            if heading in known and room > _CHAIN_COLUMNS[heading][1]:
                chosen.add(heading)
                room -= _CHAIN_COLUMNS[heading][1] + 1
        self._columns = {key: each for key, each in _CHAIN_COLUMNS.items() if key in chosen}
        self._widths = {"#": len(str(len(chains) - 1)), **dict(self._columns.values())}

    def __len__(self) -> int:
        return len(self._chains) + 1

    def __getitem__(self, place: int) -> Text:  # type: ignore[override]
        rows = [self._cells(self._chains[place - 1])] if place else []
        return table(self._widths, rows, left=("phase",))[-1]

    def _cells(self, chain: ChainStatus) -> Cells:
        cells = run_text.chain_cells(chain) | {"phase": _state(chain.phase)}
        cells |= {"warm-up": short_count(chain.warmup), "draws/s": _rate(chain.draws_per_second)}
        # With no room for both counts, a chain in warm-up shows that one.
        has_both = "warm-up" in self._columns
        cells["draws"] = short_count(chain.draws or (0 if has_both else chain.warmup))
        return {"#": cells["chain"]} | {short: cells[k] for k, (short, _) in self._columns.items()}


def _chains(status: RunStatus, width: int, height: int) -> Drawing:
    hidden = len(status.chains) - (height - 1)
    lines = _ChainLines(run_text.troubled_first(status) if hidden > 0 else status.chains, width)
    note = f"{hidden:,} more: c" if hidden > 0 else ""
    return Drawing(list(islice(lines, height)), "chains", note)


def _in_brief(event: Event) -> Event:
    """The panel above has the findings that still hold, with their latest figures."""
    if isinstance(event, Trouble) and event.finding:
        message = f"Found at {plural(event.draws, 'draw')}: {event.kind.replace('_', ' ')}."
        return event.model_copy(update={"message": message})
    return event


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
