"""What every adapter shares: the cap, the run, progress, Ctrl-C and the verdict."""

import contextlib
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from importlib.metadata import version
from types import FrameType
from typing import Any

import numpy as np
import psutil
from rich.text import Text

from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.client.run import Run, start
from streamdiag.model.draws import Array, Indices
from streamdiag.model.errors import InputError, StreamdiagError, whole_number
from streamdiag.model.names import log_density, matcher
from streamdiag.model.rule import Rule, checked_rule
from streamdiag.model.spec import REJOIN_SECONDS, DrawSpec
from streamdiag.model.text import size
from streamdiag.model.verdict import Verdict
from streamdiag.views.status import console, showing_progress, worst_of_each_kind

BATCH_SECONDS = 0.2  # of sampling between sends
_POLL_SECONDS = 0.005
DEFAULT_CAP = 100_000  # draws a chain
_DEFAULT_VALUES = 1 << 28  # 2 GiB; fixed, so that a verdict does not depend on the machine

Duration = float | str | timedelta


class Session(contextlib.ExitStack):
    """One call of an adapter: `open`, `send` while `sampling` and not `over`, then `finish`.

    The result is to be built inside the `with` block: only leaving it without an error can delete
    the run.
    """

    run: Run
    cap: int
    verdict: Verdict

    def __init__(
        self,
        name: str,
        rule: Rule | None,
        monitor: MonitorArgument,
        progress: bool,
        draws: int | None = None,
        *,
        keep: bool = True,
        store_ignored: bool = True,
        rejoin_within: Duration = REJOIN_SECONDS,
    ) -> None:
        """`draws` is the sampler's own setting for its length, which serves as a cap."""
        super().__init__()
        self._name, self._monitor, self._progress = name, monitor, progress
        self._keep, self._store_ignored, self._rejoin_within = keep, store_ignored, rejoin_within
        self._rule = checked_rule(rule)
        if draws is not None:
            draws = whole_number("The number of draws", draws)
            self._rule = self._rule.changed(max_draws=min(draws, self._rule.max_draws or draws))
        self._interrupts = Interrupts()
        self._display = contextlib.ExitStack()
        self._told_to_stop = self._has_sampled = False
        self._stored: Indices | slice = slice(None)  # the columns that are sent
        self._undelivered = ""  # why the monitor may lack draws
        self.max_treedepth: int | None = None  # the sampler's limit, to be set before `open`
        self.sent: list[int] = []  # each chain's draws after warm-up; empty until `open`

    def cap_for(self, chains: int, columns: int, default: int = DEFAULT_CAP) -> int:
        """The most draws a chain. Unless it is given, a wide model gets fewer, to fit in memory."""
        rule = self._rule
        ess = max(rule.by_pattern("ess").values())
        least = max(2 * rule.min_draws, math.ceil(10 * ess / chains))
        return rule.max_draws or max(least, min(default, _DEFAULT_VALUES // (chains * columns)))

    def reserve(self, chains: int, columns: int) -> int:
        """Settle the cap for a sampler that allocates all its draws at the start."""
        cap = self.cap_for(chains, columns)
        needed, memory = 8 * cap * chains * columns, psutil.virtual_memory().total
        if needed > memory:
            raise InputError(
                f"This sampler would reserve {size(needed)} for {cap:,} draws a chain, and the "
                f"machine has {size(memory)}. Give a lower max_draws, or record fewer variables."
            )
        self._rule = self._rule.changed(max_draws=cap)
        return cap

    def open(
        self,
        names: Sequence[str],
        chains: int,
        groups: Iterable[Hashable] | None = None,
        default_cap: int = DEFAULT_CAP,
    ) -> None:
        self.cap = self.cap_for(chains, max(1, len(names)), default_cap)
        rule = self._rule = self._rule.changed(max_draws=self.cap)
        self._deadline = time.monotonic() + (rule.max_time or math.inf)
        self._width = len(names)
        if not self._store_ignored:
            self._stored, names, rule = _without_ignored(names, chains, rule)
        # With `keep=False`, the run would be deleted even if building the result then failed.
        self.run = start(
            self._name,
            names,
            chains,
            rule,
            groups=groups,
            max_treedepth=self.max_treedepth,
            rejoin_within=self._rejoin_within,
            monitor=self._monitor,
        )
        self.sent = [0] * chains
        self.push(self._leave)
        self.push(self._display)
        if self._progress:
            self._display.enter_context(showing_progress(self.run.id, self._monitor))

    @contextlib.contextmanager
    def sampling(self) -> Iterator[None]:
        self._interrupts.hold(self)
        with self._interrupts.ending_only_this():
            yield
        self._has_sampled = True

    @property
    def over(self) -> bool:
        return self._interrupts.seen or self._told_to_stop or self.left == 0

    @property
    def left(self) -> int | None:
        """How many draws the shortest chain may still make."""
        return max(0, self.cap - min(self.sent)) if self.sent else None

    def send(self, chain: int, rows: Array, *, warmup: bool = False) -> None:
        """One chain's (draws, columns)."""
        self.sent[chain] += 0 if warmup else len(rows)
        # A chain at the cap is told to stop, and the others are not.
        self._told_to_stop |= self._push(self.run.chain(chain).extend, rows, warmup) and (
            self.sent[chain] < self.cap
        )

    def send_split(self, chain: int, rows: Array, warmup: int) -> None:
        """Rows of which the first `warmup` are warm-up."""
        for part, is_warmup in ((rows[:warmup], True), (rows[warmup:], False)):
            if len(part):
                self.send(chain, part, warmup=is_warmup)

    def send_all(self, rows: Array, *, warmup: bool = False) -> None:
        """(chains, draws, columns) of chains that move in step."""
        self.sent = [self.sent[0] + (0 if warmup else rows.shape[1])] * len(self.sent)
        self._told_to_stop |= self._push(self.run.extend, rows, warmup)

    def listen(self) -> None:
        """Hear a stop while there is nothing to `send`."""
        if self.sent:
            shortest = int(np.argmin(self.sent))
            self.send(shortest, np.empty((0, self._width)), warmup=not self.sent[shortest])

    def wait_until_judged(self, count: int) -> None:
        """Block until the monitor has applied the rule to `count` draws a chain, or is found away.

        Another thread may call this.
        """
        observer = Observer(self._monitor, start=False)
        status = observer.status(self.run.id)
        while not (status.verdict or self.over) and min(c.draws for c in status.chains) < count:
            time.sleep(_POLL_SECONDS)
            status = observer.status(self.run.id)
        if status.verdict or observer.status(self.run.id, fresh=True).verdict:
            self._told_to_stop = True

    def finish(self, rows_of: Callable[[int], Array]) -> slice:
        """Get the verdict, and return its range of draws.

        `rows_of` gives a chain's draws after warm-up again, should the monitor be away.
        """
        if not self.sent:
            raise KeyboardInterrupt
        was_interrupted = self._interrupts.seen or not self.over
        verdict, trouble = None, "The wait for the monitor was interrupted."
        with self._interrupts.ending_only_this():
            try:
                verdict = self.run.stop() if was_interrupted else self._last_word()
                self.run.close()
            except StreamdiagError as error:
                trouble = str(error)
        self._display.close()
        if verdict is None:
            self._undelivered = trouble
            warnings.warn(f"The draws are judged in this process. {trouble}", RuntimeWarning, 2)
            verdict = self._judge_here(rows_of)
        self.verdict = verdict
        if not verdict.draws:
            if was_interrupted:
                raise KeyboardInterrupt
            raise StreamdiagError(
                f"The run ended before every chain had a draw after warm-up ({verdict.status}), so "
                "there is no result. Allow it more time, or shorten the warm-up."
            )
        if self._progress:
            console(stderr=True).print(Text(_in_brief(verdict)), soft_wrap=True)
        elif verdict.status == "failed":  # or a result shorter than was asked for has no reason
            warnings.warn(_in_brief(verdict), RuntimeWarning, 2)
        return slice(verdict.burn_in, verdict.draws)

    def with_attributes(self, result: Any) -> Any:
        """Record the verdict, the rule and our version in an ArviZ result, as text."""
        if hasattr(result, "posterior"):
            for holder in (result, result.posterior):
                holder.attrs |= {
                    "streamdiag_status": self.verdict.status,
                    "streamdiag_verdict": self.verdict.model_dump_json(),
                    "streamdiag_rule": self._rule.model_dump_json(),
                    "streamdiag_version": version("streamdiag"),
                }
        return result

    def _leave(self, _: object, error: BaseException | None, __: object) -> None:
        if error is None:
            if not self._keep:
                self._delete()
            return
        if not hasattr(self, "verdict"):
            if isinstance(error, Exception) and not self._has_sampled:
                self.run.fail(error)
            self.run.__exit__(type(error))
        if not min(self.sent):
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

    def _delete(self) -> None:
        try:
            Observer(self._monitor).remove(self.run.id, force=True)
        except (StreamdiagError, OSError) as error:
            warnings.warn(f"Run {self.run.id} is not deleted. {error}", RuntimeWarning, 2)

    def _push(self, extend: Callable[[Array, bool], bool], rows: Array, warmup: bool) -> bool:
        try:
            return extend(rows[..., self._stored], warmup)
        except StreamdiagError as refusal:
            warnings.warn(f"{refusal} Sampling goes on to the cap.", RuntimeWarning, 2)
            return time.monotonic() > self._deadline

    def _last_word(self) -> Verdict:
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
        if not common:
            return Verdict(status="stopped", burn_in=0, draws=0)
        draws = np.stack([rows_of(chain)[:common, self._stored] for chain in range(run.chains)])
        verdict = replay(
            draws, run.rule, names=run.names, groups=run.groups, max_treedepth=self.max_treedepth
        )
        if verdict.status != "ended":
            return verdict
        status = "out_of_budget" if time.monotonic() > self._deadline else "stopped"
        return verdict.model_copy(update={"status": status})


def _without_ignored(
    names: Sequence[str], chains: int, rule: Rule
) -> tuple[Indices, list[str], Rule]:
    """The columns that bear on the verdict, their names, and the rule without idle patterns."""
    spec = DrawSpec.checked(names, rule, None, chains=chains)
    is_needed = np.ones(len(names), bool)
    is_needed[spec.parameters] = False
    is_needed[spec.watched] = True
    if density := log_density(names):  # findings use it, even if the rule does not
        is_needed[density[0]] = True
    columns = np.flatnonzero(is_needed)
    left = spec.named(np.intersect1d(columns, spec.parameters))
    only, ignore = (
        [pattern for pattern in patterns if any(map(matcher([pattern]).match, left))]
        for patterns in (rule.only, rule.ignore)
    )
    return columns, spec.named(columns), rule.changed(only=only, ignore=ignore)


def _in_brief(verdict: Verdict) -> str:
    """The findings, and the worst blocker of each kind, as a wide model may have hundreds."""
    worst = worst_of_each_kind(verdict.blockers)
    text = str(verdict.model_copy(update={"blockers": worst}))
    more = sum(blocker.message not in text for blocker in verdict.blockers)
    return f"{text}\n  verdict.blockers has {more} more." if more else text


class Interrupts:
    """The first Ctrl-C is only noted; a second is raised, for a draw that takes too long."""

    def __init__(self) -> None:
        self.seen = False
        self._is_patient = True

    def hold(self, until: contextlib.ExitStack) -> None:
        """A program's own handler is left in charge."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            until.callback(signal.signal, signal.SIGINT, signal.default_int_handler)
            signal.signal(signal.SIGINT, self._note)

    @contextlib.contextmanager
    def ending_only_this(self) -> Iterator[None]:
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
            self._is_patient = True

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.seen = True
        if not self._is_patient:
            raise KeyboardInterrupt
        self._is_patient = False


def refuse(options: Mapping[str, Any], name: str, remedy: str, *, allowed: object = None) -> None:
    if options.get(name, allowed) is not allowed:
        raise InputError(f"The adapter cannot take {name}={options[name]!r:.80}. {remedy}")
