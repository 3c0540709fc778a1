"""A run's table of parameters, and the screen of one parameter."""

from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Self

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.containers import Horizontal

from streamdiag.client.observer import Observer
from streamdiag.model.status import (
    ParameterDetail,
    ParameterRow,
    ParameterTable,
    RunOverview,
    RunStatus,
    SortKey,
    TableQuery,
)
from streamdiag.model.text import diagnostic, estimate
from streamdiag.model.verdict import PASSED
from streamdiag.views.palette import ACCENT, BAD, QUIET, WARN
from streamdiag.views.run_text import Cell, Cells, line, rhat_cell
from streamdiag.views.top import charts
from streamdiag.views.top.panels import Drawing, Lines, ListPanel, Panel, quiet, table
from streamdiag.views.top.polling import Poll, WatchedRun
from streamdiag.views.top.screens import COMMON_KEYS, Bindings, TopScreen, key

_LEGEND = "~ estimate · ! misses the rule"
_TOO_EARLY = "Figures appear once every chain has a draw after warm-up."
_WINDOW, _SHORTEST_WINDOW = 1024, 24  # draws in a sparkline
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


def parameter_cells(row: ParameterRow, status: RunStatus, width: int = 9) -> Cells:
    """A parameter's figures by heading. `width` is the most for its mean, min and max.

    Each diagnostic ends in `!` if it misses the rule, and else in a space, as its heading does.
    """
    # Once the exact figures have passed, an estimate that falls short is no miss.
    rule, judged = status.rule, row.watched and status.state not in PASSED
    heading, rhat = rhat_cell(row, status.final)

    def flagged(name: str, lesser: float | None, greater: float | None) -> Cell:
        """The rule is met while `lesser` is at most `greater`."""
        value = rhat if name == "rhat" else getattr(row, name)
        text = estimate(value, value, 7) if name == "mcse" else diagnostic(name, value, short=True)
        if judged and lesser is not None and greater is not None and abs(lesser) > greater:
            return f"{text}!", f"bold {WARN}"
        return f"{text} "

    return {
        "mean": estimate(row.mean, row.sd, width),
        "sd": estimate(row.sd, row.sd, 8),
        f"{heading} ": flagged("rhat", rhat, rule.rhat),
        "~ESS ": flagged("ess", rule.target("ess", row.name), row.ess),
        "~Geweke ": flagged("geweke", row.geweke, rule.geweke),
        "~MCSE ": flagged("mcse", row.mcse, row.most_mcse),
        "min": estimate(row.min, row.sd, width),
        "max": estimate(row.max, row.sd, width),
    }


def _note(row: ParameterRow) -> tuple[str, str]:
    if row.watched and row.note not in ("", "fixed", "undefined"):
        return f"! {row.note}", f"bold {BAD}"
    return row.note or ("" if row.watched else "not judged"), QUIET


