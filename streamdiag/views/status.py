"""A monitor's runs as text for a terminal: `status`, live progress, and rows that `top` shares."""

import contextlib
import threading
from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.status import (
    ChainStatus,
    Condition,
    ParameterRow,
    ParameterTable,
    RunOverview,
    RunStatus,
)
from streamdiag.model.text import (
    diagnostic,
    duration,
    estimate,
    number,
    plural,
    printable,
    short_count,
    size,
    target,
)
from streamdiag.model.verdict import Blocker
from streamdiag.views.palette import BAD, QUIET, STATES

UNFINISHED = ("waiting", "warmup", "sampling", "idle", "abandoned")
PASSED = ("converged", "suspect")
_MOST_CHAINS = 16
_MOST_BLOCKERS = 6

Cell = str | tuple[str, str]  # text, or text and style
Cells = dict[str, Cell]  # a row, by heading
_REDRAW_SECONDS = 0.5
_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 1.0, 300.0


def console(*, stderr: bool = False) -> Console:
    """A console that colours nothing of its own accord."""
    return Console(highlight=False, stderr=stderr)


def line(*cells: Cell) -> Text:
    """Join cells. Users' text goes through here, so it is never markup or control characters."""
    text = Text(end="")
    for cell in cells:
        words, style = (cell, "") if isinstance(cell, str) else cell
        text.append(printable(words), style)
    return text


def condition_cells(each: Condition, *, short: bool = False) -> Cells:
    """One condition of the rule; `short` is for narrow columns in a UTF-8 terminal."""
    value = diagnostic(each.condition, each.value, short=short)
    at_least, at_most = ("≥", "≤") if short else (">=", "<=")
    return {
        "condition": each.label,
        "worst": each.parameter or "",
        "value": f"~{value}" if each.estimate and each.value is not None else value,
        "target": f"{at_least if each.at_least else at_most} {target(each.target)}",
        "met": "yes" if each.met else "NO",
    }


def chain_cells(chain: ChainStatus) -> Cells:
    """One chain's progress and its sampler's statistics."""
    return {
        "chain": str(chain.chain),
        "phase": (chain.phase, STATES[chain.phase][1]),
        "warm-up": f"{chain.warmup:,}",
        "draws": f"{chain.draws:,}",
        "draws/s": short_count(chain.draws_per_second),
        "accept": diagnostic("acceptance", chain.acceptance),
        "divergent": (short_count(chain.divergences), f"bold {BAD}" if chain.divergences else ""),
        "E-BFMI": diagnostic("ebfmi", chain.ebfmi),
    }


def troubled_first(chains: Iterable[ChainStatus]) -> list[ChainStatus]:
    """The order for when not all chains fit: silent, then waiting, then divergent."""
    order = {"silent": 0, "waiting": 1}
    return sorted(chains, key=lambda chain: (order.get(chain.phase, 2), not chain.divergences))


def worst_of_each_kind(blockers: Iterable[Blocker]) -> list[Blocker]:
    """The first blocker of each condition, which is its worst."""
    worst: dict[str, Blocker] = {}
    for blocker in blockers:
        worst.setdefault(blocker.condition, blocker)
    return list(worst.values())


def headline(status: RunOverview) -> Text:
    """A run's name, state, length and cost in one line."""
    text = line(
        (status.name, "bold"),
        " ",
        (status.state, STATES[status.state][1]),
        f": {plural(status.chain_count, 'chain')} x {plural(status.draws, 'draw')}",
        f" in {duration(status.seconds)}, {size(status.bytes_on_disk)} on disk",
    )
    if status.seconds_left is not None:
        text.append(f", about {duration(status.seconds_left)} left")
    text.end = "\n"
    return text


