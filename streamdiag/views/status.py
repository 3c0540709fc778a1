"""What `streamdiag status` prints: the list of runs, or one run in full."""

from collections.abc import Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from streamdiag.model.status import (
    RUNNING,
    ParameterRow,
    ParameterTable,
    RunOverview,
    RunStatus,
    reason_unless_finding,
)
from streamdiag.model.text import (
    date,
    diagnostic,
    estimate,
    listing,
    number,
    plural,
    printable,
    short_count,
    size,
)
from streamdiag.model.verdict import beside_findings, worst_of_each_kind
from streamdiag.views.palette import QUIET, STATES
from streamdiag.views.run_text import (
    MOST_CAUSES,
    SAMPLER_HEADINGS,
    UNFINISHED,
    Cells,
    chain_cells,
    condition_cells,
    finding_text,
    headline,
    known_headings,
    line,
    marked_list,
    rhat_cell,
    settings_lines,
    share_done,
    time_left_cell,
    troubled_first,
    words_and_style,
)

_MOST_CHAINS = 16
_MOST_BLOCKERS = 6
_MOST_RUNS = 50  # and every live one
_ROOM_FOR_NAMES = 20
_LEFT_ALIGNED = ("id", "started", "state")


def runs_view(runs: Sequence[RunOverview], *, everything: bool = False) -> RenderableType:
    """The gravest findings, the progress of live runs, a line for each run, and their total size.

    `runs` come newest first. Print it with `crop=False`, so that no id or name is cut short.
    """
    if not runs:
        return Text("No runs yet. Try `streamdiag demo`.")
    newest = {run.name: run.id for run in reversed(runs)}

    def label(run: RunOverview) -> str:
        return run.name if newest[run.name] == run.id else f"{run.name} ({run.id})"

    shown = [
        run
        for place, run in enumerate(runs)
        if everything or place < _MOST_RUNS or run.state in RUNNING
    ]
    troubled = sorted((run for run in shown if run.cause), key=lambda x: x.state not in UNFINISHED)
    causes = [line((f"{label(run)}: ", "bold"), run.cause) for run in troubled[:MOST_CAUSES]]
    if more := [label(run) for run in troubled[MOST_CAUSES:]]:
        causes.append(line(f"Also with findings: {listing(more)}."))
    parts: list[RenderableType] = [marked_list(causes)] if causes else []
    if live := [_progress_cells(run, label(run)) for run in shown if run.state in RUNNING]:
        parts.append(_RunLines(live))
    total = f"{plural(len(runs), 'run')}, {size(sum(run.bytes_on_disk for run in runs))} in total."
    if hidden := len(runs) - len(shown):
        total += f" Add --all to see the {hidden:,} not shown."
    return _paragraphs(
        [*parts, _RunLines([*map(_stored_cells, shown)], optional="draws"), Text(total)]
    )


def _progress_cells(run: RunOverview, label: str) -> Cells:
    return {
        "state": (run.state, STATES[run.state][1]),
        "draws": f"{run.chain_count:,} x {run.draws:,}",
        "done": share_done(run),
        "draws/s": short_count(run.draws_per_second),
        "left": time_left_cell(run),
        "run": label,
    }


def _stored_cells(run: RunOverview) -> Cells:
    """A run's line in the list of all runs."""
    return {
        "id": run.id,
        "started": date(run.started),
        "state": (run.state, STATES[run.state][1]),
        "draws": f"{run.chain_count:,} x {run.draws:,}" if run.chain_count else "-",
        "disk": size(run.bytes_on_disk),
        "run": run.name,
    }


class _RunLines:
    """A table with one whole line for each run, since `Table` folds ids and is slow on thousands.

    The name comes last, where a long one moves no other column. The `optional` column is left out
    if it leaves too little room for the names.
    """

    def __init__(self, rows: Sequence[Cells], optional: str = "") -> None:
        self._rows, self._optional = rows, optional

    def __rich_console__(self, screen: Console, options: ConsoleOptions) -> RenderResult:
        columns = {
            heading: [(heading, "bold"), *(words_and_style(row[heading]) for row in self._rows)]
            for heading in self._rows[0]
        }
        widths = {h: max(len(words) for words, _ in cells) for h, cells in columns.items()}
        widths["run"] = min(widths["run"], _ROOM_FOR_NAMES)
        if sum(widths.values()) + 2 * (len(widths) - 1) > options.max_width:
            columns.pop(self._optional, None)
        forms = [
            "{}" if h == "run" else f"{{:{'<' if h in _LEFT_ALIGNED else '>'}{widths[h]}}}  "
            for h in columns
        ]
        for cells in zip(*columns.values(), strict=True):
            for form, (words, style) in zip(forms, cells, strict=True):
                yield Segment(form.format(words), Style.parse(style) if style else None)
            yield Segment.line()


