"""A self-contained HTML report on finished draws, and its plots as matplotlib figures."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.analysis import contents
from streamdiag.analysis.judgement import KeptDraws, end_of
from streamdiag.analysis.printing import FLAG, Grid
from streamdiag.analysis.sources import as_draws
from streamdiag.analysis.summary import Summary, summary
from streamdiag.client.run import Run
from streamdiag.model.draws import Draws, Indices
from streamdiag.model.errors import needing
from streamdiag.model.finding import ADVISORY, Finding, gravest_first
from streamdiag.model.names import column_named, columns_matching, is_parameter
from streamdiag.model.status import OUTSIDE_THE_DRAWS, RunStatus
from streamdiag.model.text import diagnostic, plural
from streamdiag.model.verdict import Verdict, unexplained
from streamdiag.model.warmup import WarmupColumns, padded
from streamdiag.stats.energy import LOWEST_EBFMI
from streamdiag.tracking.tracker import checked_warmup
from streamdiag.views.evidence import mixing_plots, overview_plot
from streamdiag.views.pages import page_path
from streamdiag.views.plots import KINDS, Series, UndefinedError, clear, label, new_axes, note, plot
from streamdiag.views.report_page import Card, Check, Page, Painter, verdict_sentence
from streamdiag.views.run_draws import monitored_warmup
from streamdiag.views.sampler_plots import sampler_plots, warmup_plots
from streamdiag.views.shown import Shown

with needing("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_ROWS = 2000
# Unless parameters are named, plots stop at a number that keeps the page small and quick.
FEWEST_PLOTTED, MOST_PLOTTED, PLOTTED_VALUES = 12, 100, 5_000_000
NO_VERDICT = "No verdict yet: the run has not finished."

Progress = Callable[[list[int]], Iterable[int]]


def write_report(
    draws: Any,
    out: str | Path,
    *,
    names: Iterable[str] | None = None,
    parameters: str | Iterable[str] | None = None,
    burn_in: int | str = "auto",
    until: int | str | None = None,
    progress: Progress = iter,
    status: RunStatus | None = None,
    **options: Any,
) -> Summary:
    """Write the report on anything that `summary` takes, and return that summary.

    `parameters` chooses what is plotted, by name or pattern. The verdict always covers them all.
    `out` must end in .html. `status` is that of the run whose `Draws` are given, and adds what only
    its monitor knows. The other arguments are as for `summary`.
    """
    path = page_path(out)
    status = draws.status() if isinstance(draws, Run) else status
    result = summary(draws, names, burn_in=burn_in, until=until, **options)
    shown = Shown.of(result, [result.names[place] for place in result.worst_first])
    lengths = [chain.warmup + chain.draws for chain in status.chains] if status else []
    shown = replace(shown, draws=_with_warmup(shown.draws, draws, names), lengths=lengths)
    patterns = [parameters] if isinstance(parameters, str) else list(parameters or ())
    _page(result, shown, status, patterns, progress).write(path)
    return result


def parameter_figure(
    draws: Any,
    name: str,
    *,
    warmup: ArrayLike | None = None,
    names: Iterable[str] | None = None,
    burn_in: int | str = "auto",
    until: int | str | None = None,
    **options: Any,
) -> Figure:
    """The report's six plots of one column, as a figure that a notebook displays.

    `warmup` is (chains, draws, columns); a run, a file or a tree brings its own. The other
    arguments are as for `summary`. An undefined plot says why.
    """
    series = _series(draws, name, names, burn_in, until, options, warmup)
    figure, panels = new_axes(2, 3, titled=True)
    for axes, kind in zip(panels, KINDS, strict=True):
        _draw_titled(axes, kind, series)
    return figure


def figures(
    draws: Any,
    parameter: str,
    *,
    names: Iterable[str] | None = None,
    burn_in: int | str = "auto",
    until: int | str | None = None,
    **options: Any,
) -> dict[str, Figure]:
    """One column's trace, density, rank, autocorrelation, gelman and geweke plots, a figure each.

    The other arguments are as for `summary`. An undefined plot says why.
    """
    series, found = _series(draws, parameter, names, burn_in, until, options), {}
    for kind in KINDS:
        found[kind], (axes,) = new_axes(titled=True)
        _draw_titled(axes, kind, series)
    return found


def _draw_titled(axes: Axes, kind: str, series: Series) -> None:
    """A figure has no caption, so it holds its title, and the reason if the plot is undefined."""
    chosen = plot(kind, series)
    try:
        with np.errstate(all="ignore"):
            chosen.draw(axes)
    except UndefinedError as why:
        clear(axes)
        axes.set_axis_off()
        note(axes, str(why), 0.5, 0.5, ha="center", size=9)
    axes.title.set_text(f"{chosen.title}: {label(series.name)}")


def _series(
    source: Any,
    name: str,
    names: Iterable[str] | None,
    burn_in: int | str,
    until: int | str | None,
    options: dict[str, Any],
    warmup: ArrayLike | None = None,
) -> Series:
    """One column of anything that `summary` takes, with its warm-up."""
    if isinstance(source, Run) and names is None and warmup is None and not options:
        return _series_of_run(source, name, burn_in, until)
    draws = _with_warmup(as_draws(source, names, **options), source, names)
    if given := checked_warmup(warmup, draws.values):
        draws = replace(draws, warmup=WarmupColumns(lambda: (draws.names, padded(given))))
    name = draws.names[column_named(draws.names, name)]
    return Shown.of(KeptDraws(draws, burn_in, until=until)).series(name, with_warmup=True)


def _series_of_run(run: Run, name: str, burn_in: int | str, until: int | str | None) -> Series:
    """Only the column and its divergences are read, so the burn-in is the one that the run has."""
    name, status = run.names[column_named(run.names, name)], run.status()
    # `KeptDraws` needs a parameter, and the column may be a sampler's statistic.
    wanted = {name, "divergent__", next(filter(is_parameter, run.names))}
    names = tuple(each for each in run.names if each in wanted)
    draws = Draws(run.draws(all=True, names=names), names, verdict=status.verdict)
    if burn_in == "auto":
        own = (status.verdict or status).burn_in
        burn_in = own if own < end_of(draws, until) else 0
    kept = KeptDraws(_with_warmup(draws, run, None), burn_in, until=until)
    return Shown.of(kept).series(name, with_warmup=True)


def _with_warmup(draws: Draws, source: Any, names: Iterable[str] | None) -> Draws:
    """The draws that were read from `source`, with a run's warm-up too."""
    if names is not None:  # the warm-up's columns are known only by the source's own names
        return replace(draws, warmup=None)
    if not isinstance(source, Run):
        return draws
    if any(run.id == source.id for run in source.observer.runs(source.name)):
        return replace(draws, warmup=monitored_warmup(source.observer, source.id, source.names))
    # A run with `keep=False` is deleted once its draws are read, and has a copy in memory.
    return replace(draws, warmup=WarmupColumns(lambda: (source.names, source.draws(warmup=True))))


