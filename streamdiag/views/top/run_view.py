"""One run: what blocks the stop, its chains, its events and its parameters."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice
from typing import Any

from rich.text import Text
from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from streamdiag.model.events import Event
from streamdiag.model.status import RunOverview, RunStatus
from streamdiag.views.top import charts, run_panels
from streamdiag.views.top.panel import Drawing, Panel
from streamdiag.views.top.parameter_list import ParameterList
from streamdiag.views.top.parameter_view import ParameterView
from streamdiag.views.top.questions import OneRun, ParameterQuestion, Rows, RunQuestion
from streamdiag.views.top.sheet import Sheet
from streamdiag.views.top.view import Host, Key, View, stop_key

_EVENTS_IN_PANEL, _EVENTS_IN_SHEET = 10, 500


def overview(run: RunOverview, width: int, height: int) -> Drawing:
    lines = run_panels.overview(run, width, height)
    return Drawing(lines, run_panels.title(run), run_panels.shape(run))


class RunView(View):
    cursor_panel = "parameters"

    def __init__(self, host: Host, run: RunOverview) -> None:
        super().__init__(host)
        self.crumb = run.name
        self._run = run  # asked for by id, since a name moves on to a newer run
        self._status = run if isinstance(run, RunStatus) else None
        self._events: list[Event] = []
        self._list = ParameterList(run, self._open)
        self.cursor = self._list.cursor

    @property
    def typed(self) -> str | None:
        return self._list.order.match if self._list.filtering else None

    def retype(self, text: str) -> None:
        self._list.reorder(match=text)

    def layout(self) -> Widget:
        def panel(draw: Callable[[RunStatus, int, int], Drawing], id: str) -> Panel:
            return Panel(
                lambda *size: draw(self._status, *size) if self._status else Drawing([]), id
            )

        return Vertical(
            Panel(lambda *size: overview(self._run, *size), "overview"),
            Horizontal(
                panel(_rule, "rule"),
                panel(partial(_history, charts.RHAT, "worst ~R-hat"), "worst-rhat"),
                panel(partial(_history, charts.ESS, "least ~ESS"), "least-ess"),
                id="progress",
            ),
            Horizontal(panel(_chains, "chains"), Panel(self._log, "events"), id="activity"),
            panel(self._list.draw, "parameters"),
        )

    def keys(self) -> list[Key]:
        if self._list.filtering:
            return self._list.filter_keys()
        sheets: dict[str, Callable[[RunStatus, int], Sequence[Text]]] = {
            "why": run_panels.reasons,
            "chains": lambda status, width: run_panels.ChainTable(status.chains, width),
            "events": lambda _, width: run_panels.event_log(self._events, width),
        }
        return [
            *self._list.keys(),
            *(Key(n[0], partial(self._sheet, n, draw), n[0], n) for n, draw in sheets.items()),
            *stop_key(self.host, self._run),
        ]

    def questions(self) -> tuple[RunQuestion, ParameterQuestion | None]:
        judged = self._status.judged if self._status else 0
        return OneRun(self._run.id, _EVENTS_IN_PANEL), self._list.question(judged)

    def receive(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None:
        if isinstance(question, OneRun) and question.run == self._run.id:
            self._status, events = answer
            self._run, self._events = answer[0], events or self._events
        elif isinstance(question, Rows):
            self._list.receive(question, answer)

    def _open(self, name: str) -> None:
        if self._status:
            self.host.enter(ParameterView(self.host, self._status, name, self._list.neighbours()))

    def _sheet(self, title: str, draw: Callable[[RunStatus, int], Sequence[Text]]) -> None:
        def lines(width: int) -> Sequence[Text]:
            return draw(self._status, width) if self._status else []

        question = OneRun(self._run.id, _EVENTS_IN_SHEET * (title == "events"))
        self.host.enter(Sheet(self.host, title, lines, question, headed=title == "chains"))

    def _log(self, width: int, height: int) -> Drawing:
        lines = run_panels.event_log(self._events[-height:], width, most=2)
        return Drawing(lines, "events", "all events: e")


def _rule(status: RunStatus, width: int, height: int) -> Drawing:
    heading, *rows = run_panels.conditions(status, width)
    note = f"draws {status.burn_in:,} to {status.judged:,}"
    if len(rows) >= height:
        rows.sort(key=lambda row: row.plain.startswith("✓"))
        note = f"{len(rows) - height + 1} more: w · {note}"
    return Drawing([heading, *rows], "rule", note)


def _history(scale: charts.Scale, title: str, status: RunStatus, *size: int) -> Drawing:
    target = getattr(status.rule, scale.field)
    return Drawing(charts.history(status.history, scale, target, *size), title)


def _chains(status: RunStatus, width: int, height: int) -> Drawing:
    hidden = len(status.chains) - (height - 1)
    chains = run_panels.troubled_first(status.chains) if hidden > 0 else status.chains
    lines = list(islice(run_panels.ChainTable(chains, width), height))
    return Drawing(lines, "chains", f"{hidden:,} more: c" if hidden > 0 else "")
