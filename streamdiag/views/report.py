"""A self-contained HTML report on finished draws, and its plots as matplotlib figures."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamdiag.analysis import contents
from streamdiag.analysis.judgement import KeptDraws
from streamdiag.analysis.printing import FLAG, Grid
from streamdiag.analysis.sources import as_draws
from streamdiag.analysis.summary import Summary, summary
from streamdiag.model.draws import Indices
from streamdiag.model.errors import needing
from streamdiag.model.finding import Finding, gravest_first
from streamdiag.model.names import column_named, columns_matching
from streamdiag.model.status import OUTSIDE_THE_DRAWS
from streamdiag.model.text import printable
from streamdiag.model.verdict import Blocker, unexplained
from streamdiag.views.pages import image_address, page_path, render
from streamdiag.views.plots import INK, KINDS, Series, UndefinedError, chain_colours, new_axes, plot

with needing("plot"):
    from matplotlib.colors import to_hex
    from matplotlib.figure import Figure

MOST_ROWS = 2000
# Unless parameters are named, plots stop at a number that keeps the page small and quick.
FEWEST_PLOTTED, MOST_PLOTTED, PLOTTED_VALUES = 12, 100, 5_000_000
_LOG_DENSITY_TITLES = {"lp__": "Log-target", "loglik__": "Log-likelihood"}

Progress = Callable[[list[int]], Iterable[int]]


class Picture(NamedTuple):
    title: str
    reading: str
    address: str = ""
    why_not: str = ""


class Section(NamedTuple):
    name: str
    figures: list[tuple[str, str]]  # its row of the summary table
    pictures: list[Picture]


def write_report(
    draws: Any,
    out: str | Path,
    *,
    names: Iterable[str] | None = None,
    parameters: str | Iterable[str] | None = None,
    burn_in: int | str = "auto",
    until: int | str | None = None,
    progress: Progress = iter,
    **options: Any,
) -> Summary:
    """Write the report on anything that `summary` takes, and return that summary.

    `parameters` chooses what is plotted, by name or pattern. The verdict always covers them all.
    `out` must end in .html. The other arguments are as for `summary`.
    """
    path = page_path(out)
    result = summary(draws, names, burn_in=burn_in, until=until, **options)
    patterns = [parameters] if isinstance(parameters, str) else list(parameters or ())
    plotted = _plotted(result, patterns)
    table = contents.estimates(result, result.worst_first[:MOST_ROWS], "")
    sections = [_section(result, place) for place in progress(plotted.tolist())]
    tests, remarks = _classical(result, plotted)
    verdict = result.source.verdict
    page = render(
        "report.html",
        summary=result,
        opening=[sentence.text for sentence in contents.opening(result)],
        findings=findings(result),
        blockers=_blockers(result),
        remarks=[
            each for each in contents.overall(result) if not (verdict and verdict.headline in each)
        ],
        table=table,
        tests=tests,
        test_remarks=remarks,
        colours=[to_hex(colour) for colour in chain_colours(result.chains)],
        log_densities=_log_densities(result),
        sections=sections,
        anchors={section.name: f"p{index}" for index, section in enumerate(sections)},
        selected=bool(patterns),
        flag=FLAG,
    )
    path.write_bytes(page)
    return result


def findings(result: Summary) -> list[Finding]:
    """Those of the draws shown, and of a verdict on the same draws. Each kind is given once."""
    verdict, shown = result.source.verdict, (result.burn_in, result.burn_in + result.draws)
    earlier = verdict.findings if verdict and (verdict.burn_in, verdict.draws) == shown else []
    return gravest_first({each.kind: each for each in (*earlier, *result.findings)}.values())


def _blockers(result: Summary) -> list[Blocker]:
    """From a verdict, only what the draws cannot show: its figures may be of other draws."""
    verdict = result.source.verdict
    outside = [
        blocker
        for blocker in (verdict.blockers if verdict else ())
        if blocker.condition in OUTSIDE_THE_DRAWS or blocker.is_max_divergences
    ]
    return outside + unexplained(result.judgement.blockers, findings(result))


def _plotted(result: Summary, patterns: list[str]) -> Indices:
    order = result.worst_first
    if patterns:
        return order[np.isin(order, list(columns_matching(result.names, patterns)))]
    affordable = PLOTTED_VALUES // max(result.source.values[:, :, 0].size, 1)
    return order[: min(max(affordable, FEWEST_PLOTTED), MOST_PLOTTED)]


def _series(kept: KeptDraws, name: str) -> Series:
    values, column = kept.source.values, column_named(kept.source.names, name)
    divergent = np.zeros(values.shape[1], np.bool_)
    if (flags := kept.spec.statistic("divergent__")) is not None:
        divergent = (values[:, :, flags] > 0).any(axis=0)
    return Series(np.ascontiguousarray(values[:, :, column]), kept.burn_in, divergent)


def _picture(kind: str, series: Series) -> Picture:
    title, _, reading = KINDS[kind]
    try:
        return Picture(title, reading, image_address(plot(kind, series)))
    except UndefinedError as why:
        return Picture(title, reading, why_not=str(why))


def _section(result: Summary, place: int) -> Section:
    name, row = result.names[place], contents.estimates(result, np.array([place]), "")
    figures = [(column.heading, column.cells[0]) for group in row.groups for column in group]
    series = _series(result, name)
    return Section(name, figures, [_picture(kind, series) for kind in KINDS])


def _log_densities(result: Summary) -> list[Picture]:
    reading = "It should climb to a plateau early, and to the same one in every chain."
    return [
        _picture("trace", _series(result, name))._replace(title=title, reading=reading)
        for name, title in _LOG_DENSITY_TITLES.items()
        if name in result.source.names
    ]


def _classical(result: Summary, plotted: Indices) -> tuple[list[Grid], list[str]]:
    """Only for the plotted parameters, since these tests cost three times all the rest."""
    names = tuple(result.names[place] for place in plotted)
    columns = [result.source.names.index(name) for name in names]
    subset = replace(
        result.source,
        values=result.source.values[:, :, columns],
        names=names,
        rule=None,
        verdict=None,
    )
    tested = summary(subset, burn_in=result.burn_in, all=True)
    parts = list(contents.classical(tested, np.arange(len(names))))
    skipped = [part.text for part in parts if not isinstance(part, Grid) and part.text]
    grids = [part for part in parts if isinstance(part, Grid)]
    return grids, [*contents.classical_remarks(tested), *skipped]


def figures(
    draws: Any,
    parameter: str,
    *,
    names: Iterable[str] | None = None,
    burn_in: int | str = "auto",
    until: int | str | None = None,
    **options: Any,
) -> dict[str, Figure]:
    """One column's trace, density, rank, autocorrelation, gelman and geweke plots.

    The other arguments are as for `summary`. An undefined plot says why.
    """
    kept = KeptDraws(as_draws(draws, names, **options), burn_in, until=until)
    series = _series(kept, parameter)
    found = {}
    for kind, (title, _, _) in KINDS.items():
        try:
            found[kind] = plot(kind, series)
        except UndefinedError as why:
            found[kind], axes = new_axes()
            axes.set_axis_off()
            axes.text(0.5, 0.5, str(why), ha="center", size=9, color=INK)
        heading = f"{title}: {printable(parameter)}"
        found[kind].axes[0].set_title(
            heading, loc="center", size=9, pad=3, parse_math=False, usetex=False
        )
    return found