def _verdict_of_range(result: Summary) -> Verdict | None:
    """The run's verdict, if it is on the draws that are shown."""
    verdict, shown = result.source.verdict, (result.burn_in, result.burn_in + result.draws)
    return verdict if verdict and (verdict.burn_in, verdict.draws) == shown else None


def findings(result: Summary, status: RunStatus | None = None) -> list[Finding]:
    """Those of the draws shown, and of a verdict on the same draws. Each kind is given once."""
    earlier = verdict.findings if (verdict := _verdict_of_range(result)) else []
    speeds = [each for each in (status.findings if status else ()) if each.kind == "slow_chain"]
    found = (*speeds, *earlier, *result.findings)
    return gravest_first({each.kind: each for each in found}.values())


def _conclusion(result: Summary, status: RunStatus | None = None) -> tuple[str, str, list[str]]:
    """The state, its sentence, and any sentences that qualify it.

    If the run passed but these draws judged alone do not, the heading is their judgement.
    """
    judgement, verdict = result.judgement, result.source.verdict
    if status and not verdict:
        so_far = f"The draws so far, judged as if they were all: {judgement.sentence}"
        return "sampling" if status.verdict else status.state, NO_VERDICT, [so_far]
    if not verdict:
        return judgement.status, judgement.sentence, []
    if not _verdict_of_range(result) or (verdict.passed and judgement.status != verdict.status):
        return judgement.status, judgement.sentence, [f"The run's verdict was {verdict.headline}."]
    if verdict.passed:
        return verdict.status, verdict_sentence(verdict), []
    return (
        verdict.status,
        verdict_sentence(verdict),
        [f"These draws were also judged alone. {judgement.sentence}"],
    )


def _page(
    result: Summary, shown: Shown, status: RunStatus | None, patterns: list[str], progress: Progress
) -> Page:
    plotted, count = _plotted(result, patterns), len(result.names)
    page, listed = _headed_page(result, status), result.worst_first[:MOST_ROWS]
    page.table = contents.estimates(result, listed, "")
    page.errors = contents.errors(result, listed)
    page.table_note = (
        f"{_selection(len(listed), count)}. "
        f"{FLAG} marks a miss; bulk and tail are effective sample sizes."
    )
    page.sections_note = "As selected." if patterns else f"{_selection(len(plotted), count)}."
    if len(plotted) < count and not patterns:
        page.sections_note += " --parameters selects others."
    # Plotting keeps only one core busy, so the classical tests are worked out meanwhile.
    with ThreadPoolExecutor(1) as pool:
        tests, painter = pool.submit(_classical, result, plotted), Painter()
        _add_cards(page, result, findings(result, status), shown, painter)
        page.sampler = painter.pictures(sampler_plots(shown))
        page.warmup = painter.pictures(warmup_plots(shown))
        rows, places = contents.estimates(result, plotted, ""), progress([*range(len(plotted))])
        page.sections = [painter.section(shown, rows, place, KINDS) for place in places]
    page.tests, page.test_remarks = tests.result()
    return page


