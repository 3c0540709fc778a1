"""One look at finished draws, for summaries and reports."""

from streamdiag.draws import Array, Draws, is_parameter
from streamdiag.stats.accumulator import Accumulator
from streamdiag.tracking import faults
from streamdiag.tracking.judge import Judge
from streamdiag.tracking.source import ArraySource
from streamdiag.tracking.survey import FEWEST_BLOCKS, mixing_figures, trend_figures
from streamdiag.wire.rule import Rule
from streamdiag.wire.spec import RunSpec
from streamdiag.wire.verdict import Blocker

_SPAN_VALUES = 1 << 19


def find_transient(draws: Draws) -> int:
    """The length of a clear transient at the start of the chains, or 0."""
    if not _can_judge(draws, 0):
        return 0
    _, accumulator, judge = _fed(draws, draws.values)
    dropped, clear = judge.survey.burn_in()
    return dropped * accumulator.width * clear


def look_once(draws: Draws, burn_in: int) -> list[Blocker]:
    """What speaks against the draws from `burn_in` on, apart from R-hat and ESS.

    Conditions `trend` and `slow` are the two trend tests, which healthy draws fail now and then.
    """
    if not _can_judge(draws, burn_in):
        return []
    spec, accumulator, judge = _fed(draws, draws.values[:, burn_in:])
    accumulator.last_non_finite[accumulator.last_non_finite >= 0] += burn_in
    found = faults.chain_faults(accumulator, spec) if accumulator.count >= FEWEST_BLOCKS else []
    table = judge.survey.table(0, mixing_figures, trend_figures)
    places, unusable = judge.judged(table, 0)
    found += unusable + judge.cautions(0, transient=False)
    if accumulator.count >= FEWEST_BLOCKS:
        found += [b for test in judge.tests(table, places) for b in test.blockers(spec.names)]
    return found


def _can_judge(draws: Draws, burn_in: int) -> bool:
    return draws.values.shape[1] > burn_in and any(map(is_parameter, draws.names))


def _fed(draws: Draws, values: Array) -> tuple[RunSpec, Accumulator, Judge]:
    chains, length, columns = values.shape
    # Unvalidated: the limits of a monitor do not bind draws that are already in memory.
    spec = RunSpec.model_construct(
        name="look", names=draws.names, chains=chains, groups=draws.groups, rule=Rule()
    )
    source, accumulator = ArraySource(values), Accumulator(chains, columns, spec.parameters)
    step = max(1, _SPAN_VALUES // (chains * columns))
    for start in range(0, length, step):
        span = source.rows(chains, start, start + step)
        accumulator.add(span, 0, span.shape[1])
    return spec, accumulator, Judge(spec, accumulator, source)
