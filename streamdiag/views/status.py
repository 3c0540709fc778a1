"""One look at a monitor's runs, for a terminal. Users' text goes in `Text`, never in markup."""

from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.table import Table
from rich.text import Text

from streamdiag.model.status import Condition, ParameterTable, RunOverview, RunStatus
from streamdiag.model.text import duration, number, plural, printable, size

_MOST_CHAINS = 16
_MOST_BLOCKERS = 6
_DIGITS = {"rhat": ".4f", "psrf": ".4f", "trend": ".2g", "slow": ".2g", "mcse": ".3g"}
_STYLES = {"converged": "green", "suspect": "yellow", "failed": "red", "damaged": "red"}


def console(*, stderr: bool = False) -> Console:
    return Console(highlight=False, stderr=stderr)


def runs_view(runs: Sequence[RunOverview]) -> RenderableType:
    if not runs:
        return Text("No runs yet. Try `streamdiag demo`.")
    rows = []
    seen: set[str] = set()
    for run in runs:
        rows.append(
            (
                run.id if run.name in seen else run.name,  # a name means its newest run
                run.state,
                f"{run.chain_count:,} x {run.draws:,}",
                f"{run.progress:.0%}",
                number(run.draws_per_second, ",.0f"),
                duration(run.seconds_left),
                size(run.bytes_on_disk),
            )
        )
        seen.add(run.name)
    return _table(("run", "state", "draws", "done", "draws/s", "left", "disk"), rows, words=2)


def run_view(status: RunStatus, parameters: ParameterTable) -> RenderableType:
    parts = [headline(status), _chains(status), conditions_view(status)]
    if parameters.rows:
        parts.append(_parameters(parameters))
    return Group(*(item for part in parts for item in (part, Text())), _blockers(status))


def headline(status: RunOverview) -> Text:
    text = Text.assemble(
        (printable(status.name), "bold"),
        " ",
        (status.state, _STYLES.get(status.state, "cyan")),
        f": {plural(status.chain_count, 'chain')} x {plural(status.draws, 'draw')}",
        f" in {duration(status.seconds)}, {size(status.bytes_on_disk)} on disk",
    )
    if status.seconds_left is not None:
        text.append(f", about {duration(status.seconds_left)} left")
    return text


def conditions_view(status: RunStatus) -> RenderableType:
    if not status.conditions:
        return Text("No figures yet: they need a draw after warm-up from every chain.")
    headings = ("condition", "worst parameter", "value", "target", "met")
    return _table(headings, map(_condition_row, status.conditions), words=2)


def _condition_row(each: Condition) -> tuple[str, ...]:
    digits = _DIGITS.get(each.condition, ".2f" if each.condition == "geweke" else ",.0f")
    return (
        each.label,
        each.parameter or "",
        "~" * each.estimate + number(each.value, digits),
        f"{'>=' if each.at_least else '<='} {each.target:,.{2 if each.target < 1 else 7}g}",
        "yes" if each.met else "NO",
    )


def _chains(status: RunStatus) -> RenderableType:
    rows = [
        (
            str(chain.chain),
            chain.phase,
            f"{chain.warmup:,}",
            f"{chain.draws:,}",
            number(chain.draws_per_second, ",.1f"),
            number(chain.acceptance, ".2f"),
            number(chain.divergences, ","),
            number(chain.ebfmi, ".2f"),
        )
        for chain in status.chains[:_MOST_CHAINS]
    ]
    headings = ("chain", "phase", "warm-up", "draws", "draws/s", "accept", "divergent", "E-BFMI")
    table = _table(headings, rows, words=2)
    hidden = len(status.chains) - len(rows)
    return Group(table, Text(f"and {hidden:,} more chains")) if hidden else table


def _parameters(table: ParameterTable) -> RenderableType:
    rows = [
        (
            row.name,
            number(row.mean),
            number(row.sd, ".3g"),
            row.note or number(row.rhat, ".3f"),
            number(row.psrf, ".3f"),
            number(row.ess, ",.0f"),
            number(row.geweke, ".1f"),
            number(row.autocorrelation[1] if len(row.autocorrelation) > 1 else None, ".2f"),
        )
        for row in table.rows
    ]
    headings = ("parameter", "mean", "sd", "~R-hat", "PSRF", "~ESS", "Geweke", "lag 1")
    note = (
        f"{len(rows):,} of {table.total:,}, worst first, on draws {table.burn_in:,} to "
        f"{table.judged:,}; ~ marks an estimate."
    )
    return Group(_table(headings, rows, words=1), Text(note, "dim"))


def _blockers(status: RunStatus) -> Text:
    lines = [f"  {blocker.message}" for blocker in status.blockers[:_MOST_BLOCKERS]]
    if (hidden := len(status.blockers) - len(lines)) > 0:
        lines.append(f"  and {hidden:,} more; --json lists them.")
    if status.verdict:
        lines = [status.verdict.headline, *lines, *status.verdict.remarks]
    else:
        lines = ["What blocks the stop:", *lines] if lines else [status.reason]
    return Text("\n".join(map(printable, lines)))


def _table(headings: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> Table:
    """The first `words` columns are text, which folds; the rest are numbers, which never do."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for place, heading in enumerate(headings):
        if place < words:
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table