def _headed_page(result: Summary, status: RunStatus | None) -> Page:
    """With its sentences and checks, and no plots or tables yet."""
    title, *opening = (each.text for each in contents.opening(result))
    state, headline, qualifiers = _conclusion(result, status)
    verdict, notes = result.source.verdict, list(result.source.notes)
    # From a run, only what the draws cannot show: its figures may be of other draws.
    run = verdict or status
    unmet = [
        blocker.message
        for blocker in (run.blockers if run else ())
        if blocker.condition in OUTSIDE_THE_DRAWS or blocker.is_max_divergences
    ]
    details = [*unmet[:3], *qualifiers, *(each for each in opening if each not in notes)]
    checks = [Check(*each) for each in result.judgement.checks]
    page = Page(title, state, headline, result.chains, details, notes=notes, checks=checks)
    page.remarks = [
        each for each in contents.overall(result) if not (verdict and verdict.headline in each)
    ]
    return page


def _selection(shown: int, count: int) -> str:
    return (
        f"The worst {shown:,} of {plural(count, 'parameter')}" if shown < count else "Worst first"
    )


def _add_cards(
    page: Page, result: Summary, found: list[Finding], shown: Shown, painter: Painter
) -> None:
    """The causes of any trouble. Where there is none, the misses or the evidence of health."""
    page.cards = [painter.finding(finding, shown) for finding in found]
    is_explained = any(finding.kind not in ADVISORY for finding in found)
    blockers = unexplained(result.judgement.blockers, found)
    if is_explained:
        page.checks += [Check(fault.message, False) for fault in result.judgement.faults[:6]]
    elif blockers:
        page.cards.insert(0, painter.shortfall("What is not met", blockers, shown))
    elif result.judgement.status == "converged":
        page.cards.insert(0, _health(result, page.checks, shown, painter))
        page.checks = []


def _health(result: Summary, checks: list[Check], shown: Shown, painter: Painter) -> Card:
    checks = list(checks)
    if "divergent__" in shown and not shown.divergent[:, shown.burn_in :].any():
        checks.append(Check("No divergences", True))
    if (fractions := result.check.energy_fractions(result.burn_in)) is not None:
        lowest = float(np.fmin.reduce(fractions))
        text = f"E-BFMI >= {LOWEST_EBFMI} holds (worst {diagnostic('ebfmi', lowest)})"
        checks += [Check(text, True)] if lowest >= LOWEST_EBFMI else []
    judged = result.judged & result.varies
    ess = np.fmin(result["ess_bulk"], result["ess_either_tail"])[judged]
    least = result.spec.least_ess[result.spec.parameters][judged]
    overview = overview_plot(ess, least, result["rhat"][judged], result.rule.rhat)
    weakest = mixing_plots(shown, shown.worst_first[0])[0]
    weakest = weakest._replace(reading=f"It is the nearest to a miss. {weakest.reading}")
    return Card(
        "These draws meet every check", painter.pictures([overview, weakest]), checks=checks
    )


def _plotted(result: Summary, patterns: list[str]) -> Indices:
    order = result.worst_first
    if patterns:
        return order[np.isin(order, list(columns_matching(result.names, patterns)))]
    affordable = PLOTTED_VALUES // max(result.source.values[:, :, 0].size, 1)
    return order[: min(max(affordable, FEWEST_PLOTTED), MOST_PLOTTED)]


def _classical(result: Summary, plotted: Indices) -> tuple[list[Grid], list[str]]:
    """Only for the plotted parameters, since these tests cost three times all the rest."""
    names = tuple(result.names[place] for place in plotted)
    columns = [result.source.names.index(name) for name in names]
    subset = replace(
        result.source,
        values=result.source.values.take(columns, axis=2),
        names=names,
        rule=None,
        verdict=None,
    )
    tested = summary(
        subset,
        burn_in=result.burn_in,
        all=True,
        chains=result.chains,
        geweke_fractions=result.fractions,
    )
    parts = list(contents.classical(tested, np.arange(len(names))))
    skipped = [part.text for part in parts if not isinstance(part, Grid) and part.text]
    grids = [part for part in parts if isinstance(part, Grid)]
    return grids, [*contents.classical_remarks(tested), *skipped]
