"""A monitor's runs as text for a terminal: `status`, live progress, and rows that `top` shares."""

import contextlib
import threading
import time
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, ConsoleOptions, Group, RenderableType, RenderResult
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment
from rich.style import Style
from rich.table import Column, Table
from rich.text import Text

from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.finding import Finding
from streamdiag.model.status import (
    OUTSIDE_THE_DRAWS,
    ChainStatus,
    Condition,
    ParameterRow,
    ParameterTable,
    RunOverview,
    RunStatus,
)
from streamdiag.model.text import (
    date,
    diagnostic,
    duration,
    estimate,
    listing,
    number,
    plural,
    printable,
    short_count,
    size,
    target,
)
from streamdiag.model.verdict import PASSED, Blocker, unexplained
from streamdiag.views.palette import BAD, QUIET, STATES, WARN

_RUNNING = ("waiting", "warmup", "sampling")
UNFINISHED = (*_RUNNING, "idle", "abandoned")
_MOST_CHAINS = 16
_MOST_BLOCKERS = 6
_MOST_CAUSES = 5
_MOST_RUNS = 50  # and every live one
_ROOM_FOR_NAMES = 20
_WORDS = ("id", "started", "state")  # the columns of runs that are set to the left
_MEANINGS = {"trend": "chains don't drift", "slow": "chains don't wander"}  # by a p-value
_LATEST = ("step size", "steps", "depth", "log density")

Cell = str | tuple[str, str]  # text, or text and style
Cells = dict[str, Cell]  # a row, by heading
_REDRAW_SECONDS, _LOG_POLL_SECONDS = 0.5, 3.0
_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 1.0, 300.0


def console(*, stderr: bool = False) -> Console:
    """A console that colours nothing of its own accord."""
    return Console(highlight=False, stderr=stderr)


def line(*cells: Cell) -> Text:
    """Join cells. Users' text goes through here, so it is never markup or control characters."""
    text = Text(end="")
    for cell in cells:
        text.append(*_plain(cell))
    return text


def condition_cells(each: Condition, *, short: bool = False) -> Cells:
    """One condition of the rule; `short` is for narrow columns in a UTF-8 terminal."""
    value = diagnostic(each.condition, each.value, short=short)
    at_least, at_most = ("≥", "≤") if short else (">=", "<=")
    meaning = _MEANINGS.get(each.condition)
    return {
        "condition": meaning or each.label,
        "worst": each.parameter or "",
        "value": f"~{value}" if each.estimate and each.value is not None else value,
        "target": f"{'p ' if meaning else ''}{at_least if each.at_least else at_most} "
        + target(each.target),
        "met": "yes" if each.met else "NO",
    }


def chain_cells(chain: ChainStatus) -> Cells:
    """One chain's progress and its sampler's statistics: those of warm-up until it is over."""
    diverged = chain.divergences if _is_past_warmup(chain) else chain.warmup_divergences
    return {
        "chain": str(chain.chain),
        "phase": (chain.phase, STATES[chain.phase][1]),
        "warm-up": f"{chain.warmup:,}",
        "draws": f"{chain.draws:,}",
        "draws/s": short_count(chain.draws_per_second),
        "accept": diagnostic("acceptance", chain.acceptance),
        "divergent": (short_count(diverged), f"bold {BAD}" if chain.divergences else ""),
        "E-BFMI": diagnostic("ebfmi", chain.ebfmi),
        "step size": number(chain.step_size, ".3g"),
        "steps": short_count(chain.steps),
        "depth": number(chain.tree_depth, ".1f"),
        "log density": estimate(chain.log_density, 10, width=9),
    }


def _is_past_warmup(chain: ChainStatus) -> bool:
    """A continued run's chain may warm up again after the draws that it holds."""
    return chain.draws > 0 and chain.phase != "warmup"


def settings_lines(status: RunStatus) -> list[str]:
    """Where a run's first draws came from, and its rule unless that is the usual one."""
    lines = []
    if status.continued_from:
        lines.append(
            f"It goes on from {plural(status.held, 'draw')} of run {status.continued_from}."
        )
    if status.rule.stated() or status.judged_from:
        since = f" from draw {status.judged_from:,}" if status.judged_from else ""
        lines.append(f"Rule{since}: {status.rule.description}.")
    return lines


