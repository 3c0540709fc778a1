"""What every adapter shares: its options, the cap, the run, progress, Ctrl-C and the verdict."""

import contextlib
import copy
import inspect
import math
import os
import signal
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from functools import cached_property
from types import FrameType
from typing import Any

import numpy as np
import psutil
from rich.text import Text

from streamdiag.adapters.earlier_run import EarlierRun, StateSaver
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.client.run import Run, start
from streamdiag.model.draws import Array, Indices
from streamdiag.model.errors import InputError, StreamdiagError, warn_caller, whole_number
from streamdiag.model.names import folded, is_parameter, log_density, matcher
from streamdiag.model.rule import Rule, checked_rule
from streamdiag.model.spec import DrawSpec
from streamdiag.model.text import size
from streamdiag.model.verdict import Verdict, worst_of_each_kind
from streamdiag.stats.normal import normal_quantile_error
from streamdiag.views.progress import showing_progress
from streamdiag.views.run_text import console

_BATCH_SHARE = 0.03  # the time between two sends, as a share of the time so far
_BATCH_SECONDS = 0.2, 1.0  # the least and the most time between two sends
_POLL_SECONDS = 0.005
_FAILING_SECONDS = 5.0  # after a sampler's error, the longest wait for the verdict `failed`
DEFAULT_CAP = 100_000  # draws a chain
_CAP_FOR_WITHIN = 1_000_000  # what it needs depends on the sd, which is not known at the start
_DEFAULT_VALUES = 1 << 28  # 2 GiB; fixed, so that a verdict does not depend on the machine
_WARMUP_VALUES = 1 << 24  # 128 MiB
_SHARED_OPTIONS = """
`rule`, `name` and `monitor` are as for `streamdiag.start`. So is `rejoin_within`, but by default a
sampler that dies ends its run at once. `progress` shows the run as it goes, `store_ignored=False`
leaves what the rule does not judge out of the stored run, and `keep=False` deletes that run once
the result is built. `continue_from` is an earlier run of the same model and data, or its name or
id: the chains go on from its last draws, and the result has the old draws and the new as one.
"""

Duration = float | str | timedelta


def with_shared_options[F: Callable[..., Any]](sample: F) -> F:
    """Describe the options that go to `Session`, in an adapter's docstring."""
    sample.__doc__ = f"{inspect.cleandoc(sample.__doc__ or '')}\n{_SHARED_OPTIONS}"
    return sample


