"""The sentences and table cells that describe a run, in `status`, progress, `top` and a page."""

from collections.abc import Iterable, Sequence

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from streamdiag.model.finding import Finding
from streamdiag.model.status import (
    OUTSIDE_THE_DRAWS,
    RUNNING,
    ChainStatus,
    Condition,
    ParameterRow,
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
    target,
)
from streamdiag.model.verdict import PASSED, Blocker
from streamdiag.views.palette import BAD, STATES, WARN

UNFINISHED = (*RUNNING, "idle", "abandoned")
MOST_CAUSES = 5
# The headings of a chain's figures that describe its latest draws.
SAMPLER_HEADINGS = ("step size", "steps", "depth", "log density")
_TREND_TESTS = {"trend": "chains don't drift", "slow": "chains don't wander"}

Cell = str | tuple[str, str]  # text, or text and style
Cells = dict[str, Cell]  # a row, by heading


def console(*, stderr: bool = False) -> Console:
    """A console without rich's automatic highlighting."""
    return Console(highlight=False, stderr=stderr)


def line(*cells: Cell) -> Text:
    """Join cells. Users' text goes through here, so it is never markup or control characters."""
    text = Text(end="")
    for cell in cells:
        text.append(*words_and_style(cell))
    return text


def words_and_style(cell: Cell) -> tuple[str, str]:
    """The words have their control characters spelt out."""
    words, style = (cell, "") if isinstance(cell, str) else cell
    return printable(words), style


def marked_list(sentences: Iterable[Text]) -> Table:
    """Each sentence after a warning sign."""
    grid = Table.grid(Column(width=2), Column(overflow="fold"))
    for sentence in sentences:
        grid.add_row(line(("!", f"bold {WARN}")), sentence)
    return grid


def known_headings(rows: Sequence[Cells]) -> list[str]:
    """The columns in which some row has a figure."""
    return [h for h in (rows[0] if rows else ()) if any(line(row[h]).plain != "-" for row in rows)]


def condition_cells(each: Condition, *, short: bool = False) -> Cells:
    """One condition of the rule; `short` is for narrow columns in a UTF-8 terminal."""
    value = diagnostic(each.condition, each.value, short=short)
    at_least, at_most = ("≥", "≤") if short else (">=", "<=")
    meaning = _TREND_TESTS.get(each.condition)  # these are judged by a p-value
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
    diverged = chain.divergences if is_past_warmup(chain) else chain.warmup_divergences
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


def is_past_warmup(chain: ChainStatus) -> bool:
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
    """The heading and the figure: the exact R-hat once there is a verdict, else the estimate."""
    return ("R-hat", row.exact_rhat) if final else ("~R-hat", row.rhat)


def troubled_first(status: RunStatus) -> list[ChainStatus]:
    """The order for when not all chains fit: silent, waiting, named by a finding, divergent."""
    order = {"silent": 0, "waiting": 1}
    named = {chain for finding in status.findings for chain in finding.chains}
    return sorted(
        status.chains,
        key=lambda each: (order.get(each.phase, 2), each.chain not in named, not each.divergences),
    )


def outside_the_draws(blockers: Iterable[Blocker]) -> list[Blocker]:
    """Those that no figure or finding shows, such as a silent chain or a full disk."""
    return [blocker for blocker in blockers if blocker.condition in OUTSIDE_THE_DRAWS]


def finding_text(finding: Finding) -> Text:
    """The evidence, marked, and then the remedy."""
    return line((finding.message, f"bold {WARN}"), f" {finding.remedy}")


def time_left(run: RunOverview) -> str:
    """The forecast of a pass, in words. The time until a limit is never given in its place."""
    if run.state not in RUNNING:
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
    if run.state not in RUNNING:
        return "-"
    if run.over_budget or not run.progressing:
        return "over budget" if run.progressing else "no progress", WARN
    return "-" if run.seconds_left is None else f"~{duration(run.seconds_left)}"


def share_done(run: RunOverview) -> str:
    """Only a pass is 100%, and without a forecast there is no figure."""
    if run.state in PASSED:
        return "100%"
    return f"~{min(run.progress, 0.99):.0%}" if run.progress else "-"


def headline(status: RunStatus, cost: str) -> Text:
    """A run's name, state, length, cost and forecast in one line."""
    length = f"{plural(status.chain_count, 'chain')} x {_length(status)}"
    facts = [f"{length} in {duration(status.seconds)}", cost, time_left(status)]
    text = line(
        (status.name, "bold"),
        " ",
        (status.state, STATES[status.state][1]),
        f": {', '.join(filter(None, facts))}",
    )
    text.end = "\n"
    return text


def _length(status: RunStatus) -> str:
    """The draws that every chain has; until there is one, the range of the warm-ups' lengths."""
    warmups = [chain.warmup for chain in status.chains if chain.warmup]
    if status.draws or not warmups or status.state not in UNFINISHED:
        return plural(status.draws, "draw")
    ends = sorted({min(warmups), max(warmups)})
    return f"{' to '.join(f'{count:,}' for count in ends)} warm-up draws"
