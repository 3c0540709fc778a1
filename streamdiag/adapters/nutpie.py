"""nutpie: sample in the background, read the growing trace, and pause if the monitor lags."""

import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np

from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import Duration, Session, refuse
from streamdiag.adapters.statistics import expect_divergences
from streamdiag.client.locator import MonitorArgument
from streamdiag.model.draws import Array, Variables, as_rows
from streamdiag.model.errors import InputError, StreamdiagError, needing, whole_number
from streamdiag.model.names import column_names, renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.spec import REJOIN_SECONDS
from streamdiag.model.verdict import Verdict
from streamdiag.stats.checkpoints import next_checkpoint

with needing("nutpie"):
    import pyarrow
    from nutpie.sample import sample as nutpie_sample

# The public `inspect` would rebuild a whole result at each read, at ten times the cost.
INTERNALS: Internals = {
    "nutpie.sample:_BackgroundSampler": ["_sampler"],
    "nutpie._lib:PySampler": ["inspect"],
    "nutpie._lib:PyTrace": ["get_arrow_trace"],
}
_STATISTICS = {
    "logp": "lp__",
    "diverging": "divergent__",
    "energy": "energy__",
    "mean_tree_accept": "accept_stat__",
    "step_size": "stepsize__",
    "depth": "treedepth__",
    "n_steps": "n_leapfrog__",
}
_OWN_STATISTICS = 32  # about how many values nutpie stores beside each draw
_SHORTEST_WAIT, _LONGEST_WAIT = 0.0005, 0.05  # seconds
# Each read copies the whole trace. To show progress, reads take this share of the time, unless
# that would let the sampler run on unseen for a tenth of its time so far.
_READING_SHARE, _UNSEEN_SHARE = 0.003, 0.1
# As multiples of the earliest length at which the run may yet end: when the trace is read, and
# when the sampler is paused. The rest of the promised tenth allows for a misjudged speed.
_READ_AT, _PAUSE_AT = 1.03, 1.07
_PAUSE_DELAY = 0.02  # seconds that a pause may need to take hold on a busy machine
_SLOW_READ = 0.05  # seconds that a read may take there
_LONGEST_PAUSE = 10  # seconds, after which the monitor counts as away