class Session(contextlib.ExitStack):
    """One call of an adapter: `open`, `send` while `sampling` and not `over`, then `finish`.

    The result is to be built inside the `with` block: only leaving it without an error can delete
    the run.
    """

    run: Run
    names: list[str]  # the sampler's columns, stored or not
    cap: float  # the most draws a chain, held ones included, as last heard from the monitor
    verdict: Verdict
    kept: slice  # those of the new draws that are in the verdict's range

    def __init__(
        self,
        name: str,
        rule: Rule | None,
        monitor: MonitorArgument,
        progress: bool,
        keep: bool = True,
        store_ignored: bool = True,
        rejoin_within: Duration = 0,
        continue_from: str | Run | None = None,
    ) -> None:
        super().__init__()
        self._name, self._progress = name, progress
        self._keep, self._store_ignored, self._rejoin_within = keep, store_ignored, rejoin_within
        self.rule = checked_rule(rule)  # after `finish`, as it was at the verdict
        self.earlier = None if continue_from is None else EarlierRun(continue_from, monitor)
        self.held = self.earlier.held if self.earlier else 0
        self._monitor = monitor or (self.earlier.connection_file if self.earlier else None)
        self._interrupts, self._began = _Interrupts(), time.monotonic()
        self._display = contextlib.ExitStack()
        self._told_to_stop = self._has_pushed = self._has_sampled = False
        self._stored: Indices | slice = slice(None)  # the columns that are sent
        self._reached_cap = math.inf  # a cap that some chain has reached can no longer be raised
        self._undelivered = ""  # why the monitor may lack draws
        self.length: int | None = None  # the sampler's own setting for its draws a chain
        # The sampler's limits, to be set before `open`:
        self.max_treedepth: int | None = None
        self.most_draws: int | None = None
        self.sent: list[int] = []  # each chain's new draws after warm-up; empty until `open`

    def take_length(self, draws: int | None) -> None:
        """The sampler's own setting for its length, if it is given, serves as a cap."""
        if draws is not None:
            self.length = draws = whole_number("The number of draws", draws)
            self.rule = self.rule.changed(max_draws=min(draws, self.rule.max_draws or draws))

    def chains_for(self, given: int | None) -> int:
        """By default 4, or as many as the earlier run has."""
        usual = self.earlier.chains if self.earlier else 4
        chains = usual if given is None else whole_number("chains", given)
        if self.earlier:
            self.earlier.check_chains(chains)
        return chains

    def cap_for(self, chains: int, columns: int, default: int = DEFAULT_CAP) -> int:
        """The most draws a chain. Unless it is given, a wide model gets fewer, to fit in memory."""
        return self.rule.max_draws or self._default_cap(chains, columns, default)

    def reserve(self, chains: int, columns: int, *, to_spare: bool = False) -> int:
        """For a sampler that allocates all its draws at the start: how many new ones to allow.

        With `to_spare`, the rule's `max_draws` can later be raised: to the sampler's own length if
        that is given, and otherwise as far as the default cap.
        """
        most = cap = self.cap_for(chains, columns)
        if to_spare:
            spare = min(DEFAULT_CAP, _DEFAULT_VALUES // (chains * columns))
            most = self.length or max(cap, spare)
        needed, memory = 8 * most * chains * columns, psutil.virtual_memory().total
        if needed > memory:
            setting = "number of draws" if most == self.length else "max_draws"
            raise InputError(
                f"This sampler would reserve {size(needed)} for {most:,} draws a chain, and the "
                f"machine has {size(memory)}. Give a lower {setting}, or record fewer variables."
            )
        self.rule, self.most_draws = self.rule.changed(max_draws=cap), most
        return max(0, most - self.held)  # `open` refuses a cap below the held draws

    def check_columns(self, names: Sequence[str], chains: int) -> None:
        """Settle which columns are stored. A continued run has those of the earlier one."""
        self.names = list(names)
        if self.earlier:
            self.earlier.check_chains(chains)
            self._stored = self.earlier.columns_among(names, _needed(names, chains, self.rule))
        elif not self._store_ignored:
            self._stored = _needed(names, chains, self.rule)

    def open(
        self,
        names: Sequence[str],
        chains: int,
        groups: Iterable[Hashable] | None = None,
        default_cap: int = DEFAULT_CAP,
    ) -> None:
        """Start the run. If the draws that it holds bring a verdict, it is `over` at once."""
        self.check_columns(names, chains)
        self.cap = cap = self.cap_for(chains, max(1, len(names)), default_cap)
        rule = self.rule = self.rule.changed(max_draws=cap)
        self._began = time.monotonic()
        if not isinstance(self._stored, slice):
            names = [names[column] for column in self._stored]
            rule = _without_unmatched_patterns(rule, names)
        self._owner = start(
            self._name,
            names,
            chains,
            rule,
            groups=groups,
            max_treedepth=self.max_treedepth,
            rejoin_within=self._rejoin_within,
            keep=self._keep,
            continue_from=self.earlier.run if self.earlier else None,
            most_draws=self.most_draws,
            monitor=self._monitor,
        )
        # A copy never deletes the run, as the owner would once it has seen the verdict.
        self.run = copy.copy(self._owner)
        self._first_rule = self.run.rule
        self.saver = StateSaver(self.run, self._monitor)
        self.sent = [0] * chains
        self._warmup = _WarmupEnd(self.run)
        self.push(self._leave)
        self.push(self._display)
        if self.earlier and self.run.held != self.held:
            raise self.earlier.refusal("it is still growing", "Stop it, and try again.")
        self._told_to_stop = bool(self.held and self.run.verdict)
        if self._progress and self.run.groups and not self._told_to_stop:
            self._explain_raised_ess()

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        self._interrupts.install(self)
        with self._interrupts.catching():
            yield
        self._has_sampled = True

    @property
    def batch_seconds(self) -> float:
        """The time between sends. Each takes a few milliseconds, so a long run sends seldom."""
        return float(np.clip(_BATCH_SHARE * (time.monotonic() - self._began), *_BATCH_SECONDS))

    @property
    def over(self) -> bool:
        return self._interrupts.seen or self._told_to_stop or self.left == 0

    @property
    def count(self) -> int:
        """The draws that all chains have, held ones included."""
        return self.held + min(self.sent, default=0)

    @property
    def left(self) -> float:
        """How many draws the shortest chain may still make."""
        return max(0, self.cap - self.count) if self.sent else math.inf

    @cached_property
    def spec(self) -> DrawSpec:
        """The run's columns and chains, with the rule that it started with."""
        run = self.run
        return DrawSpec(
            names=run.names, chains=run.chains, rule=self._first_rule, groups=run.groups
        )

    def send(self, chain: int, rows: Array, *, warmup: bool = False) -> None:
        """One chain's (draws, columns)."""
        self.sent[chain] += 0 if warmup else len(rows)
        if warmup:
            self._warmup.add(chain, rows[None, :, self._stored])
        self._push(self.run.chain(chain).extend, rows, warmup, self.sent[chain])

    def send_split(self, chain: int, rows: Array, warmup: int) -> None:
        """Rows of which the first `warmup` are warm-up."""
        for part, is_warmup in ((rows[:warmup], True), (rows[warmup:], False)):
            if len(part):
                self.send(chain, part, warmup=is_warmup)

    def send_all(self, rows: Array, *, warmup: bool = False) -> None:
        """(chains, draws, columns) of chains that move in step."""
        self.sent = [self.sent[0] + (0 if warmup else rows.shape[1])] * len(self.sent)
        if warmup:
            self._warmup.add(0, rows[..., self._stored])
        self._push(self.run.extend, rows, warmup, self.sent[0])

    def listen(self) -> None:
        """Hear a stop or a new cap while there is nothing to `send`."""
        if self.sent:
            shortest = int(np.argmin(self.sent))
            self.send(shortest, np.empty((0, len(self.names))), warmup=not self.sent[shortest])

    def wait_until_judged(self, count: int) -> None:
        """Block until the monitor has applied the rule to `count` draws a chain, or is found away.

        Another thread may call this.
        """
        observer = Observer(self._monitor, start=False)
        status = observer.status(self.run.id)
        while not (status.verdict or self.over) and status.draws < count:
            time.sleep(_POLL_SECONDS)
            status = observer.status(self.run.id)
        if status.verdict or observer.status(self.run.id, fresh=True).verdict:
            self._told_to_stop = True

    def finish(self, rows_of: Callable[[int], Array]) -> slice:
        """Get the verdict, and return the range of the new draws that are in it.

        `rows_of` gives a chain's new draws after warm-up again, should the monitor be away.
        """
        if not self.sent:
            raise KeyboardInterrupt
        was_interrupted = self._interrupts.seen or not self.over
        verdict = self._monitors_verdict(was_interrupted) or self._judge_here(rows_of)
        self.verdict = verdict
        self._note_rule(self.run.rule)
        if not verdict.draws:
            if was_interrupted:
                raise KeyboardInterrupt
            raise StreamdiagError(
                f"The run ended before every chain had a draw after warm-up ({verdict.status}), so "
                "there is no result. Allow it more time, or shorten the warm-up."
            )
        if self._progress:
            console(stderr=True).print(Text(_closing_report(verdict)), soft_wrap=True)
        elif verdict.status == "failed":  # nothing else would say why the result is short
            warn_caller(_closing_report(verdict))
        self.kept = slice(max(0, verdict.burn_in - self.held), max(0, verdict.draws - self.held))
        return self.kept

    def held_rows(self) -> Array:
        """The held draws in the verdict's range, as (chains, draws, `names`).

        A column that the earlier run did not store is NaN.
        """
        assert self.earlier
        held = self.earlier.draws[:, self.verdict.burn_in : self.verdict.draws]
        rows = np.full((*held.shape[:2], len(self.names)), np.nan)
        rows[..., self._stored] = held
        stored = set(self.earlier.names)
        if held.size and (lacking := [name for name in self.names if name not in stored]):
            warn_caller(
                f"Run {self.earlier.run.name!r} did not store {folded(lacking)}, so the first "
                f"{held.shape[1]:,} draws of the result have NaN for them."
            )
        return rows

    def _default_cap(self, chains: int, columns: int, default: int) -> int:
        rule = self.rule
        least = max(2 * rule.min_draws, 2 * self.held, math.ceil(10 * _ess_asked(rule) / chains))
        usual = max(default, _CAP_FOR_WITHIN) if rule.within else default
        return max(least, min(usual, _DEFAULT_VALUES // (chains * columns)))

    def _explain_raised_ess(self) -> None:
        """The progress display would otherwise show a target that the rule does not state."""
        spec = self.spec
        least = spec.least_ess[spec.watched].min()
        if least > spec.independent_ess[spec.watched].min():
            note = (
                f"The {spec.chains:,} chains depend on each other, so each must run for "
                f"{least / spec.chains:.0f} autocorrelation times. That is an ESS of {least:,.0f}."
            )
            console(stderr=True).print(Text(note), soft_wrap=True)

    def _note_rule(self, rule: Rule) -> None:
        """Copy into `self.rule` the settings that were changed during the run."""
        changed = {name: value for name, value in rule if value != getattr(self._first_rule, name)}
        if "ignore" in changed:  # what is not stored is still not judged
            unstored = [each for each in self.rule.ignore if each not in self._first_rule.ignore]
            changed["ignore"] = (*unstored, *rule.ignore)
        self.rule = self.rule.changed(**changed | {"count_warmup": rule.count_warmup})

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            self.saver.close(is_delivered=False)
            self._owner.delete_unless_kept()
            return
        if not hasattr(self, "verdict"):
            if isinstance(error, Exception) and not self._has_sampled:
                self._fail(error)
            else:
                self.run.__exit__(type(error))
                self._owner.__exit__(type(error))
        self.saver.close(is_delivered=False)
        if not self.count:
            return
        if self._has_sampled and isinstance(error, Exception):
            raise StreamdiagError(
                f"Sampling is over, but its result could not be built ({error!r:.300}). "
                f"{self._where_the_draws_are()}"
            ) from error
        error.add_note(self._where_the_draws_are())

    def _where_the_draws_are(self) -> str:
        run, is_path = self.run.id, isinstance(self._monitor, str | os.PathLike)
        monitor = f", monitor={str(self._monitor)!r}" if is_path else ""
        return (
            f"The draws are kept: streamdiag.open({run!r}{monitor}).draws() returns them, and "
            f"`streamdiag export {run} --out draws.nc` saves them. {self._undelivered}"
        ).strip()

    def _fail(self, error: Exception) -> None:
        """The monitor ends the run as `failed`, at once unless it is given time to rejoin."""
        self.run.__exit__(type(error))  # delivers the draws of every chain first
        (self.run if self._has_pushed else self.run.chain(0)).fail(error)
        if not self._rejoin_within:
            with contextlib.suppress(StreamdiagError, TimeoutError):
                self.run.wait(timeout=_FAILING_SECONDS)

    def _push(
        self, extend: Callable[[Array, bool], bool], rows: Array, warmup: bool, sent: int
    ) -> None:
        if self._progress and not self._has_pushed:  # no sooner, as PyMC may have yet to fork
            self._display.enter_context(showing_progress(self.run.id, self._monitor))
        self._has_pushed = True
        try:
            stop = extend(rows[..., self._stored], warmup)
        except StreamdiagError as refusal:
            warn_caller(f"{refusal} Sampling goes on to the cap.")
            stop = self._is_out_of_time()
        self.cap = min(self.run.limit or math.inf, self._reached_cap)
        if stop and self.held + sent >= self.cap:  # this chain is told to stop, and not the others
            self._reached_cap = self.cap
        elif stop:
            self._told_to_stop = True

    def _is_out_of_time(self) -> bool:
        return time.monotonic() > self._began + (self.run.rule.max_time or math.inf)

    def _monitors_verdict(self, was_interrupted: bool) -> Verdict | None:
        """None, with a warning, if the monitor is away or Ctrl-C ends the wait for it."""
        verdict, trouble = None, "The wait for the monitor was interrupted."
        with self._interrupts.catching():
            try:
                verdict = self.run.stop() if was_interrupted else self._wait_for_verdict()
                self.run.close()
                self.saver.close(is_delivered=True)
            except StreamdiagError as error:
                trouble = str(error)
        self._display.close()
        if verdict is None:
            self._undelivered = trouble
            warn_caller(f"The draws are judged in this process. {trouble}")
        return verdict

    def _wait_for_verdict(self) -> Verdict:
        self.run.close()
        # Unlike `wait`, asking for the verdict raises if the monitor has gone.
        while True:
            with contextlib.suppress(TimeoutError):
                return self.run.wait(timeout=2)
            if verdict := self.run.verdict:
                return verdict

    def _judge_here(self, rows_of: Callable[[int], Array]) -> Verdict:
        """A verdict depends on the draws and the rule alone, so the monitor would give the same."""
        from streamdiag.tracking.tracker import replay  # loads numba

        run, common = self.run, min(self.sent)
        if not self.count:
            return Verdict(status="stopped", burn_in=0, draws=0)
        draws = np.empty((run.chains, self.count, len(run.names)))
        for chain in range(run.chains if common else 0):
            draws[chain, self.held :] = rows_of(chain)[:common, self._stored]
        rule = run.rule.changed(max_draws=run.limit)
        if self.earlier:
            draws[:, : self.held] = self.earlier.draws
            rule = rule.changed(min_draws=max(rule.min_draws, self.held))
        verdict = replay(
            draws,
            rule,
            names=run.names,
            warmup=self._warmup.draws(),
            groups=run.groups,
            max_treedepth=self.max_treedepth,
        )
        if verdict.status != "ended":
            return verdict
        status = "out_of_budget" if self._is_out_of_time() else "stopped"
        return verdict.model_copy(update={"status": status})


class _WarmupEnd:
    """The last of the warm-up, for judging without the monitor. A very wide run keeps none."""

    def __init__(self, run: Run) -> None:
        is_small = run.rule.min_draws * run.chains * len(run.names) <= _WARMUP_VALUES
        self._most = run.rule.min_draws if run.rule.count_warmup and is_small else 0
        self._blocks: dict[int, deque[Array]] = {}  # by the first of their chains
        self._lengths: Counter[int] = Counter()
        self._chains = run.chains

    def add(self, chain: int, rows: Array) -> None:
        """(chains, draws, columns), of the chains from this one on."""
        if self._most and rows.size:
            blocks = self._blocks.setdefault(chain, deque())
            blocks.append(rows[:, -self._most :].copy())
            self._lengths[chain] += blocks[-1].shape[1]
            while self._lengths[chain] - blocks[0].shape[1] >= self._most:
                self._lengths[chain] -= blocks.popleft().shape[1]

    def draws(self) -> list[Array] | None:
        parts = (np.concatenate(blocks, axis=1) for _, blocks in sorted(self._blocks.items()))
        each = [chain for part in parts for chain in part]
        return each if len(each) == self._chains else None


def _ess_asked(rule: Rule) -> float:
    """The largest ESS that the rule's `ess` and `mcse` imply, for a normal parameter."""
    error = max(map(normal_quantile_error, rule.quantiles), default=1)
    precise = [(error / mcse) ** 2 for mcse in rule.by_pattern("mcse").values()]
    return max([*rule.by_pattern("ess").values(), *precise])


def _needed(names: Sequence[str], chains: int, rule: Rule) -> Indices:
    """The columns that bear on the verdict."""
    spec = DrawSpec.checked(names, rule, None, warn=False, chains=chains)
    for warning in spec.warnings():  # `start` is not given the patterns that match nothing
        warn_caller(warning, UserWarning)
    is_needed = np.ones(len(names), bool)
    is_needed[spec.parameters] = False
    is_needed[spec.watched] = True
    if density := log_density(names):  # findings use it, even if the rule does not
        is_needed[density[0]] = True
    return np.flatnonzero(is_needed)


def _without_unmatched_patterns(rule: Rule, stored: Sequence[str]) -> Rule:
    parameters = list(filter(is_parameter, stored))
    only, ignore = (
        [pattern for pattern in patterns if any(map(matcher([pattern]).match, parameters))]
        for patterns in (rule.only, rule.ignore)
    )
    return rule.changed(only=only, ignore=ignore)


def _closing_report(verdict: Verdict) -> str:
    """The findings, and the worst blocker of each kind, as a wide model may have hundreds."""
    worst = worst_of_each_kind(verdict.blockers)
    text = str(verdict.model_copy(update={"blockers": worst}))
    more = sum(blocker.message not in text for blocker in verdict.blockers)
    return f"{text}\n  verdict.blockers has {more} more." if more else text


class _Interrupts:
    """The first Ctrl-C is only noted; a second is raised, for a draw that takes too long."""

    def __init__(self) -> None:
        self.seen = False
        self._raises_next = False

    def install(self, until: contextlib.ExitStack) -> None:
        """Handle SIGINT until the stack closes, unless the program has its own handler."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            until.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, self._note)

    @contextlib.contextmanager
    def catching(self) -> Iterator[None]:
        """Ctrl-C ends the block and not the call, so that the draws so far are returned."""
        try:
            yield
        except KeyboardInterrupt:
            self.seen = True
        except Exception:
            # A terminal interrupts worker processes too, and samplers take that for a crash.
            if not self.seen:
                raise
        finally:
            self._raises_next = False

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.seen = True
        if self._raises_next:
            raise KeyboardInterrupt
        self._raises_next = True


def refuse(options: Mapping[str, Any], name: str, remedy: str, *, allowed: object = None) -> None:
    """Raise if one of the sampler's options is given any value but the `allowed` one."""
    if options.get(name, allowed) is not allowed:
        raise InputError(f"The adapter cannot take {name}={options[name]!r:.80}. {remedy}")
