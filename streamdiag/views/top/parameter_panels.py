"""What is shown of parameters: the table, and one parameter's figures."""

from collections.abc import Sequence

from streamdiag.model.status import ParameterRow, RunStatus
from streamdiag.model.text import number
from streamdiag.views.top.cells import (
    ACCENT,
    BAD,
    QUIET,
    WARN,
    Cell,
    Column,
    Lines,
    count,
    figure,
    headings,
    line,
    rhat,
    row,
)
from streamdiag.views.top.plot import sparkline
from streamdiag.views.top.run_panels import PASSED

LEGEND = "~ estimate · ! misses the rule"


def _flagged(text: str, misses: bool) -> Cell:
    return (f"{text}!", f"bold {WARN}") if misses else f"{text} "


def _diagnostics(parameter: ParameterRow, status: RunStatus) -> list[Cell]:
    # Once the exact figures have passed, an estimate that falls short is no miss.
    rule, judged = status.rule, parameter.watched and status.state not in PASSED

    def over(value: float | None, limit: float | None) -> bool:
        return judged and value is not None and limit is not None and abs(value) > limit

    return [
        _flagged(rhat(parameter.rhat), over(parameter.rhat, rule.rhat)),
        _flagged(count(parameter.ess), over(rule.ess, parameter.ess)),
        _flagged(_score(parameter.geweke), over(parameter.geweke, rule.geweke)),
    ]


def _score(z: float | None) -> str:
    return number(z, ".2f") if abs(z or 0) < 100 else figure(z, 7)


def _note(parameter: ParameterRow) -> Cell:
    blocks = parameter.watched and parameter.note not in ("", "fixed", "undefined")
    if blocks:
        return f"! {parameter.note}", f"bold {BAD}"
    return parameter.note or "not judged" * (not parameter.watched), QUIET


def parameter_table(
    rows: Sequence[ParameterRow | None], status: RunStatus, window: int, width: int
) -> Lines:
    """The headings, and a line a parameter; None is a row that has not arrived."""
    wide = width >= 120
    figures = [
        Column("mean", 9),
        Column("sd", 8),
        Column("min", 9 * wide),
        Column("max", 9 * wide),
        Column("~MCSE", 8 * wide),
        Column("~R-hat ", 7),
        Column("~ESS ", 6),
        Column("~Geweke ", 8),
    ]
    room = width - sum(column.width + 1 for column in figures if column.width) - 1
    longest = max((len(parameter.name) for parameter in rows if parameter), default=0)
    name = min(max(longest, room // 3, room - 48), room - 12)
    columns = [
        Column("name", name, "<"),
        *figures,
        Column(f"last {window:,}" if window else "", room - name, "<"),
    ]
    lines = [headings(columns)]
    for parameter in rows:
        if parameter is None:
            lines.append(line(("…", QUIET)))
            continue
        cells: list[Cell] = [(parameter.name, "" if parameter.watched else QUIET)]
        cells += [figure(parameter.mean, 9, parameter.sd), figure(parameter.sd, 8)]
        cells += [figure(parameter.min), figure(parameter.max), figure(parameter.mcse, 7)]
        note = _note(parameter)
        last = note if note[0] else (sparkline(parameter.sparkline, room - name), ACCENT)
        lines.append(row(columns, [*cells, *_diagnostics(parameter, status), last]))
    return lines


def parameter_figures(parameter: ParameterRow, status: RunStatus, width: int) -> Lines:
    r_hat, ess, geweke = _diagnostics(parameter, status)
    pairs: list[tuple[str, Cell]] = [
        ("mean", figure(parameter.mean, 12, parameter.sd) + " "),
        ("sd", figure(parameter.sd) + " "),
        ("~R-hat", r_hat),
        ("~ESS", ess),
        ("~Geweke", geweke),
    ]
    if width >= 140:
        pairs += [
            ("~MCSE", figure(parameter.mcse) + " "),
            ("PSRF", f"{rhat(parameter.psrf)} (to {rhat(parameter.psrf_upper)}) "),
            ("range", f"{figure(parameter.min)} to {figure(parameter.max)} "),
        ]
    cells = [cell for label, value in pairs for cell in ((f" {label} ", QUIET), value)]
    return [line(" ", *cells, " ", _note(parameter))]
