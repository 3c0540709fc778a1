"""nutpie: sample in the background, read the growing trace, and pause if the monitor lags."""

import contextlib
import dataclasses
import math
import threading
import time
from collections import deque
from collections.abc import Container
from typing import Any

import numpy as np

from streamdiag.adapters import arviz_results
from streamdiag.adapters.earlier_run import EarlierRun
from streamdiag.adapters.internals import Internals, check_internals
from streamdiag.adapters.session import Duration, Session, refuse, with_shared_options
from streamdiag.adapters.statistics import expect_divergences
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.run import Run
from streamdiag.model.draws import Array, Variables, as_rows
from streamdiag.model.errors import InputError, StreamdiagError, needing
from streamdiag.model.names import column_names, renamed_statistics
from streamdiag.model.rule import Rule
from streamdiag.model.verdict import Verdict
from streamdiag.stats.checkpoints import next_checkpoint

with needing("nutpie"):
    import pyarrow
    from nutpie.sample import sample as nutpie_sample

# The public `inspect` would rebuild a whole result at each read, at ten times the cost.
INTERNALS: Internals = {
    "nutpie.sample:_BackgroundSampler": ["_sampler"],
    "nutpie._lib:PySampler": ["inspect", "wait"],
    "nutpie._lib:PyTrace": ["get_arrow_trace"],
}
# Where each kind of model keeps the function that gives a chain's start. Stan's has none.
_START_FIELDS = ("initial_point_func", "_make_initial_points")
_POSITION = "unconstrained_draw"
_ONE_DRAW = {"tune": 1, "draws": 1}
_OWN_STATISTICS = 32  # about how many values nutpie stores beside each draw
_SHORTEST_WAIT, _JOIN_WAIT = 0.0005, 0.05  # seconds
_READING_SHARE = 0.003  # of the time, spent on reads for progress; each copies the whole trace
_UNSEEN_SHARE = 0.1  # the longest gap between two reads, as a share of the time so far
# The trace is read, and the sampler paused, at these multiples of the next length at which the run
# could end. The manual promises at most 1.1, which leaves room for an error in the speed.
_READ_AT, _PAUSE_AT = 1.03, 1.07
_PAUSE_DELAY = 0.02  # seconds that a pause may need to take hold on a busy machine
_SLOW_READ = 0.05  # seconds that a read may take on a busy machine
_LONGEST_PAUSE = 10  # seconds, after which the monitor counts as away


@with_shared_options
def sample(
    compiled_model: Any,
    *,
    rule: Rule | None = None,
    name: str = "nutpie",
    monitor: MonitorArgument = None,
    progress: bool = True,
    keep: bool = True,
    store_ignored: bool = True,
    rejoin_within: Duration = 0,
    continue_from: str | Run | None = None,
    **options: Any,
) -> tuple[Any, Verdict]:
    """`nutpie.sample` until the rule passes. Returns the verdict's draws, and the verdict.

    `options` go to `nutpie.sample`; `draws` there is the cap.
    """
    if not hasattr(type(compiled_model), "n_dim"):
        raise InputError(
            f"compiled_model is {compiled_model!r:.80}. Give the result of "
            "nutpie.compile_pymc_model or nutpie.compile_stan_model."
        )
    progress = options.pop("progress_bar", True) and progress
    draws = options.pop("draws", None)
    session = Session(
        name, rule, monitor, progress, keep, store_ignored, rejoin_within, continue_from
    )
    session.take_length(draws)
    with session:
        result = sample_in(session, compiled_model, **options)
        return arviz_results.finished(session, result), session.verdict


def sample_in(
    session: Session,
    model: Any,
    positions: Array | None = None,
    *,
    chains: int | None = None,
    **options: Any,
) -> Any:
    """The new draws alone. `positions` are those of a continued run's last draws, if known."""
    check_internals(INTERNALS)
    refuse(options, "blocking", "It returns at the verdict.", allowed=True)
    refuse(options, "return_raw_trace", "It returns ArviZ's format.", allowed=False)
    refuse(options, "zarr_store", "The monitor stores the draws; or save the result with to_zarr.")
    chains, session.max_treedepth = session.chains_for(chains), options.get("maxdepth")
    statistics = dict(arviz_results.NUTPIE_STATISTICS)
    is_mclmc = options.get("sampler") == "mclmc"
    if is_mclmc:  # E-BFMI supposes that momentum is drawn afresh
        del statistics["energy"]
    reader = _ArrowReader(session, model, chains, statistics)
    if earlier := session.earlier:
        arviz_results.allow_one_draw(session)
        options["seed"] = earlier.seed(options.get("seed"))
        model, (draws, found) = _at_last_draws(earlier, reader, model, positions, options["seed"])
    else:
        [(draws, found)] = _trial(model, 1, options)
    width = _flat(draws, 0).size + _OWN_STATISTICS + (model.n_dim if reader.needs_position else 0)
    if hides_position := reader.needs_position and not options.get("store_unconstrained"):
        options["store_unconstrained"] = True
    options |= {
        "draws": session.reserve(chains, width),
        "chains": chains,
        "cores": chains,  # or some chains would not start until others end
        "progress_bar": False,
    }
    if earlier:
        reader.open(draws, found)
    tree: Any = None if session.over else _sampled(session, reader, model, options)
    kept = session.finish(lambda chain: as_rows(reader.chain_of(tree, chain), 1))
    if kept.start == kept.stop:  # only held draws are kept, and one draw gives the shapes
        kept = slice(1)
        if tree is None:
            no_steps = {} if is_mclmc else {"maxdepth": 0}
            tree = nutpie_sample(model, **options | no_steps | _ONE_DRAW)
    _cut(tree, kept)
    if hides_position:
        _drop_position(tree)
    return tree