def runs_view(runs: Sequence[RunOverview]) -> RenderableType:
    """A table of runs, which come newest first."""
    if not runs:
        return Text("No runs yet. Try `streamdiag demo`.")
    newest = {run.name: run.id for run in reversed(runs)}
    rows: list[Cells] = [
        {
            "run": run.name if newest[run.name] == run.id else run.id,  # a name means its newest
            "state": (run.state, STATES[run.state][1]),
            "draws": f"{run.chain_count:,} x {run.draws:,}",
            "done": f"{run.progress:.0%}",
            "draws/s": short_count(run.draws_per_second),
            "left": duration(run.seconds_left),
            "disk": size(run.bytes_on_disk),
        }
        for run in runs
    ]
    return _table(rows, words=2)


def run_view(status: RunStatus, parameters: ParameterTable) -> RenderableType:
    """One run: its chains, conditions and worst parameters, and what blocks its stop."""
    parts = [headline(status), _chains(status), _conditions(status)]
    if parameters.rows:
        parts.append(_parameters(parameters))
    return Group(*(item for part in parts for item in (part, Text())), _blockers(status))


def _conditions(status: RunStatus) -> RenderableType:
    if not status.conditions:
        return Text("No figures yet: they need a draw after warm-up from every chain.")
    return _table([condition_cells(each) for each in status.conditions], words=2)


def _chains(status: RunStatus) -> RenderableType:
    hidden = len(status.chains) - _MOST_CHAINS
    chains = troubled_first(status.chains)[:_MOST_CHAINS] if hidden > 0 else status.chains
    table = _table([chain_cells(chain) for chain in chains], words=2)
    return Group(table, Text(f"and {hidden:,} more chains")) if hidden > 0 else table


def _parameter_cells(row: ParameterRow) -> Cells:
    return {
        "parameter": row.name,
        "mean": estimate(row.mean, row.sd, width=12),
        "sd": estimate(row.sd, row.sd),
        "~R-hat": row.note or diagnostic("rhat", row.rhat, short=True),
        "PSRF": diagnostic("psrf", row.psrf, short=True),
        "~ESS": diagnostic("ess", row.ess),
        "Geweke": diagnostic("geweke", row.geweke),
        "lag 1": number(row.autocorrelation[1] if len(row.autocorrelation) > 1 else None, ".2f"),
    }


def _parameters(table: ParameterTable) -> RenderableType:
    note = (
        f"{len(table.rows):,} of {table.total:,}, worst first, on draws {table.burn_in:,} to "
        f"{table.judged:,}; ~ marks an estimate."
    )
    return Group(_table([_parameter_cells(row) for row in table.rows], words=1), Text(note, QUIET))


def _blockers(status: RunStatus) -> Text:
    worst = worst_of_each_kind(status.blockers)
    others = [blocker for blocker in status.blockers if blocker not in worst]
    shown = worst + others[: max(_MOST_BLOCKERS - len(worst), 0)]
    lines = [f"  {blocker}" for blocker in status.blockers if blocker in shown]
    if (hidden := len(status.blockers) - len(lines)) > 0:
        lines.append(f"  and {hidden:,} more; --json lists them.")
    if status.verdict:
        lines = [status.verdict.headline, *lines, *status.verdict.remarks]
    else:
        lines = ["What blocks the stop:", *lines] if lines else [status.reason]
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
        pause = _REDRAW_SECONDS if interactive else _FIRST_LINE_SECONDS
        while not done.wait(pause):
            with contextlib.suppress(StreamdiagError):
                status = observer.status(run_id)
                if done.is_set():
                    return
                reason = _reason(status)
                if interactive:
                    bar = ProgressBar(total=1, completed=status.progress, width=60)
                    live.update(Group(headline(status), bar, Text(), Text(reason)), refresh=True)
                else:
                    screen.print(headline(status).append(f". {reason}"), soft_wrap=True)
                    pause = min(1.5 * pause, _LONGEST_LINE_SECONDS)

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


def _reason(status: RunStatus) -> str:
    if status.state == "warmup":
        return f"Warming up: {min(chain.warmup for chain in status.chains):,} draws a chain."
    return printable(status.reason)
