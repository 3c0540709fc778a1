"""A report that is rewritten while its run goes on.

Until the verdict, the page has the monitor's own figures and plots of a bounded sample, so a
rewrite costs the same on any day of a run.
"""

import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from streamdiag.analysis.printing import Column, Grid
from streamdiag.client.observer import Observer, Unreachable
from streamdiag.model.draws import Draws
from streamdiag.model.errors import AbandonedError, InputError, MonitorError
from streamdiag.model.names import columns_matching, is_parameter
from streamdiag.model.status import OUTSIDE_THE_DRAWS, Condition, ParameterRow, RunStatus
from streamdiag.model.text import diagnostic, duration, estimate, plural, printable
from streamdiag.model.verdict import Verdict
from streamdiag.views.report_page import Card, Check, Page, Painter, Reload, verdict_sentence
from streamdiag.views.run_draws import DrawSample, monitored_warmup
from streamdiag.views.run_text import (
    chain_cells,
    condition_cells,
    known_headings,
    line,
    outside_the_draws,
    time_left,
    troubled_first,
)
from streamdiag.views.sampler_plots import sampler_plots, warmup_plots
from streamdiag.views.shown import Shown

_ROWS, _PLOTTED, _MOST_SELECTED, _MOST_CHAINS = 40, 4, 24, 16
_KINDS = ("trace", "density", "rank")  # the others need every draw
_POLL_SECONDS = 1.0
_SHORTEST_PAUSE, _LONGEST_IDLE_PAUSE = 2.0, 600.0  # seconds
# A pause is this many times what the last page took to make: usually, and when there is news.
_PAUSE_PER_COST, _PAUSE_PER_COST_OF_NEWS = 10, 5
_PAUSE_PER_AGE = 0.02
_FIRST_COST = 1.0  # seconds; the first page is slow, and counts for no more than this
_GRACE_SECONDS = 60  # for a slow shared folder, and a reader's clock
_FINAL_SECONDS = 3600  # allowed for the full report, before the page says that it is stale
_NO_FINDINGS = "No fault found in the draws so far"
_STATES = {
    "waiting": "Waiting for draws",
    "warmup": "Warming up",
    "sampling": "Sampling",
    "idle": "Idle",
    "abandoned": "Abandoned",
}


def pause(cost: float, age: float, *, has_news: bool = False) -> float:
    """Seconds between two rewrites, from what the last one took and how old the run is."""
    if has_news:
        return _PAUSE_PER_COST_OF_NEWS * cost
    by_age = min(_PAUSE_PER_AGE * age, _LONGEST_IDLE_PAUSE)
    return max(_SHORTEST_PAUSE, _PAUSE_PER_COST * cost, by_age)