def _cut(tree: Any, kept: slice) -> None:
    """This also cuts the padding that brings the shorter chains up to the longest."""
    for name, group in arviz_results.groups_of_draws(tree).items():
        cut = group.isel(draw=kept).copy(deep=True)
        tree[name] = cut.assign_coords(draw=np.arange(cut.sizes["draw"]))


def _drop_position(tree: Any) -> None:
    for name, group in arviz_results.groups(tree).items():
        if _POSITION in group:
            tree[name] = group.drop_vars([_POSITION, *group[_POSITION].dims[2:]], errors="ignore")


def _sampled(session: Session, reader: _ArrowReader, model: Any, options: dict[str, Any]) -> Any:
    """None if some chain has no draw after warm-up."""
    sampler = nutpie_sample(model, **options | {"blocking": False})
    try:
        with session.sampling():
            _follow(session, sampler, reader)
    except BaseException:
        with contextlib.suppress(Exception):  # a sampler that failed has ended already
            sampler.cancel()
        raise
    if min(session.sent, default=0):
        return sampler.abort()
    sampler.cancel()
    return None


def _trial(model: Any, chains: int, options: dict[str, Any]) -> list[tuple[Any, Any]]:
    """Each chain's draws and statistics, at its starting point. The chains start in their order.

    Not every kind of model states its shapes, or can be called from Python.
    """
    start = {name: options[name] for name in ("seed", "init_mean") if name in options}
    fixed = {"cores": 1, "maxdepth": 0, "progress_bar": False, "return_raw_trace": True}
    trace = nutpie_sample(model, chains=chains, **start | fixed | _ONE_DRAW)
    return _batches(trace)


def _at_last_draws(
    earlier: EarlierRun, reader: _ArrowReader, model: Any, positions: Array | None, seed: int
) -> tuple[Any, tuple[Any, Any]]:
    """The model with each chain starting at its last draw, and a `_trial` of its first chain."""
    if not (field := _start_field(model)):
        cause = "nutpie cannot choose where the chains of a Stan model start"
        raise earlier.refusal(cause, "Sample it with the cmdstan adapter, which can go on.")
    count = earlier.held
    if positions is None:
        if not (saved := earlier.state("nutpie")) or saved["count"] > count:
            cause = "it has no positions saved by nutpie, which starts on the unconstrained scale"
            raise earlier.refusal(cause, "For a PyMC model, go on with the pymc adapter.")
        positions, count = saved["positions"], int(saved["count"])
    if positions.shape[1] != model.n_dim:
        raise earlier.another_model(f"it had {positions.shape[1]:,} dimensions")
    # The function is told only a seed, which is the same for a chain in each call with our seed.
    chain_of: dict[int, int] = {}

    def start(own: int) -> Array:
        return np.array(positions[chain_of.setdefault(own, len(chain_of))])

    model = dataclasses.replace(model, **{field: start})
    try:
        trial = _trial(model, len(positions), {"seed": seed})
    except RuntimeError as error:
        raise earlier.another_model("the model has no density at its last draws") from error
    reader.check_columns(*trial[0])
    densities = [statistics["logp"][0].as_py() for _, statistics in trial]
    earlier.check_density(densities, earlier.draws[:, count - 1, earlier.names.index("lp__")])
    return model, trial[0]


def _start_field(model: Any) -> str | None:
    return next((field for field in _START_FIELDS if hasattr(model, field)), None)