def rhat_cell(row: ParameterRow, final: bool) -> tuple[str, float | None]:
    """The heading and the figure. Beside a verdict's exact R-hat, no estimate has that name."""
    return ("R-hat", row.exact_rhat) if final else ("~R-hat", row.rhat)


def troubled_first(status: RunStatus) -> list[ChainStatus]:
    """The order for when not all chains fit: silent, waiting, named by a finding, divergent."""
    order = {"silent": 0, "waiting": 1}
    named = {chain for finding in status.findings for chain in finding.chains}
    return sorted(
        status.chains,
        key=lambda each: (order.get(each.phase, 2), each.chain not in named, not each.divergences),
    )


def worst_of_each_kind(blockers: Iterable[Blocker]) -> list[Blocker]:
    """The first blocker of each condition, which is its worst."""
    worst: dict[str, Blocker] = {}
    for blocker in blockers:
        worst.setdefault(blocker.condition, blocker)
    return list(worst.values())


def other_blockers(status: RunStatus) -> list[Blocker]:
    """The blockers that no finding has stated. Beside a finding, each threshold's worst will do."""
    blockers = unexplained(status.blockers, status.findings)
    if not status.findings:
        return blockers
    return [each for each in worst_of_each_kind(blockers) if each.condition not in _MEANINGS]


def finding_text(finding: Finding) -> Text:
    """The evidence, marked, and then the remedy."""
    return line((finding.message, f"bold {WARN}"), f" {finding.remedy}")


def time_left(run: RunOverview) -> str:
    """The forecast of a pass, in words. The time until a limit is never given in its place."""
    if run.state not in _RUNNING:
        return ""
    limit = "" if run.seconds_to_limit is None else f" in {duration(run.seconds_to_limit)}"
    if run.over_budget:
        needs = "" if run.seconds_left is None else f"needs ~{duration(run.seconds_left)}, but "
        return f"{needs}the budget ends{limit or ' first'}"
    if run.seconds_left is not None:
        return f"~{duration(run.seconds_left)} left"
    words = "no forecast yet" if run.progressing else "no progress"
    if limit:
        return f"{words}; ends{limit} at most"
    return words if run.draws or not run.progressing else ""


def time_left_cell(run: RunOverview) -> Cell:
    """As `time_left`, for a column."""
    if run.state not in _RUNNING:
        return "-"
    if run.over_budget or not run.progressing:
        return "over budget" if run.progressing else "no progress", WARN
    return "-" if run.seconds_left is None else f"~{duration(run.seconds_left)}"


def share_done(run: RunOverview) -> str:
    """Only a pass is 100%, and without a forecast there is no figure."""
    if run.state in PASSED:
        return "100%"
    return f"~{min(run.progress, 0.99):.0%}" if run.progress else "-"


def headline(status: RunOverview, cost: str) -> Text:
    """A run's name, state, length, cost and forecast in one line."""
    facts = [f"{plural(status.chain_count, 'chain')} x {plural(status.draws, 'draw')}"]
    if isinstance(status, RunStatus) and not status.draws and status.state in UNFINISHED:
        lengths = [chain.warmup for chain in status.chains if chain.warmup]
        span = (
            " to ".join(f"{n:,}" for n in sorted({min(lengths), max(lengths)})) if lengths else ""
        )
        facts = [f"{plural(status.chain_count, 'chain')} x {span} warm-up draws"] if span else facts
    facts[0] += f" in {duration(status.seconds)}"
    text = line(
        (status.name, "bold"),
        " ",
        (status.state, STATES[status.state][1]),
        f": {', '.join(filter(None, [*facts, cost, time_left(status)]))}",
    )
    text.end = "\n"
    return text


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
        if everything or place < _MOST_RUNS or run.state in _RUNNING
    ]
    troubled = sorted((run for run in shown if run.cause), key=lambda x: x.state not in UNFINISHED)
    causes = [line((f"{label(run)}: ", "bold"), run.cause) for run in troubled[:_MOST_CAUSES]]
    if more := [label(run) for run in troubled[_MOST_CAUSES:]]:
        causes.append(line(f"Also with findings: {listing(more)}."))
    parts: list[RenderableType] = [_marked(causes)] if causes else []
    if live := [_progress_cells(run, label(run)) for run in shown if run.state in _RUNNING]:
        parts.append(RunLines(live))
    total = f"{plural(len(runs), 'run')}, {size(sum(run.bytes_on_disk for run in runs))} in total."
    if hidden := len(runs) - len(shown):
        total += f" Add --all to see the {hidden:,} not shown."
    return _paragraphs([*parts, RunLines([*map(stored_cells, shown)], spare="draws"), Text(total)])


