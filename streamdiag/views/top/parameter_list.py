"""A window on a run's parameters. The monitor sorts and filters; only the rows shown come here."""

from collections.abc import Callable
from functools import partial
from typing import Any

from streamdiag.model.status import ParameterRow, ParameterTable, RunOverview, RunStatus, SortKey
from streamdiag.views.top.cells import ACCENT, QUIET, line
from streamdiag.views.top.panel import Drawing
from streamdiag.views.top.parameter_panels import LEGEND, parameter_table
from streamdiag.views.top.questions import Order, Rows
from streamdiag.views.top.view import Cursor, Key

_WINDOW, _SHORTEST_WINDOW = 1024, 24  # draws in a sparkline
_TOO_EARLY = "Figures appear once every chain has a draw after warm-up."
# What each order is called, forwards and reversed.
_SORTS: dict[SortKey, tuple[str, str]] = {
    "worst": ("worst first", "best first"),
    "rhat": ("highest R-hat first", "lowest R-hat first"),
    "ess": ("lowest ESS first", "highest ESS first"),
    "geweke": ("largest |Geweke| first", "smallest |Geweke| first"),
    "mean": ("lowest mean first", "highest mean first"),
    "sd": ("lowest sd first", "highest sd first"),
    "name": ("by name", "by name, reversed"),
    "column": ("as sampled", "as sampled, reversed"),
}


class ParameterList:
    def __init__(self, run: RunOverview, open: Callable[[str], None]) -> None:
        self.cursor = Cursor(height=0)
        self.order = Order()
        self.filtering = False
        self._run = run.id
        # In a wide run every value of a sparkline is on a page of its own in the store.
        self._window = max(_SHORTEST_WINDOW, _WINDOW // (1 + run.parameter_count // 1000))
        self._judged: int | None = None
        self._open = open
        self._rows: dict[int, ParameterRow] = {}
        self._rows_order: Order | None = None  # the old rows stay up until the new ones come
        self._opening = False

    def keys(self) -> list[Key]:
        keys = [
            *self.cursor.keys(),
            Key("enter right", self._open_current, "enter", "open"),
            Key("slash", partial(self._set_filtering, True), "/", "filter"),
            Key("s", partial(self._next_sort, 1), "s", "sort"),
            Key("S", partial(self._next_sort, -1)),
            Key("r", lambda: self.reorder(reverse=not self.order.reverse)),
        ]
        return keys + [Key("escape", self._clear_filter, "esc", "clear")] * bool(self.order.match)

    def filter_keys(self) -> list[Key]:
        return [
            *self.cursor.keys(),
            Key("enter", partial(self._set_filtering, False), "enter", "keep"),
            Key("escape", self._clear_filter, "esc", "clear"),
            Key("backspace", lambda: self.reorder(match=self.order.match[:-1])),
            Key("ctrl+u", lambda: self.reorder(match="")),
        ]

    def reorder(self, **changes: Any) -> None:
        self.order = self.order._replace(**changes)
        self.cursor.move(-self.cursor.index)
        self._opening = False

    def question(self, judged: int) -> Rows | None:
        top, height = self.cursor.top, self.cursor.height
        return Rows(self._run, self.order, top, height, self._window, judged) if height else None

    def receive(self, question: Rows, table: ParameterTable) -> None:
        if (question.run, question.order) == (self._run, self.order):
            self._rows = dict(enumerate(table.rows, question.offset))
            self._rows_order, self._judged = question.order, table.judged
            self.cursor.resize(table.total, self.cursor.height)
            if self._opening:
                self._open_current()

    def neighbours(self) -> list[str]:
        return [row.name for row in self._rows.values()]

    def draw(self, status: RunStatus, width: int, height: int) -> Drawing:
        cursor, order = self.cursor, self.order
        cursor.resize(cursor.total, height - 1)
        shown = [self._rows.get(index) for index in cursor.shown]
        heading, *rows = parameter_table(shown, status, min(self._window, self._judged or 0), width)
        lines = [heading, *cursor.marked(rows, width)]
        if not rows and self._rows_order == order:
            lines.append(line(("No parameter matches." if self._judged else _TOO_EARLY, QUIET)))
        title = line(("parameters", "bold"), f" · {_SORTS[order.sort][order.reverse]}")
        if order.match:
            title += line(" · matching ", (order.match, ACCENT))
        place = f"{min(cursor.index + 1, cursor.total):,} of {cursor.total:,}"
        return Drawing(lines, title, f"{LEGEND} · {place}")

    def _open_current(self) -> None:
        """If the cursor's row is still on its way, it opens when it comes."""
        row = self._rows.get(self.cursor.index) if self._rows_order == self.order else None
        self._opening = row is None and (self._rows_order != self.order or bool(self.cursor.total))
        if row:
            self._open(row.name)

    def _set_filtering(self, filtering: bool) -> None:
        self.filtering = filtering

    def _clear_filter(self) -> None:
        self.filtering = False
        self.reorder(match="")

    def _next_sort(self, step: int) -> None:
        sorts = list(_SORTS)
        self.reorder(sort=sorts[(sorts.index(self.order.sort) + step) % len(sorts)], reverse=False)
