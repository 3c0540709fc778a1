"""What is shown of runs: their state, rule, chains and events."""

import time
from collections.abc import Sequence

from rich.text import Text

from streamdiag.model.events import Event
from streamdiag.model.status import ChainStatus, Condition, RunOverview, RunStatus
from streamdiag.model.text import duration, number, plural, size
from streamdiag.views.top.cells import (
    ACCENT,
    BAD,
    GOOD,
    QUIET,
    WARN,
    Cell,
    Column,
    Lines,
    count,
    headings,
    line,
    meter,
    rhat,
    row,
    wrapped,
)

# A sign and a word go with every colour.
_STATES = {
    "waiting": ("○", QUIET),
    "warmup": ("◌", ACCENT),
    "sampling": ("●", ACCENT),
    "idle": ("○", WARN),
    "silent": ("!", BAD),
    "closed": ("■", QUIET),
    "converged": ("✓", GOOD),
    "suspect": ("!", WARN),
    "out_of_budget": ("✗", WARN),
    "stopped": ("■", WARN),
    "ended": ("✗", WARN),
    "failed": ("✗", BAD),
    "damaged": ("✗", BAD),
}
_EVENTS = {
    "trouble": ("!", BAD),
    "convergence_lost": ("!", WARN),
    "converged": ("✓", GOOD),
    "verdict": ("■", "bold"),
}
PASSED = ("converged", "suspect")
UNFINISHED = ("waiting", "warmup", "sampling", "idle")


def state(name: str) -> tuple[str, str]:
    sign, style = _STATES[name]
    return f"{sign} {name.replace('_', ' ')}", style


def _progress(run: RunOverview, width: int) -> list[Cell]:
    """Only a verdict fills the bar: an estimate of 100% would read as converged."""
    if run.state in PASSED:
        return [*meter(1, width, _STATES[run.state][1]), " 100%"]
    share = min(run.progress, 0.99)
    return [*meter(share, width, _STATES[run.state][1]), f"~{share:.0%}".rjust(5)]


def _left(run: RunOverview) -> str:
    known = run.state in UNFINISHED and run.seconds_left is not None
    return f"~{duration(run.seconds_left)}" if known else "-"


def run_table(runs: Sequence[RunOverview], width: int) -> Lines:
    """The headings, and a line a run."""
    wide = width >= 120
    bar = 20 if wide else 8
    fixed = 38 + bar + 7 + wide * 38
    columns = [
        Column("run", width - fixed, "<"),
        Column("state", 15, "<"),
        Column("chains", 6 * wide),
        Column("params", 6 * wide),
        Column("started", 13 * wide),
        Column("disk", 9 * wide),
        Column("draws", 5),
        Column("/s", 5),
        Column("left", 9),
    ]
    lines = [headings(columns) + line(("  progress", "bold"))]
    for run in runs:
        started = time.strftime("%b %d %H:%M", time.localtime(run.started)) if run.started else "-"
        shape = [count(run.chain_count), count(run.parameter_count)]
        speed = [count(run.draws), count(run.draws_per_second), _left(run)]
        cells = [*shape, started, size(run.bytes_on_disk), *speed]
        lines.append(
            row(columns, [run.name, state(run.state), *cells]) + line("  ", *_progress(run, bar))
        )
    return lines


def title(run: RunOverview) -> Text:
    words, style = state(run.state)
    return line((words, f"bold {style}"))


def shape(run: RunOverview) -> str:
    return f"{plural(run.chain_count, 'chain')} · {plural(run.parameter_count, 'parameter')}"