def _progress_cells(run: RunOverview, label: str) -> Cells:
    return {
        "state": (run.state, STATES[run.state][1]),
        "draws": f"{run.chain_count:,} x {run.draws:,}",
        "done": share_done(run),
        "draws/s": short_count(run.draws_per_second),
        "left": time_left_cell(run),
        "run": label,
    }


def stored_cells(run: RunOverview) -> Cells:
    """What tells one run from another of its name, and what it costs to keep."""
    return {
        "id": run.id,
        "started": date(run.started),
        "state": (run.state, STATES[run.state][1]),
        "draws": f"{run.chain_count:,} x {run.draws:,}" if run.chain_count else "-",
        "disk": size(run.bytes_on_disk),
        "run": run.name,
    }


class RunLines:
    """A table with one whole line for each run, since `Table` folds ids and is slow on thousands.

    The name comes last, where a long one moves no other column. The `spare` column is left out if
    it leaves too little room for the names.
    """

    def __init__(self, rows: Sequence[Cells], spare: str = "") -> None:
        self._rows, self._spare = rows, spare

    def __rich_console__(self, screen: Console, options: ConsoleOptions) -> RenderResult:
        columns = {
            heading: [(heading, "bold"), *(_plain(row[heading]) for row in self._rows)]
            for heading in self._rows[0]
        }
        widths = {h: max(len(words) for words, _ in cells) for h, cells in columns.items()}
        widths["run"] = min(widths["run"], _ROOM_FOR_NAMES)
        if sum(widths.values()) + 2 * (len(widths) - 1) > options.max_width:
            columns.pop(self._spare, None)
        forms = [
            "{}" if h == "run" else f"{{:{'<' if h in _WORDS else '>'}{widths[h]}}}  "
            for h in columns
        ]
        for cells in zip(*columns.values(), strict=True):
            for form, (words, style) in zip(forms, cells, strict=True):
                yield Segment(form.format(words), Style.parse(style) if style else None)
            yield Segment.line()


def _plain(cell: Cell) -> tuple[str, str]:
    words, style = (cell, "") if isinstance(cell, str) else cell
    return printable(words), style


def run_view(status: RunStatus, parameters: ParameterTable) -> RenderableType:
    """One run: its verdict and findings, its chains, conditions and worst parameters."""
    opening = [headline(status, f"{size(status.bytes_on_disk)} on disk")]
    if status.verdict:
        opening.append(Text(status.verdict.headline))
    opening.append(Text(printable(f"id {status.id}, started {date(status.started)}"), QUIET))
    opening += [Text(printable(sentence), QUIET) for sentence in settings_lines(status)]
    parts: list[RenderableType] = [Group(*opening)]
    if status.findings:
        parts.append(_marked(map(finding_text, status.findings)))
    parts += [_Chains(status), _conditions(status)]
    if parameters.rows:
        parts.append(_parameters(parameters, status.final))
    return _paragraphs([*parts, *([closing] if (closing := _blockers(status)) else [])])


def _paragraphs(parts: Sequence[RenderableType]) -> Group:
    return Group(*[item for part in parts for item in (Text(), part)][1:])


def _marked(sentences: Iterable[Text]) -> Table:
    grid = Table.grid(Column(width=2), Column(overflow="fold"))
    for sentence in sentences:
        grid.add_row(line(("!", f"bold {WARN}")), sentence)
    return grid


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
        if width <= options.max_width or not (latest := [h for h in headings if h in _LATEST]):
            yield table(headings, 2)
        else:
            yield table([heading for heading in headings if heading not in _LATEST], 2)
            yield from (Text(), table(["chain", *latest], 1))
        if self._hidden > 0:
            yield Text(f"and {self._hidden:,} more chains")


