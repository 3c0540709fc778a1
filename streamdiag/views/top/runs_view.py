"""Every run on the monitor, newest first."""

from typing import Any

from textual.containers import Vertical
from textual.widget import Widget

from streamdiag.model.status import RunOverview
from streamdiag.model.text import plural
from streamdiag.views.top import run_panels
from streamdiag.views.top.cells import QUIET, line, wrapped
from streamdiag.views.top.panel import Drawing, Panel
from streamdiag.views.top.questions import AllRuns, ParameterQuestion, RunQuestion
from streamdiag.views.top.run_view import RunView, overview
from streamdiag.views.top.view import Cursor, Host, Key, View, stop_key

_EMPTY = "No runs yet. One shows here as soon as it starts; try `streamdiag demo`."


class RunsView(View):
    cursor: Cursor
    cursor_panel = "runs"

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.cursor = Cursor()
        self._runs: list[RunOverview] | None = None

    @property
    def _current(self) -> RunOverview | None:
        return self._runs[self.cursor.index] if self._runs else None

    def layout(self) -> Widget:
        return Vertical(Panel(self._table, "runs"), Panel(self._preview, "overview"))

    def keys(self) -> list[Key]:
        if (run := self._current) is None:
            return []
        return [
            *self.cursor.keys(),
            Key("enter right", lambda: self.host.enter(RunView(self.host, run)), "enter", "open"),
            *stop_key(self.host, run),
        ]

    def questions(self) -> tuple[RunQuestion, None]:
        return AllRuns(), None

    def receive(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None:
        if isinstance(question, AllRuns):
            # The cursor stays with its run when a newer one arrives above it.
            current, ids = self._current, [run.id for run in answer]
            if current and current.id in ids:
                self.cursor.index = ids.index(current.id)
            self._runs = answer
            self.cursor.resize(len(answer), self.cursor.height)

    def _table(self, width: int, height: int) -> Drawing:
        if not self._runs:
            return Drawing(wrapped(line((_EMPTY * (self._runs == []), QUIET)), width), "runs")
        self.cursor.resize(len(self._runs), height - 1)
        heading, *rows = run_panels.run_table([self._runs[i] for i in self.cursor.shown], width)
        note = f"~ estimate · {self.cursor.index + 1:,} of {plural(len(self._runs), 'run')}"
        return Drawing([heading, *self.cursor.marked(rows, width)], "runs", note)

    def _preview(self, width: int, height: int) -> Drawing:
        run = self._current
        return overview(run, width, height) if run else Drawing([])