class Follower:
    """Use it in a `with` block. However that ends, the page that is left does not reload."""

    def __init__(
        self, observer: Observer, run: str, path: Path, patterns: Sequence[str] = ()
    ) -> None:
        opened = observer.open(run)
        assert opened.spec
        self.run, self._spec = opened.run, opened.spec
        self._observer, self._path = observer, path
        parameters = [*filter(is_parameter, self._spec.names)]
        chosen = sorted(columns_matching(parameters, patterns))[:_MOST_SELECTED]
        self._selected = [parameters[place] for place in chosen]
        self._sample = DrawSample(observer, self.run, self._spec)
        self._painter = Painter()
        self._page: Page | None = None  # the last, while it is the file's content
        self._trouble = ""

    def __enter__(self) -> Follower:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._page:
            why = f" {error}" if isinstance(error, InputError) else ""
            self._page.write(self._path, notice=f"This page is no longer updated.{why}")

    def finish(self, write_report: Callable[[], str]) -> str:
        """Put the full report in the page's place, and give what `write_report` says of it."""
        while True:
            try:
                said = write_report()
            except Unreachable as error:
                self._warn(error)
                time.sleep(_POLL_SECONDS)
                continue
            except InputError:
                if not self._page or self.run in {run.id for run in self._observer.runs()}:
                    raise
                return f"{self._page.headline} The run is deleted, so it gets no full report."
            self._page = None
            return said

    def until_verdict(self, *, keep_waiting: bool = False) -> Verdict:
        """Rewrite the page through any restart of the monitor, and any fault of the folder.

        Raises `AbandonedError` once all the samplers have gone, unless told to `keep_waiting`.
        """
        cost, written_at, known, has_written = 0.0, -np.inf, None, False
        while True:
            try:
                status = self._observer.status(self.run)
                if status.verdict:
                    self._announce(status.verdict)
                    return status.verdict
                news = status.state, status.rule, [each.kind for each in status.findings]
                is_over = status.state == "abandoned" and not keep_waiting
                due = pause(cost, status.seconds, has_news=news != known)
                if is_over or time.monotonic() >= written_at + due:
                    began = time.monotonic()
                    page = self.live_page(status)
                    cost, written_at = time.monotonic() - began, time.monotonic()
                    if not self._page:  # the first pays once for imports and the whole sample
                        cost = min(cost, _FIRST_COST)
                    self._page, known = page, news
                    page.write(self._path, _reload(pause(cost, status.seconds), cost))
                    has_written, self._trouble = True, ""
                if is_over:
                    raise AbandonedError(status.reason)
            except (MonitorError, OSError) as error:
                if not has_written:
                    raise
                self._warn(error)
            time.sleep(_POLL_SECONDS)

    def _announce(self, verdict: Verdict) -> None:
        """Put the verdict on the page at once, since a large run's full report takes minutes."""
        if self._page:
            headline = verdict_sentence(verdict)
            details = ["What follows is from before the verdict."]
            self._page = replace(
                self._page, state=verdict.status, headline=headline, details=details
            )
            notice = "The full report is being written."
            self._page.write(self._path, Reload(int(_SHORTEST_PAUSE), _FINAL_SECONDS), notice)

    def _warn(self, error: Exception) -> None:
        """Once for each trouble, however often it recurs."""
        if (trouble := printable(str(error))) == self._trouble:
            return
        self._trouble = trouble
        print(f"Warning: the page is not updated for now. {trouble}", file=sys.stderr)

    def live_page(self, status: RunStatus) -> Page:
        """The page of a run that has no verdict yet."""
        rows = self._observer.parameters(self.run, limit=_ROWS, lags=0).rows
        shown, painter = self._shown(status, [row.name for row in rows]), self._painter
        shape = f"{plural(status.chain_count, 'chain')}, "
        shape += plural(status.parameter_count, "parameter")
        page = Page(f"{status.name}: {shape}", status.state, _headline(status), status.chain_count)
        page.details = _details(status, shown.step)
        page.checks = [_check(each) for each in status.conditions]
        page.cards = [painter.finding(finding, shown) for finding in status.findings]
        page.warmup = painter.pictures(warmup_plots(shown))
        if not page.cards:
            page.cards = [self._without_findings(status, shown, page)]
        page.progress = _chains(status)
        if not (rows and shown.end):
            return page
        page.table = _estimates(rows)
        page.table_note = (
            f"Running estimates on draws {status.burn_in:,} to {status.judged:,}, worst first."
        )
        page.sampler = painter.pictures(sampler_plots(shown))
        named = Grid("", Column("", self._selected), [])
        plotted = named if self._selected else _estimates(rows[:_PLOTTED])
        places = range(len(plotted.names.cells))
        page.sections = [painter.section(shown, plotted, place, _KINDS) for place in places]
        page.sections_note = "The report that follows the verdict has more."
        return page

    def _without_findings(self, status: RunStatus, shown: Shown, page: Page) -> Card:
        blockers = [b for b in status.blockers if b.condition not in OUTSIDE_THE_DRAWS]
        reason = "" if status.reason in page.details else status.reason
        if not shown.end:
            first, page.warmup = page.warmup[:2], page.warmup[2:]
            return Card(_NO_FINDINGS, first, reason)
        card = self._painter.shortfall(_NO_FINDINGS, blockers, shown)
        return card._replace(message="The run has still to meet these:" if blockers else reason)

    def _shown(self, status: RunStatus, worst_first: list[str]) -> Shown:
        spec, length = self._spec, min(chain.draws for chain in status.chains)
        named = [name for each in status.findings for name in each.parameters[:_ROWS]]
        self._sample.update(length, {*worst_first, *named, *self._selected})
        warmup = monitored_warmup(self._observer, self.run, spec.names)
        values, names = self._sample.values, tuple(spec.named(self._sample.columns))
        draws = Draws(values, names, max_treedepth=spec.max_treedepth, warmup=warmup)
        lengths = [chain.warmup + chain.draws for chain in status.chains]
        burn_in = min(status.burn_in, length)
        return Shown(draws, burn_in, length, worst_first, self._sample.step, lengths)


def _reload(seconds: float, cost: float) -> Reload:
    """The page looks more often than it is rewritten, since news or the verdict may come first."""
    return Reload(int(np.clip(seconds / 4, 3, 30)), 2 * (seconds + cost) + _GRACE_SECONDS)


def _headline(status: RunStatus) -> str:
    state = _STATES.get(status.state, status.state)
    if status.draws:
        return f"{state}: no verdict yet, after {plural(status.draws, 'draw')} of each chain."
    if longest := max(chain.warmup for chain in status.chains):
        return f"{state}: no verdict yet, after up to {plural(longest, 'warm-up draw')}."
    return f"{state}: no verdict yet."


def _details(status: RunStatus, step: int) -> list[str]:
    details = [blocker.message for blocker in outside_the_draws(status.blockers)[:3]]
    times = [f"It began {duration(status.seconds)} ago", time_left(status)]
    details.append(f"{'; '.join(filter(None, times))}.")
    if step > 1:
        details.append(f"The plots show one draw in {step:,}.")
    return details


def _check(condition: Condition) -> Check:
    words = {heading: line(cell).plain for heading, cell in condition_cells(condition).items()}
    label, target, value = words["condition"], words["target"], words["value"]
    separator = ": " if target.startswith("p ") else " "
    figure = f"worst {value}, {words['worst']}" if condition.parameter else value
    return Check(f"{label}{separator}{target} ({figure})", condition.met)


def _chains(status: RunStatus) -> Grid:
    chosen = sorted(troubled_first(status)[:_MOST_CHAINS], key=lambda each: each.chain)
    rows = [*map(chain_cells, chosen)]
    names, *columns = (
        Column(heading, [line(row[heading]).plain for row in rows])
        for heading in known_headings(rows)
    )
    return Grid("", names, [columns])


def _estimates(rows: Sequence[ParameterRow]) -> Grid:
    columns = [
        Column("mean", [estimate(row.mean, row.sd) for row in rows]),
        Column("sd", [estimate(row.sd, row.sd) for row in rows]),
        Column("~MCSE", [diagnostic("mcse", row.mcse) for row in rows]),
        Column("~R-hat", [diagnostic("rhat", row.rhat, short=True) for row in rows]),
        Column("~ESS", [diagnostic("ess", row.ess) for row in rows]),
    ]
    return Grid("", Column("", [row.name for row in rows]), [columns])
