"""One look at finished draws, for summaries and reports."""

from streamdiag.model.draws import Draws
from streamdiag.model.names import is_parameter
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.verdict import Blocker
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, block_width
from streamdiag.stats.compute import THREADS, column_chunks, parallel_map
from streamdiag.tracking import faults
from streamdiag.tracking.running_stats import mixing_figures, trend_figures
from streamdiag.tracking.source import ArraySource
from streamdiag.tracking.tracker import Tracker

_FEWEST_COLUMNS = 16  # for a thread of their own


def find_transient(draws: Draws) -> int:
    """The length of a clear transient at the start of the chains, or 0."""

    def search(columns: slice) -> tuple[int, bool]:
        tracker = _fed(Draws(draws.values[:, :, columns], draws.names[columns]), 0)
        return tracker.judge.survey.burn_in() if tracker else (0, False)

    count = len(draws.names)
    shares = column_chunks(count, 1, max(_FEWEST_COLUMNS, -(-count // THREADS)))
    dropped, clear = zip(*parallel_map(search, shares), strict=True)
    return int(max(dropped) * block_width(draws.values.shape[1]) * any(clear))


def look_once(draws: Draws, burn_in: int) -> list[Blocker]:
    """What speaks against the draws from `burn_in` on, apart from R-hat and ESS.

    Conditions `trend` and `slow` are the two trend tests, which healthy draws fail now and then.
    """
    if not (tracker := _fed(draws, burn_in)):
        return []
    accumulator, judge = tracker.accumulator, tracker.judge
    accumulator.last_non_finite[accumulator.last_non_finite >= 0] += burn_in
    table = judge.survey.table(0, mixing_figures, trend_figures)
    places, found = judge.judged(table, 0)
    found += judge.cautions(0, transient=False)
    if accumulator.count < FEWEST_BLOCKS:
        return found
    tests = judge.blockers(judge.tests(table, places))
    return faults.chain_faults(accumulator, tracker.spec) + found + tests


def _fed(draws: Draws, burn_in: int) -> Tracker | None:
    values = draws.values[:, burn_in:]
    if not (values.size and any(map(is_parameter, draws.names))):
        return None
    # Unvalidated: the limits of a monitor do not bind draws that are already in memory.
    spec = RunSpec.model_construct(
        name="look", names=draws.names, chains=len(values), groups=draws.groups, rule=Rule()
    )
    tracker = Tracker(spec, ArraySource(values), block_width(values.shape[1]))
    tracker.absorb(values.shape[1])
    return tracker