def run_view(status: RunStatus, parameters: ParameterTable) -> RenderableType:
    """One run: its verdict and findings, its chains, conditions and worst parameters."""
    opening = [headline(status, f"{size(status.bytes_on_disk)} on disk")]
    if status.verdict:
        opening.append(Text(status.verdict.headline))
    opening.append(Text(printable(f"id {status.id}, started {date(status.started)}"), QUIET))
    opening += [Text(printable(sentence), QUIET) for sentence in settings_lines(status)]
    parts: list[RenderableType] = [Group(*opening)]
    if status.findings:
        parts.append(marked_list(map(finding_text, status.findings)))
    parts += [_Chains(status), _conditions(status)]
    if parameters.rows:
        parts.append(_parameters(parameters, status.final))
    if blockers := _blockers(status):
        parts.append(blockers)
    return _paragraphs(parts)


def _paragraphs(parts: Sequence[RenderableType]) -> Group:
    """With an empty line between them."""
    return Group(*[item for part in parts for item in (Text(), part)][1:])


def _conditions(status: RunStatus) -> RenderableType:
    if not status.conditions:
        return Text("No figures yet: they need a draw after warm-up from every chain.")
    return _table([condition_cells(each) for each in status.conditions], words=2)


class _Chains:
    """A table of the chains, with the sampler's statistics in a second if one is too wide."""

    def __init__(self, status: RunStatus) -> None:
        self._hidden = len(status.chains) - _MOST_CHAINS
        self._chains = troubled_first(status)[:_MOST_CHAINS] if self._hidden > 0 else status.chains

    def __rich_console__(self, screen: Console, options: ConsoleOptions) -> RenderResult:
        rows = [chain_cells(chain) for chain in self._chains]
        headings = known_headings(rows)

        def table(chosen: Sequence[str], words: int) -> Table:
            return _table([{heading: row[heading] for heading in chosen} for row in rows], words)

        width = screen.measure(table(headings, 2), options=options.update_width(1000)).maximum
        latest = [heading for heading in headings if heading in SAMPLER_HEADINGS]
        if width <= options.max_width or not latest:
            yield table(headings, 2)
        else:
            yield table([heading for heading in headings if heading not in SAMPLER_HEADINGS], 2)
            yield from (Text(), table(["chain", *latest], 1))
        if self._hidden > 0:
            yield Text(f"and {self._hidden:,} more chains")


def _parameter_cells(row: ParameterRow, final: bool, is_precise: bool) -> Cells:
    heading, rhat = rhat_cell(row, final)
    return {
        "parameter": row.name,
        "mean": estimate(row.mean, row.sd, width=12),
        "sd": estimate(row.sd, row.sd),
        heading: row.note or diagnostic("rhat", rhat, short=True),
        "PSRF": diagnostic("psrf", row.psrf, short=True),
        "~ESS": diagnostic("ess", row.ess),
        **({"~MCSE": estimate(row.mcse, row.mcse, 8)} if is_precise else {}),
        "Geweke": diagnostic("geweke", row.geweke),
        "lag 1": number(row.autocorrelation[1] if len(row.autocorrelation) > 1 else None, ".2f"),
    }


def _parameters(table: ParameterTable, final: bool) -> RenderableType:
    note = (
        f"{len(table.rows):,} of {table.total:,}, worst first, on draws {table.burn_in:,} to "
        f"{table.judged:,}; ~ marks an estimate."
    )
    is_precise = any(row.most_mcse is not None for row in table.rows)
    rows = [_parameter_cells(row, final, is_precise) for row in table.rows]
    return Group(_table(rows, words=1), Text(note, QUIET))


def _blockers(status: RunStatus) -> Text:
    blockers = beside_findings(status.blockers, status.findings)
    worst = worst_of_each_kind(blockers)
    others = [blocker for blocker in blockers if blocker not in worst]
    shown = worst + others[: max(_MOST_BLOCKERS - len(worst), 0)]
    lines = [f"  {blocker}" for blocker in blockers if blocker in shown]
    if (hidden := len(blockers) - len(lines)) > 0:
        lines.append(f"  and {hidden:,} more; --json lists them.")
    if status.verdict:
        lines = [*(["What was not met:", *lines] if lines else []), *status.verdict.remarks]
    elif lines:
        lines = ["What blocks the stop:", *lines]
    else:
        lines = reason_unless_finding(status)
    return Text("\n".join(map(printable, lines)))


def _table(rows: Sequence[Cells], words: int) -> Table:
    """The first `words` columns are text, which folds; the rest are numbers, which never do."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for place, heading in enumerate(rows[0] if rows else ()):
        if place < words:
            table.add_column(heading, overflow="fold")
        else:
            table.add_column(heading, justify="right", no_wrap=True)
    for row in rows:
        table.add_row(*map(line, row.values()))
    return table
