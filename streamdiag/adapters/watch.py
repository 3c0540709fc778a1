"""`streamdiag watch`: feed growing files to the monitor, and stop their samplers at the verdict."""

import contextlib
import re
import shlex
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from types import FrameType

import numpy as np

from streamdiag.adapters.processes import Samplers
from streamdiag.analysis.sources import reading
from streamdiag.client.chain import Chain
from streamdiag.client.observer import Observer
from streamdiag.client.run import Run, start
from streamdiag.formats.files import (
    WRITTEN_WHOLE,
    checked_format,
    matching_columns,
    whole_file_kind,
)
from streamdiag.formats.follower import Follower, Replaced
from streamdiag.formats.paths import check_distinct, in_natural_order
from streamdiag.formats.reader import Block
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.model.rule import Rule
from streamdiag.model.text import listing, plural
from streamdiag.model.verdict import Verdict


class Backlog:
    """One file's blocks."""

    def __init__(self) -> None:
        self.draws: Counter[str] = Counter()  # after warm-up, by chain
        self._kinds: list[tuple[str, bool]] = []
        self._spool = tempfile.SpooledTemporaryFile(1 << 22)  # noqa: SIM115

    def add(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.restart:
                self.draws.clear()
                self._kinds.clear()
                self._spool.seek(0)
            else:
                self.draws[block.chain] += 0 if block.warmup else len(block.values)
                self._kinds.append((block.chain, block.warmup))
                np.save(self._spool, block.values)

    def drain(self) -> Iterator[Block]:
        with self._spool:
            self._spool.seek(0)
            for chain, warmup in self._kinds:
                yield Block(np.load(self._spool), chain, warmup)


class ChainFile:
    def __init__(self, follower: Follower, *, is_from_start: bool) -> None:
        """`is_from_start` says that watching began before the sampler did."""
        self.follower = follower
        self.present: int | None = None  # draws that were already there; None until it is ready
        self.chains: dict[str, Chain] = {}
        self.is_joined = self.is_closed = False
        self._is_from_start = is_from_start
        self._backlog = Backlog()
        self._columns: list[int] | slice = slice(None)
        self._is_over = False

    @property
    def labels(self) -> list[str]:
        return in_natural_order(self._backlog.draws) or [""]

    def gather(self, is_last: bool, advance: Callable[[int], None] = lambda count: None) -> None:
        """Set aside what the file holds now, but not all that a fast sampler adds meanwhile."""
        follower = self.follower
        size, before = follower.size(), follower.position
        while (blocks := follower.poll()) is not None:
            self._backlog.add(blocks)
            advance(follower.position - before)
            if (before := follower.position) >= size:
                break
        if is_last:
            self._backlog.add(self._rest())
        if self.present is None and follower.names and (is_last or not follower.is_repeating):
            # Even a file that comes late may be a copy of a long one.
            held = max(self._backlog.draws.values(), default=0)
            self.present = follower.repeated if self._is_from_start else held

    def join(self, first: Follower) -> None:
        """Start feeding `chains`, with the columns in the order of the `first` file."""
        own = self.follower
        self._columns = matching_columns(
            own.names or (), str(own.path), first.names or (), str(first.path)
        )
        self.is_joined = True
        self._push(self._backlog.drain())

    def pump(self, is_last: bool) -> bool:
        """Pass on what is new, and say whether there was any."""
        if not self._is_over or (self.is_closed and not is_last):
            blocks = self.follower.poll()
            if blocks and self.is_closed:
                raise Replaced(self.follower.path)
            if blocks is not None:
                self._push(blocks)
                return True
        if not self.is_closed and (is_last or self.follower.finished):
            self._push(self._rest())
            self.close()
        return False

    def close(self) -> None:
        self.is_closed = True
        for chain in self.chains.values():
            chain.close()

    def _rest(self) -> list[Block]:
        was_over, self._is_over = self._is_over, True
        return [] if was_over else self.follower.finish()

    def _push(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            chain = self.chains.get(block.chain)
            if chain is None or (block.restart and chain.count):
                raise Replaced(self.follower.path)
            if len(block.values):
                chain.extend(block.values[:, self._columns], warmup=block.warmup)


_PAUSE = 0.05
_PATIENCE = 3.0  # seconds for the other files to follow the first, before the run starts anyway
Say = Callable[[str], None]


def feed_run(
    files: Sequence[ChainFile],
    samplers: Samplers,
    name: str,
    rule: Rule,
    monitor: str | Path | None,
    say: Say,
) -> Verdict:
    """Start a run and feed it. If a file is `Replaced`, that run is stopped."""
    first = _attach(files, samplers, say)
    rule = _covering(rule, max(file.present or 0 for file in files), say)
    sources = [(file, label) for file in files for label in file.labels]
    with start(name, first.names or (), len(sources), rule, monitor=monitor) as run:
        say(f"Watching {plural(len(sources), 'chain')} as the run {name!r}.")
        for number, (file, label) in enumerate(sources):
            file.chains[label] = run.chain(number)
        return _follow(run, files, first, samplers)


def _attach(files: Sequence[ChainFile], samplers: Samplers, say: Say) -> Follower:
    """Read what is there, until the columns are known. Returns a file that has shown them."""
    has_told, due = False, None
    while True:
        is_last = samplers.ended()
        with reading(
            sum(file.follower.size() - file.follower.position for file in files)
        ) as advance:
            for file in files:
                file.gather(is_last, advance)
        ready = [file.follower for file in files if file.present is not None]
        if len(ready) == len(files):
            return ready[0]
        if is_last:
            raise _unwritten(files, samplers)
        if ready:
            due = due or time.monotonic() + _PATIENCE
            repeats = any(file.follower.is_repeating and file.follower.position for file in files)
            if time.monotonic() > due and not repeats:
                say(f"There are no draws yet in {_silent(files)}; a verdict needs every chain.")
                return ready[0]
        if not has_told:
            say(f"Waiting for {_silent(files)}.")
            has_told = True
        time.sleep(_PAUSE)


def _covering(rule: Rule, present: int, say: Say) -> Rule:
    """Early draws may pass where later ones, already written, would not."""
    for setting in ("max_draws", "min_draws"):
        if (value := getattr(rule, setting)) is not None and value < present:
            say(f"{setting} is raised to {present:,}, the draws that a chain has already.")
            rule = rule.changed(**{setting: present})
    return rule


def _follow(run: Run, files: Sequence[ChainFile], first: Follower, samplers: Samplers) -> Verdict:
    while not all(file.is_closed for file in files):
        is_last, is_busy = samplers.ended(), False
        for file in files:
            if file.present is None:
                file.gather(is_last)
            if file.present is None:
                if is_last:
                    raise _unwritten(files, samplers)
                continue
            if not file.is_joined:
                if file.present > run.rule.min_draws:
                    raise Replaced(file.follower.path)
                file.join(first)
            is_busy |= file.pump(is_last)
        with contextlib.suppress(TimeoutError):
            return run.wait(timeout=0 if is_busy else _PAUSE)
    return run.wait()


def _silent(files: Sequence[ChainFile]) -> str:
    return listing([file.follower.path for file in files if file.present is None])


def _unwritten(files: Sequence[ChainFile], samplers: Samplers) -> InputError:
    return InputError(
        f"The sampler ended{samplers.exit_remark()} without writing draws to {_silent(files)}. "
        "Check its output, and that these are the files it writes."
    )


_GRACE = 5.0  # seconds


def watch(
    paths: Sequence[Path],
    samplers: Samplers,
    rule: Rule,
    *,
    stop_with: signal.Signals = signal.SIGTERM,
    name: str | None = None,
    format: str | None = None,
    monitor: str | Path | None = None,
    say: Say = print,
) -> Verdict:
    format = checked_format(format)
    _check_followable(paths, format)
    name = name or re.sub(r"[^\w.-]+|[-_.]?\d+$", "", paths[0].stem).strip(".-")[:60] or "watch"
    followers = [Follower(path, format, skip_present=bool(samplers.command)) for path in paths]
    if samplers.command:
        Observer(monitor).runs()  # with no monitor to be had, nothing should be launched
        samplers.launch()
        _pass_on_interrupts(samplers)
    is_from_start = bool(samplers.command)
    try:
        while True:
            try:
                files = [ChainFile(each, is_from_start=is_from_start) for each in followers]
                verdict = feed_run(files, samplers, name, rule, monitor, say)
                break
            except Replaced as replaced:
                say(f"{replaced} is a new file, so all are judged afresh.")
                followers, is_from_start = [follower.afresh() for follower in followers], False
    except (StreamdiagError, OSError):
        # A fault of ours, or one bad line, must not cost a long run.
        if samplers.child and samplers.command_runs():
            say(f"The command is left running; to end it: kill -- -{samplers.child.pid}")
        raise
    _stop(samplers, followers, stop_with, say)
    for note in dict.fromkeys(note for follower in followers for note in follower.notes()):
        say(note)
    if verdict.draws and all(each.format == "stan" for each in followers):
        _offer_mending(followers, verdict, name, say)
    return verdict


def _check_followable(paths: Sequence[Path], format: str | None) -> None:
    check_distinct(paths)
    for path in paths:
        if whole_file_kind(path, format) or format in WRITTEN_WHOLE:
            raise InputError(
                f"{path} is in a format that is written whole, so it cannot be followed. "
                "Use summary on it, or push the draws from the sampler."
            )


def _pass_on_interrupts(samplers: Samplers) -> None:
    """The command has its own session, so it would not otherwise hear Ctrl-C or a hang-up."""

    def pass_on(number: int, frame: FrameType | None) -> None:
        samplers.send_to_command(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)


def _stop(
    samplers: Samplers, followers: Sequence[Follower], stop_with: signal.Signals, say: Say
) -> None:
    if all(follower.finished for follower in followers):
        samplers.wait(1.0)  # they may be closing their other files
    if samplers.send(stop_with):
        has_ended = samplers.wait(_GRACE)
        say(f"Sent {stop_with.name} to the sampler{'' if has_ended else ', which still runs'}.")
    elif remark := samplers.exit_remark():
        say(f"The command ended{remark}.")


def _offer_mending(followers: Sequence[Follower], verdict: Verdict, name: str, say: Say) -> None:
    if all(follower.finished for follower in followers):
        return
    # Starting with ./ keeps a name that begins with a dash from being read as an option.
    files = [re.sub(r"^(?=-)", "./", str(follower.path)) for follower in followers]
    burn_in = ["--burn-in", str(verdict.burn_in)] if verdict.burn_in else []
    folder = re.sub(r"\W+", "-", f"mended-{name}")
    words = ["streamdiag", "export", *files, *burn_in, "--draws", str(verdict.draws)]
    say("For copies that cmdstanpy and stansummary load, run:")
    say("  " + shlex.join([*words, "--out", folder]))