def overview(run: RunOverview, width: int, height: int) -> Lines:
    facts = [plural(run.draws, "draw")]
    if run.state in UNFINISHED and run.draws_per_second is not None:
        facts.append(f"{count(run.draws_per_second)}/s")
    facts.append(f"ran {duration(run.seconds)}")
    if run.state in UNFINISHED:
        facts.append("time left unknown" if run.seconds_left is None else f"{_left(run)} left")
    figures = line(*_progress(run, max(8, width // 2 - 24)), "  ", " · ".join(facts))
    first, *others = _leading_reasons(run)
    lines = [figures, *wrapped(line(first), width, max(height - 1, 1))]
    for other in others:
        if len(lines) < height:
            lines += wrapped(line((other, QUIET)), width, height - len(lines))
    return lines


def _leading_reasons(run: RunOverview) -> list[str]:
    """The main reason, and then the worst case of each other condition."""
    if not isinstance(run, RunStatus):
        return [run.reason]
    worst: dict[str, str] = {}
    for blocker in run.blockers:
        worst.setdefault(blocker.condition, blocker.message)
    headline = [run.verdict.headline] if run.verdict else []
    return list(dict.fromkeys([run.reason, *headline, *worst.values()]))


def conditions(status: RunStatus, width: int) -> Lines:
    columns = [
        Column("", 1),
        Column("condition", 19, "<"),
        Column("now", 8),
        Column(" target", 11, "<"),
        Column("worst", min(width - 43, 60), "<"),
    ]
    return [headings(columns), *(row(columns, _condition(part)) for part in status.conditions)]


def _condition(part: Condition) -> list[Cell]:
    is_ratio = part.condition in ("rhat", "psrf")
    value = rhat(part.value) if is_ratio else count(part.value)
    target = f"{part.target:g}" if is_ratio else count(part.target)
    return [
        ("✓", GOOD) if part.met else ("✗", WARN),
        part.label,
        "~" * (part.estimate and part.value is not None) + value,
        f" {'≥' if part.at_least else '≤'} {target}",
        part.parameter or "",
    ]


def reasons(status: RunStatus, width: int) -> Lines:
    """Everything that stands between a run and its stop."""
    verdict = status.verdict
    sentences = [*map(str, verdict.blockers), *verdict.remarks] if verdict else status.blockers
    lead = line((verdict.headline if verdict else status.reason, "bold"))
    lines = [*wrapped(lead, width), line(), *conditions(status, width), line()]
    for sentence in sentences:
        lines += _hanging(line("- "), line(str(sentence)), width)
    return lines


def troubled_first(chains: Sequence[ChainStatus]) -> list[ChainStatus]:
    order = {"silent": 0, "waiting": 1}
    return sorted(chains, key=lambda chain: (order.get(chain.phase, 2), not chain.divergences))


class ChainTable(Sequence[Text]):
    """The headings and a line a chain, each made when asked for: there may be thousands."""

    def __init__(self, chains: Sequence[ChainStatus], width: int) -> None:
        self._chains = chains
        self._wide = wide = width >= 60
        self._columns = [
            Column("#", len(str(len(chains) - 1))),
            Column("phase", 10, "<"),
            Column("warm-up", 8 * wide),
            Column("draws", 10 if wide else 5),
            Column("/s", 5),
            Column("accept", 6),
            Column("divergent" if wide else "div", 10 if wide else 5),
            Column("E-BFMI", 7 * wide),
        ]

    def __len__(self) -> int:
        return len(self._chains) + 1

    def __getitem__(self, place: int) -> Text:  # type: ignore[override]
        if not place:
            return headings(self._columns)
        chain = self._chains[place - 1]
        # Where there is no room for both counts, a chain in warm-up shows that one.
        current = chain.warmup if chain.phase == "warmup" else chain.draws
        cells: list[Cell] = [str(chain.chain), state(chain.phase), f"{chain.warmup:,}"]
        cells += [f"{chain.draws:,}" if self._wide else count(current)]
        cells += [count(chain.draws_per_second), number(chain.acceptance, ".2f")]
        cells += [(count(chain.divergences), f"bold {BAD}" if chain.divergences else "")]
        return row(self._columns, [*cells, number(chain.ebfmi, ".2f")])


def event_log(events: Sequence[Event], width: int, most: int | None = None) -> Lines:
    """Newest first, each on at most `most` lines. An event of another day shows its date."""
    lines, today = [], time.localtime()[:3]
    for event in reversed(events):
        when = time.localtime(event.time)
        stamp = time.strftime("%H:%M:%S" if when[:3] == today else "%b %d %H:%M", when)
        sign, style = _EVENTS.get(event.type, ("·", ""))
        lead = line((stamp, QUIET), (f" {sign} ", style))
        lines += _hanging(lead, line((event.message, style)), width, most)
    return lines


def _hanging(lead: Text, text: Text, width: int, most: int | None = None) -> Lines:
    first, *rest = wrapped(text, width - lead.cell_len, most)
    return [lead + first, *(line(" " * lead.cell_len) + more for more in rest)]