class ParameterList(ListPanel):
    """A run's parameters. The monitor sorts and filters them; only the rows shown come here."""

    def __init__(self, run: WatchedRun) -> None:
        super().__init__(self._drawing, "parameters")
        # In a wide run every value of a sparkline is on a page of its own in the store.
        window = max(_SHORTEST_WINDOW, _WINDOW // (1 + run.overview.parameter_count // 1000))
        self.asked = TableQuery(window=window, lags=0)  # all but the offset and the limit
        self._opens_on_arrival = False  # enter was pressed before the cursor's row had been fetched
        self._run = run
        self._rows: dict[int, ParameterRow] = {}
        self._answered: TableQuery | None = None  # the old rows stay up until the new ones come
        self._judged = 0

    def reorder(self, **changes: Any) -> None:
        """Change the `sort`, `reverse` or `match`, and go to the first row."""
        self.asked = self.asked.model_copy(update=changes)
        self.index = self.top = 0
        self._opens_on_arrival = False

    def next_sort(self, step: int) -> None:
        """Sort by the next figure, or with a negative step by an earlier one."""
        sorts = list(_SORTS)
        self.reorder(sort=sorts[(sorts.index(self.asked.sort) + step) % len(sorts)], reverse=False)

    def open(self) -> None:
        """Open the cursor's row, now or when it comes."""
        current = self._answered == self.asked
        row = self._rows.get(self.index) if current else None
        self._opens_on_arrival = row is None and (not current or self.total > 0)
        if row and self.screen.is_active:
            names = [each.name for each in self._rows.values()]
            screen = self.app.get_screen("parameter", ParameterScreen)
            self.app.push_screen(screen.show(self._run, row.name, names))

    def cancel_opening(self) -> None:
        """Call this before typing begins, as another screen would take the rest as its keys."""
        self._opens_on_arrival = False

    def poll(self) -> Poll | None:
        """Fetches the rows on screen, and again at once when the status has newer figures."""
        judged = self._run.status.judged if self._run.status else 0
        arguments = (self.asked, self.top, self.page, judged)
        return Poll(self._fetch, self._receive, arguments) if self.page else None

    def _fetch(
        self, observer: Observer, asked: TableQuery, top: int, page: int, _: int
    ) -> ParameterTable:
        query = asked.model_dump() | {"offset": top, "limit": page}
        return observer.parameters(self._run.overview.id, **query)

    def _receive(self, answer: ParameterTable, asked: TableQuery, top: int, *_: int) -> None:
        if asked == self.asked:
            self._rows, self._answered = dict(enumerate(answer.rows, top)), asked
            self.total, self._judged = answer.total, answer.judged
            self.move()
            if self._opens_on_arrival:
                self.open()

    def _drawing(self, width: int, _: int) -> Drawing:
        asked, status = self.asked, self._run.status
        lines = self.marked(self._table(status, width)) if status else []
        if not self.total and self._answered == asked:
            lines += quiet("No parameter matches." if self._judged else _TOO_EARLY)
        forwards, backwards = _SORTS[asked.sort]
        title = line(("parameters", "bold"), f" · {backwards if asked.reverse else forwards}")
        if asked.match:
            title += line(" · matching ", (asked.match, ACCENT), (" (esc clears)", QUIET))
        place = f"{min(self.index + 1, self.total):,} of {self.total:,}"
        return Drawing(lines, title, f"{_LEGEND} · {place}")

    def _table(self, status: RunStatus, width: int) -> Lines:
        rows = [self._rows.get(index) for index in self.shown]
        figures = {"mean": 9, "sd": 8}
        if width >= 120:
            figures |= {"min": 9, "max": 9, "~MCSE ": 8}
        elif status.rule.within or status.rule.mcse:
            figures |= {"~MCSE ": 8}
        figures |= {"R-hat " if status.final else "~R-hat ": 7, "~ESS ": 6, "~Geweke ": 8}
        room = width - sum(figures.values()) - len(figures) - 1
        longest = max((cell_len(row.name) for row in rows if row), default=0)
        name = min(max(longest, room // 3, room - 48), max(room - 12, 8))
        last = f"last {min(self.asked.window, self._judged):,}" if self._judged else ""

        def cells(row: ParameterRow | None) -> Cells:
            if row is None:
                return {"name": ("…", QUIET)}
            note = _note(row)
            return parameter_cells(row, status) | {
                "name": (row.name, "" if row.watched else QUIET),
                last: note if note[0] else (charts.sparkline(row.sparkline, room - name), ACCENT),
            }

        widths = {"name": name, **figures, last: room - name}
        return table(widths, map(cells, rows), left=("name", last))


class ParameterScreen(TopScreen):
    """One parameter: its trace, histogram, autocorrelation and diagnostics over time."""

    BINDINGS: ClassVar[Bindings] = [
        key("up,k", "move(-1)", "parameter", "↑↓"),
        key("down,j", "move(1)"),
        key("c", "next_chain", "chain"),
        key("b", "toggle_burn_in", "burn-in"),
        *COMMON_KEYS,
    ]

    def show(self, run: WatchedRun, name: str, names: list[str]) -> Self:
        """Turn to a parameter. One screen serves them all, as it is slow to build."""
        self._run, self.title = run, name
        self._names = names  # the table's rows as they stood, since a live order shifts
        self._detail: ParameterDetail | None = None
        self._alone: int | None = None  # the one chain that is shown
        self._with_burn_in = True
        return self

    def compose(self) -> ComposeResult:
        def panel(draw: Callable[..., Drawing], id: str) -> Panel:
            def drawing(width: int, height: int) -> Drawing:
                if self._detail is None or self._run.status is None:
                    return Drawing(quiet("…"))
                return draw(self._detail, self._run.status, width, height)

            return Panel(drawing, id)

        yield from (self.header, panel(_figures, "figures"), panel(self._trace, "trace"))
        yield Horizontal(panel(_histogram, "histogram"), panel(_autocorrelation, "autocorrelation"))
        yield Horizontal(
            panel(partial(_history, charts.RHAT, "~R-hat"), "rhat"),
            panel(partial(_history, charts.GEWEKE, "~|Geweke|"), "geweke"),
            panel(partial(_history, charts.ESS, "~ESS"), "ess"),
        )
        yield self.footer

    def current_run(self) -> RunOverview:
        return self._run.overview

    def polls(self) -> tuple[Poll, Poll]:
        return self._run.poll(), Poll(self._fetch, self._receive, (self._run, self.title))

    def _fetch(self, observer: Observer, run: WatchedRun, name: str) -> ParameterDetail:
        return observer.parameter(run.overview.id, name, points=400)

    def _receive(self, detail: ParameterDetail, run: WatchedRun, name: str) -> None:
        if (run, name) == (self._run, self.title):
            self._detail = detail

    def action_move(self, rows: int, pages: int = 0) -> None:
        name = self._names[(self._names.index(self.title or "") + rows) % len(self._names)]
        if name != self.title:
            self.title, self._detail = name, None

    def action_next_chain(self) -> None:
        following = 0 if self._alone is None else self._alone + 1
        sent = len(self._detail.trace_low) if self._detail else 0
        self._alone = following if following < sent else None

    def action_toggle_burn_in(self) -> None:
        self._with_burn_in = not self._with_burn_in

    def _trace(
        self, detail: ParameterDetail, status: RunStatus, width: int, height: int
    ) -> Drawing:
        side_by_side = range(min(len(detail.trace_low), charts.lanes(width)))
        chains = side_by_side if self._alone is None else [self._alone]
        first = 0 if self._with_burn_in else detail.burn_in
        facts = [f"draws {first:,} to {detail.draws:,}"]
        if detail.burn_in:
            facts.append("burn-in hidden" if first else f"▲ burn-in {detail.burn_in:,}")
        if len(chains) < status.chain_count:
            facts.append(f"{len(chains)} of {status.chain_count:,} chains")
        lines = charts.trace(detail, chains, self._with_burn_in, width, height)
        return Drawing(lines, line(("trace", "bold"), *(f" · {fact}" for fact in facts)), _LEGEND)


def _figures(detail: ParameterDetail, status: RunStatus, width: int, _: int) -> Drawing:
    row = detail.row
    figures = parameter_cells(row, status, width=12)
    psrf, upper = (diagnostic("psrf", value, short=True) for value in (row.psrf, row.psrf_upper))
    figures["PSRF"] = f"{psrf} (to {upper})"
    text = line(" ")
    for heading, cell in list(figures.items())[: None if width >= 140 else 5]:
        # A diagnostic ends in a space or its flag.
        text += line((f" {heading.strip()} ", QUIET), cell, "" if heading.endswith(" ") else " ")
    return Drawing([text + line(" ", _note(row))])


def _histogram(detail: ParameterDetail, _: RunStatus, width: int, height: int) -> Drawing:
    outside = detail.histogram_outside
    note = f"{100 * outside:.2g}% lie further out" if outside else "after burn-in"
    return Drawing(charts.histogram(detail, width, height), "histogram", note)


def _autocorrelation(detail: ParameterDetail, status: RunStatus, *size: int) -> Drawing:
    band = charts.noise_band(detail, status.chain_count)
    note = f"last {detail.window:,} · noise ±{band:.2f}"
    return Drawing(charts.autocorrelation(detail, band, *size), "autocorrelation", note)


def _history(
    scale: charts.Scale, title: str, detail: ParameterDetail, status: RunStatus, *size: int
) -> Drawing:
    target = status.rule.target(scale.field, detail.name) or charts.NORMAL_95
    lines = charts.history(detail.history, scale, target, *size)
    if scale is charts.RHAT and status.final:  # the line of figures has the exact one
        return Drawing(lines, line((charts.UNRANKED, "bold")), "over time")
    return Drawing(lines, line((title, "bold"), " over time"))