def _follow(session: Session, sampler: Any, reader: _ArrowReader) -> None:
    """Send the draws until the sampler has reached its own end, or is to be stopped."""
    pace = _Pace(session)
    while True:
        has_ended = False
        with contextlib.suppress(TimeoutError):
            sampler._sampler.wait(pace.seconds_to_wait())
            has_ended = True
        session.listen()
        must_wait = pace.must_wait() and not has_ended
        if not (has_ended or must_wait or session.over or pace.must_read()):
            continue
        is_paused = not has_ended and (must_wait or session.over or pace.is_too_fast_to_read())
        if is_paused:
            sampler.pause()
        now, spent = time.monotonic(), time.thread_time()
        reader.take(batches := _batches(sampler._sampler.inspect()))
        pace.note_read(now, list(reader.seen), time.thread_time() - spent)
        if must_wait:
            pace.wait_for_monitor()
        is_last = has_ended or session.over
        if min(session.sent, default=0) and (is_last or session.saver.is_due):
            reader.save_positions(batches)
        if is_last:
            return
        del batches  # a copy of the whole trace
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
        self._judged = session.held  # draws a chain that the monitor has judged without a verdict
        self._asking: threading.Thread | None = None
        self._monitor_is_away = False

    def seconds_to_wait(self) -> float:
        events = [self._due, self._time_of_read(), self._time_of_pause()]
        longest = self._session.batch_seconds / 4
        return float(np.clip(min(events) - time.monotonic(), _SHORTEST_WAIT, longest))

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
            self._asking.join(_JOIN_WAIT)
            self._monitor_is_away |= time.monotonic() > deadline
            if self._monitor_is_away:
                return
            self._ask_if_needed()

    @property
    def _draws(self) -> int:
        return self._session.count

    def _earliest_end(self, judged: int) -> int:
        session = self._session
        warmup = min(rows - sent for rows, sent in zip(self._rows, session.sent, strict=True))
        least = max(session.spec.earliest_stop, session.run.rule.min_draws - warmup)
        return max(least, next_checkpoint(judged))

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
        if is_free and self._rows and self._draws >= self._earliest_end(self._judged):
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
    """Sends the new rows of nutpie's raw trace: Arrow batches of draws and of statistics."""

    def __init__(
        self, session: Session, model: Any, chains: int, statistics: dict[str, str]
    ) -> None:
        self._session, self._model, self._statistics = session, model, statistics
        self.seen = [0] * chains  # rows of the raw trace, which starts with warm-up
        # A PyMC model's draws begin with its unconstrained position. For a model of Python
        # functions, nutpie must be asked to store that position among the statistics.
        self.needs_position = _start_field(model) == _START_FIELDS[1] and (
            getattr(model, "reparameterized_names", None) is None
        )

    def check_columns(self, draws: Any, statistics: Any) -> None:
        self._session.check_columns(self._names(draws, statistics), len(self.seen))

    def open(self, draws: Any, statistics: Any) -> None:
        expect_divergences(names := self._names(draws, statistics))
        self._session.open(names, len(self.seen))

    def take(self, batches: list[tuple[Any, Any]]) -> None:
        for draws, statistics in batches:
            if not self._session.sent:
                self.open(draws, statistics)
            chain = statistics["chain"][0].as_py()
            first, self.seen[chain] = self.seen[chain], len(statistics)
            rows = as_rows(self._variables(draws[first:], statistics[first:]), 1)
            warmup = _arrays(statistics[first:], {"tuning"})["tuning"].sum()
            self._session.send_split(chain, rows, int(warmup))

    def save_positions(self, batches: list[tuple[Any, Any]]) -> None:
        """Those of the last draw that all chains have, for a run that goes on from this one."""
        session, positions = self._session, []
        if not _start_field(self._model):
            return
        for (draws, statistics), seen, sent in zip(batches, self.seen, session.sent, strict=True):
            row = seen - sent + min(session.sent) - 1
            source = statistics.select([_POSITION]) if self.needs_position else draws
            positions.append(_flat(source, row)[: self._model.n_dim])
        state = {"positions": np.array(positions), "count": session.count}
        session.saver.save("nutpie", state, session.count)

    def chain_of(self, tree: Any, chain: int) -> Variables:
        posterior, statistics = (
            {name: x.values[chain] for name, x in tree[group].data_vars.items()}
            for group in ("posterior", "sample_stats")
        )
        shown = {name: values for name, values in posterior.items() if self._is_shown(name)}
        return shown | renamed_statistics(statistics, self._statistics)

    def _variables(self, draws: Any, statistics: Any) -> Variables:
        variables = _arrays(draws, set(filter(self._is_shown, draws.schema.names)))
        return variables | renamed_statistics(
            _arrays(statistics, self._statistics), self._statistics
        )

    def _names(self, draws: Any, statistics: Any) -> list[str]:
        dims = {field.name: _listed(field, b"dims") for field in draws.schema}
        return column_names(self._variables(draws[:1], statistics[:1]), 1, dims, self._model.coords)

    def _is_shown(self, name: str) -> bool:
        """Not a transformed copy, such as `tau_log__`, which older releases keep in the result."""
        hidden = getattr(self._model, "reparameterized_names", None) or ()
        return not name.endswith("__") and name not in hidden


def _batches(trace: Any) -> list[tuple[Any, Any]]:
    """The draws and the statistics of each chain that has any, in the order of the chains."""
    pairs = zip(*(map(pyarrow.record_batch, part) for part in trace.get_arrow_trace()), strict=True)
    begun = [(draws, statistics) for draws, statistics in pairs if len(statistics)]
    return sorted(begun, key=lambda pair: pair[1]["chain"][0].as_py())


def _flat(batch: Any, row: int) -> Array:
    return as_rows(_arrays(batch[row : row + 1], set(batch.schema.names)), 1)[0]  # type: ignore[no-any-return]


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
