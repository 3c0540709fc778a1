"""One parameter: its trace, histogram, autocorrelation and diagnostics over time."""

from collections.abc import Callable
from functools import partial
from typing import Any

from textual.containers import Horizontal, Vertical
from textual.widget import Widget

from streamdiag.model.status import ParameterDetail, RunStatus
from streamdiag.views.top import charts
from streamdiag.views.top.cells import QUIET, line
from streamdiag.views.top.panel import Drawing, Panel
from streamdiag.views.top.parameter_panels import LEGEND, parameter_figures
from streamdiag.views.top.questions import OneParameter, OneRun, ParameterQuestion, RunQuestion
from streamdiag.views.top.view import Host, Key, View, stop_key

Chart = Callable[[ParameterDetail, int, int], Drawing]


class ParameterView(View):
    def __init__(self, host: Host, status: RunStatus, name: str, neighbours: list[str]) -> None:
        super().__init__(host)
        self.crumb = name
        self._status = status
        self._neighbours = neighbours  # the table's rows as they stood, since a live order shifts
        self._detail: ParameterDetail | None = None
        self._alone: int | None = None  # the one chain that is shown
        self._with_burn_in = True

    def layout(self) -> Widget:
        def panel(title: str, chart: Chart, id: str, framed: bool = True) -> Panel:
            def draw(width: int, height: int) -> Drawing:
                if self._detail is None:
                    return Drawing([line(("…", QUIET))], title)
                drawing = chart(self._detail, width, height)
                drawing.title = line((title, "bold")) + drawing.title
                return drawing

            return Panel(draw, id, framed=framed)

        return Vertical(
            panel("", self._figures, "figures", framed=False),
            panel("trace", self._trace, "trace"),
            Horizontal(
                panel("histogram", _histogram, "histogram"),
                panel("autocorrelation", self._autocorrelation, "autocorrelation"),
            ),
            Horizontal(
                panel("~R-hat", partial(self._history, charts.RHAT), "rhat"),
                panel("~|Geweke|", partial(self._history, charts.GEWEKE), "geweke"),
                panel("~ESS", partial(self._history, charts.ESS), "ess"),
            ),
        )

    def keys(self) -> list[Key]:
        return [
            Key("up k", partial(self._step, -1), "↑↓", "parameter"),
            Key("down j", partial(self._step, 1)),
            Key("c", self._next_chain, "c", "chain"),
            Key("b", self._toggle_burn_in, "b", "burn-in"),
            *stop_key(self.host, self._status),
        ]

    def questions(self) -> tuple[RunQuestion, ParameterQuestion]:
        return OneRun(self._status.id, 0), OneParameter(self._status.id, self.crumb)

    def receive(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None:
        if isinstance(question, OneRun) and question.run == self._status.id:
            self._status = answer[0]
        elif isinstance(question, OneParameter) and question == self.questions()[1]:
            self._detail = answer

    def _step(self, by: int) -> None:
        place = (self._neighbours.index(self.crumb) + by) % len(self._neighbours)
        if self._neighbours[place] != self.crumb:
            self.crumb, self._detail = self._neighbours[place], None

    def _next_chain(self) -> None:
        following = 0 if self._alone is None else self._alone + 1
        sent = len(self._detail.trace_low) if self._detail else 0
        self._alone = following if following < sent else None

    def _toggle_burn_in(self) -> None:
        self._with_burn_in = not self._with_burn_in

    def _figures(self, detail: ParameterDetail, width: int, _: int) -> Drawing:
        return Drawing(parameter_figures(detail.row, self._status, width))

    def _trace(self, detail: ParameterDetail, width: int, height: int) -> Drawing:
        side_by_side = range(min(len(detail.trace_low), charts.lanes(width)))
        chains = side_by_side if self._alone is None else [self._alone]
        first = 0 if self._with_burn_in else detail.burn_in
        facts = [f"draws {first:,} to {detail.draws:,}"]
        if detail.burn_in:
            facts.append(f"▲ burn-in {detail.burn_in:,}" if not first else "burn-in hidden")
        if len(chains) < self._status.chain_count:
            facts.append(f"{len(chains)} of {self._status.chain_count:,} chains")
        lines = charts.trace(detail, chains, self._with_burn_in, width, height)
        return Drawing(lines, line(*(f" · {fact}" for fact in facts)), LEGEND)

    def _autocorrelation(self, detail: ParameterDetail, width: int, height: int) -> Drawing:
        band = charts.noise_band(detail, self._status.chain_count)
        lines = charts.autocorrelation(detail, band, width, height)
        return Drawing(lines, note=f"last {detail.window:,} · noise ±{band:.2f}")

    def _history(self, scale: charts.Scale, detail: ParameterDetail, *size: int) -> Drawing:
        target = getattr(self._status.rule, scale.field) or charts.NORMAL_95
        return Drawing(charts.history(detail.history, scale, target, *size), line(" over time"))


def _histogram(detail: ParameterDetail, width: int, height: int) -> Drawing:
    outside = detail.histogram_outside
    note = f"{100 * outside:.2g}% lie further out" if outside else "after burn-in"
    return Drawing(charts.histogram(detail, width, height), note=note)