def known_headings(rows: Sequence[Cells]) -> list[str]:
    """The columns in which some row has a figure."""
    return [h for h in (rows[0] if rows else ()) if any(line(row[h]).plain != "-" for row in rows)]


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
    blockers = other_blockers(status)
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
        lines = plain_reason(status)
    return Text("\n".join(map(printable, lines)))


def plain_reason(status: RunStatus) -> list[str]:
    """The status's reason, unless that is a finding, which is shown as such."""
    remedies = tuple(finding.remedy for finding in status.findings)
    return [] if status.reason.endswith(remedies) else [status.reason]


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


@contextlib.contextmanager
def showing_progress(
    run_id: str, monitor: MonitorArgument = None, *, in_logs: bool = True
) -> Iterator[None]:
    """Draw on standard error while the block runs; into a log, a line at growing intervals."""
    observer, screen = Observer(monitor, timeout=2, start=False), console(stderr=True)
    done = threading.Event()
    interactive = screen.is_terminal or screen.is_jupyter
    live = Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False)

    def draw() -> None:
        pause = _FIRST_LINE_SECONDS
        next_line = time.monotonic() + pause
        logged: set[str] = set()
        while not done.wait(_REDRAW_SECONDS if interactive else min(pause, _LOG_POLL_SECONDS)):
            with contextlib.suppress(StreamdiagError):
                status = observer.status(run_id)
                if done.is_set():
                    return
                if interactive:
                    live.update(progress_view(status), refresh=True)
                    continue
                new = [finding for finding in status.findings if finding.kind not in logged]
                if (new or time.monotonic() >= next_line) and not status.verdict:
                    screen.print(progress_line(status, new), soft_wrap=True)
                    logged |= {finding.kind for finding in new}
                    pause = min(1.5 * pause, _LONGEST_LINE_SECONDS)
                    next_line = time.monotonic() + pause

    with live if interactive else contextlib.nullcontext():
        if interactive or in_logs:
            threading.Thread(target=draw, name="streamdiag progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def findings_so_far(run_id: str, monitor: MonitorArgument = None) -> list[str]:
    """A line for each finding; none if the monitor is away."""
    with contextlib.suppress(StreamdiagError):
        status = Observer(monitor, timeout=1, start=False).status(run_id)
        return [printable(str(finding)) for finding in status.findings]
    return []


def progress_view(status: RunStatus) -> RenderableType:
    """For a terminal. The bar shows the forecast, so a run that makes no progress has none."""
    parts: list[RenderableType] = [headline(status, _divergences(status))]
    if status.progressing:
        parts += [ProgressBar(total=1, completed=status.progress, width=60), Text()]
    if status.findings:
        parts.append(_marked(map(finding_text, status.findings[:_MOST_CAUSES])))
    return Group(*parts, *map(Text, _next_reason(status)))


def progress_line(status: RunStatus, new: Sequence[Finding]) -> Text:
    """For a log. A finding is given in full when it is `new`, and then by its kind."""
    old = [finding.kind.replace("_", " ") for finding in status.findings if finding not in new]
    sentences = [*map(str, new), *([f"Findings: {listing(old)}."] if old else [])]
    text = headline(status, _divergences(status))
    return text.append(printable(" ".join([".", *sentences, *_next_reason(status)])))


def _divergences(status: RunStatus) -> str:
    """Those of warm-up until it is over. A finding's count is the only one given."""
    is_over = any(map(_is_past_warmup, status.chains))
    counts = [c.divergences if is_over else c.warmup_divergences for c in status.chains]
    known = [count for count in counts if count is not None]
    count = next((f.value for f in status.findings if f.kind == "divergences"), None) or sum(known)
    return plural(int(count), "divergence") + ("" if is_over else " in warm-up") if known else ""


def _next_reason(status: RunStatus) -> list[str]:
    """What else blocks the stop. Beside a finding, only a fault outside the draws is given."""
    if status.findings or status.state == "warmup":
        return [printable(b.message) for b in status.blockers if b.condition in OUTSIDE_THE_DRAWS][
            :1
        ]
    return [printable(status.reason)]