def sample(
    compiled_model: Any,
    *,
    rule: Rule | None = None,
    name: str = "nutpie",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = REJOIN_SECONDS,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`nutpie.sample` until the rule passes. Returns the verdict's draws, and the verdict.

    `options` go to `nutpie.sample`; `draws` there is the cap.
    `rule`, `name`, `monitor` and `rejoin_within` are as for `streamdiag.start`. `progress` shows
    the run as it goes, `store_ignored=False` leaves what the rule does not judge out of the stored
    run, and `keep=False` deletes that run once the result is built.
    """
    if not hasattr(type(compiled_model), "n_dim"):
        raise InputError(
            f"compiled_model is {compiled_model!r:.80}. Give the result of "
            "nutpie.compile_pymc_model or nutpie.compile_stan_model."
        )
    progress = options.pop("progress_bar", True) and progress
    draws = options.pop("draws", None)
    with Session(
        name,
        rule,
        monitor,
        progress,
        draws,
        keep=keep,
        store_ignored=store_ignored,
        rejoin_within=rejoin_within,
    ) as session:
        result = sample_in(session, compiled_model, **options)
        return session.with_attributes(result), session.verdict


def sample_in(session: Session, model: Any, *, chains: int | None = None, **options: Any) -> Any:
    check_internals(INTERNALS)
    refuse(options, "blocking", "It returns at the verdict.", allowed=True)
    refuse(options, "return_raw_trace", "It returns ArviZ's format.", allowed=False)
    refuse(options, "zarr_store", "The monitor stores the draws; or save the result with to_zarr.")
    chains = whole_number("chains", 4 if chains is None else chains)
    session.max_treedepth = options.get("maxdepth")
    options |= {
        "draws": session.reserve(chains, _width(model, options) + _OWN_STATISTICS),
        "cores": chains,  # or some chains would not start until others end
        "blocking": False,
        "progress_bar": False,
    }
    statistics = dict(_STATISTICS)
    if options.get("sampler") == "mclmc":  # E-BFMI supposes that momentum is drawn afresh
        del statistics["energy"]
    reader = _ArrowReader(session, model, chains, statistics)
    tree: Any = None
    sampler = nutpie_sample(model, chains=chains, **options)
    try:
        with session.sampling():
            tree = _follow(session, sampler, reader)
    except BaseException:
        with contextlib.suppress(Exception):  # a sampler that failed has ended already
            sampler.cancel()
        raise
    if tree is not None:
        reader.take_rest(tree)
    elif min(session.sent, default=0):
        tree = sampler.abort()
    else:
        sampler.cancel()  # there is no result, as `finish` will say
    kept = session.finish(lambda chain: as_rows(reader.chain_of(tree, chain), 1))
    # This also cuts the padding that brings the shorter chains up to the longest.
    for name, group in _groups(tree).items():
        if "draw" in group.dims and not name.startswith("warmup_"):
            cut = group.isel(draw=kept).copy(deep=True)
            tree[name] = cut.assign_coords(draw=np.arange(cut.sizes["draw"]))
    return tree


def _groups(tree: Any) -> dict[str, Any]:
    """The datasets of a DataTree, or of the InferenceData that ArviZ 0.x has in its place."""
    if hasattr(tree, "children"):
        return {name: node.to_dataset() for name, node in tree.children.items()}
    return dict(tree.items())


def _width(model: Any, options: dict[str, Any]) -> int:
    """The values in a draw, from a trial of one step: not every kind of model states its shapes."""
    start = {name: options[name] for name in ("seed", "init_mean") if name in options}
    trial = nutpie_sample(
        model,
        chains=1,
        tune=1,
        draws=1,
        maxdepth=1,
        progress_bar=False,
        return_raw_trace=True,
        **start,
    )
    draws = pyarrow.record_batch(trial.get_arrow_trace()[0][0])
    return sum(values[0].size for values in _arrays(draws, set(draws.schema.names)).values())


def _follow(session: Session, sampler: Any, reader: "_ArrowReader") -> Any:
    """Returns the result if the sampler reaches the cap, and None if it is to be stopped."""
    pace = _Pace(session)
    while True:
        with contextlib.suppress(TimeoutError):
            return sampler.wait(timeout=pace.seconds_to_wait())
        session.listen()
        must_wait = pace.must_wait()
        if not (must_wait or session.over or pace.must_read()):
            continue
        if is_paused := must_wait or session.over or pace.is_too_fast_to_read():
            sampler.pause()
        now, spent = time.monotonic(), time.thread_time()
        reader.take(*sampler._sampler.inspect().get_arrow_trace())
        pace.note_read(now, list(reader.seen), time.thread_time() - spent)
        if must_wait:
            pace.wait_for_monitor()
        if session.over:
            return None
        if is_paused:
            pace.note_resumed()
            sampler.resume()


class _Pace:
    """When to read and when to pause, so that the shortest chain ends within a tenth of a verdict.

    Only a read tells how far the chains are. In between, that is estimated from their speed.
    """

    def __init__(self, session: Session) -> None:
        self._session = session
        self._began = self._read_at = self._due = time.monotonic()
        self._rows: list[int] = []  # at the last read, with warm-up; empty until all have some
        self._speeds = deque([0.0], maxlen=4)  # rows a second, between recent reads
        self._judged = 0  # draws a chain that the monitor has judged without a verdict
        self._asking: threading.Thread | None = None
        self._monitor_is_away = False

    def seconds_to_wait(self) -> float:
        events = [self._due, self._time_of_read(), self._time_of_pause()]
        return float(np.clip(min(events) - time.monotonic(), _SHORTEST_WAIT, _LONGEST_WAIT))

    def must_read(self) -> bool:
        return time.monotonic() >= min(self._due, self._time_of_read())

    def must_wait(self) -> bool:
        return time.monotonic() >= self._time_of_pause()

    def is_too_fast_to_read(self) -> bool:
        """Whether the sampler could overrun during a read. The first may start a monitor."""
        tenth = 0.1 * self._earliest_end(self._draws) if self._rows else 0
        return tenth <= max(self._speeds) * _SLOW_READ

    def note_read(self, now: float, rows: list[int], cost: float) -> None:
        # On a busy machine, the shortest chain may next go as fast as any chain has.
        if min(rows) and (gain := np.subtract(rows, self._rows or 0).max()):
            self._speeds.append(gain / (now - self._read_at))
            self._rows, self._read_at = rows, now
        self._due = now + min(cost / _READING_SHARE, _UNSEEN_SHARE * (now - self._began))
        self._ask_if_needed()

    def note_resumed(self) -> None:
        self._read_at = time.monotonic()

    def wait_for_monitor(self) -> None:
        deadline = time.monotonic() + _LONGEST_PAUSE
        while self._asking and self._asking.is_alive() and not self._session.over:
            self._asking.join(_LONGEST_WAIT)
            self._monitor_is_away |= time.monotonic() > deadline
            if self._monitor_is_away:
                return
            self._ask_if_needed()

    @property
    def _draws(self) -> int:
        return min(self._session.sent, default=0)

    def _earliest_end(self, judged: int) -> int:
        return max(self._session.run.rule.min_draws, next_checkpoint(judged))

    def _time_of(self, draws: float) -> float:
        """When the shortest chain will have this many draws, if its warm-up is over."""
        speed = max(self._speeds)
        return self._read_at + (draws - self._draws) / speed if speed else math.inf

    def _time_of_read(self) -> float:
        if not self._rows:
            return math.inf
        target = _READ_AT * self._earliest_end(self._draws)
        # A far target is approached by halves, as the speed may change on the way.
        is_far = self._draws < 0.85 * target
        return self._time_of((self._draws + target) / 2 if is_far else target)

    def _time_of_pause(self) -> float:
        if not self._rows or self._monitor_is_away or not self._session.run.rule.auto_stop:
            return math.inf
        return self._time_of(_PAUSE_AT * self._earliest_end(self._judged)) - _PAUSE_DELAY

    def _ask_if_needed(self) -> None:
        is_free = not (self._asking and self._asking.is_alive())
        if is_free and self._draws and self._draws >= self._earliest_end(self._judged):
            self._asking = threading.Thread(target=self._ask, args=[self._draws], daemon=True)
            self._asking.start()

    def _ask(self, draws: int) -> None:
        try:
            self._session.wait_until_judged(draws)
            self._monitor_is_away = False
        except StreamdiagError:
            self._monitor_is_away = True
        self._judged = draws


class _ArrowReader:
    def __init__(
        self, session: Session, model: Any, chains: int, statistics: dict[str, str]
    ) -> None:
        self._session, self._model, self._statistics = session, model, statistics
        self.seen = [0] * chains  # rows of the raw trace, which starts with warm-up

    def take(self, draw_batches: list[Any], statistic_batches: list[Any]) -> None:
        for draws, statistics in zip(draw_batches, statistic_batches, strict=True):
            draws, statistics = pyarrow.record_batch(draws), pyarrow.record_batch(statistics)
            if not len(statistics):
                continue
            chain = statistics["chain"][0].as_py()
            first, self.seen[chain] = self.seen[chain], len(statistics)
            shown = set(filter(self._is_shown, draws.schema.names))
            variables = _arrays(draws[first:], shown)
            found = _arrays(statistics[first:], {*self._statistics, "tuning"})
            dims = {field.name: _listed(field, b"dims") for field in draws.schema}
            variables |= renamed_statistics(found, self._statistics)
            self._send(chain, variables, dims, int(found["tuning"].sum()))

    def take_rest(self, tree: Any) -> None:
        """Send what came between the last read and the sampler's own end."""
        dims = {name: values.dims[2:] for name, values in tree["posterior"].data_vars.items()}
        for chain in range(len(self.seen)):
            first = self._session.sent[chain] if self._session.sent else 0
            if not first and "warmup_posterior" in _groups(tree):
                warmup = self.chain_of(tree, chain, self.seen[chain], "warmup_")
                self._send(chain, warmup, dims, tree["warmup_posterior"].sizes["draw"])
            self._send(chain, self.chain_of(tree, chain, first), dims, 0)

    def chain_of(self, tree: Any, chain: int, first: int = 0, prefix: str = "") -> Variables:
        posterior, statistics = (
            {name: x.values[chain, first:] for name, x in tree[prefix + group].data_vars.items()}
            for group in ("posterior", "sample_stats")
        )
        shown = {name: values for name, values in posterior.items() if self._is_shown(name)}
        return shown | renamed_statistics(statistics, self._statistics)

    def _is_shown(self, name: str) -> bool:
        """Not a transformed copy, such as `tau_log__`, which older releases keep in the result."""
        hidden = getattr(self._model, "reparameterized_names", None) or ()
        return not name.endswith("__") and name not in hidden

    def _send(self, chain: int, variables: Variables, dims: Any, warmup: int) -> None:
        session = self._session
        if not session.sent:
            expect_divergences(variables)
            session.open(column_names(variables, 1, dims, self._model.coords), len(self.seen))
        session.send_split(chain, as_rows(variables, 1), warmup)


def _arrays(batch: Any, names: Container[str]) -> dict[str, Array]:
    arrays = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if field.name in names:
            flat = column.flatten() if hasattr(column, "flatten") else column
            shape = len(batch), *map(int, _listed(field, b"shape"))
            arrays[field.name] = flat.to_numpy(zero_copy_only=False).reshape(shape)
    return arrays


def _listed(field: Any, key: bytes) -> list[str]:
    text: str = (field.metadata or {}).get(key, b"").decode()
    return text.split(",") if text else []
