"""`streamdiag pipe`: rows of text from any program become the draws of a run."""

import contextlib
import hashlib
import os
import secrets
import select
import signal
import sys
import time
import warnings
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from streamdiag.adapters.earlier_run import RepeatCheck
from streamdiag.client.chain import Chain
from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.client.run import Run
from streamdiag.formats.files import WRITTEN_WHOLE, Parser, check_format
from streamdiag.formats.options import WALKERS_ARE_NOT_SEQUENTIAL, ReadOptions
from streamdiag.formats.paths import in_natural_order
from streamdiag.formats.reader import Block, Label, Reader
from streamdiag.model.errors import AbandonedError, InputError
from streamdiag.model.names import checked_names, split_names
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import RunStatus
from streamdiag.model.text import listing, plural, printable
from streamdiag.model.verdict import Verdict

_SIBLING_SECONDS = 3.0  # pipes that are launched together reach the monitor within this
_STDIN, _STDOUT = 0, 1
_CHUNK_BYTES = 1 << 20
_LISTEN_SECONDS = 0.05
# A sampler has this long to end by itself, or this many of its longest pauses between rows.
_GRACE_SECONDS, _GRACE_PAUSES = 2.0, 3
_PAUSE_DECAY = 0.99  # at each read, so that a long pause is forgotten in time


class PipeOptions(NamedTuple):
    name: str
    chains: int
    chain: int | None  # None if this pipe carries them all
    rule: Rule
    sequential: bool
    start: int | None
    key: str | None
    continue_from: str | None


def _joined_run(observer: Observer, options: PipeOptions, reader: Reader, walkers: int) -> Run:
    """Start or find this pipe's run. `walkers` is 1 unless each chain is an ensemble."""
    chains = options.chains * walkers
    spec = RunSpec.checked(
        reader.names or (),
        options.rule.changed(ignore=(*options.rule.ignore, *reader.unjudged)),
        [chain // walkers for chain in range(chains)] if walkers > 1 else None,
        name=options.name,
        chains=chains,
        sequential=options.sequential,
        max_treedepth=reader.max_treedepth,
    )
    if options.key is not None:
        run = _started(observer, spec, options, "key", options.key)
    elif options.start is not None:
        run = options.name
    elif options.chain is None or options.chains == 1:
        run = _started(observer, spec, options, "alone", secrets.token_hex(16))
    else:
        run = _shared(observer, spec, options, options.chain * walkers)
    opened = observer.open(run)
    assert opened.spec
    _check_same(opened.spec, spec, options)
    return Run(observer, opened, opened.spec, started_here=False)


def _started(observer: Observer, spec: RunSpec, options: PipeOptions, *seed: str) -> str:
    """Requests with the same key start one run between them."""
    key = hashlib.sha256(repr((spec.name, *seed)).encode()).hexdigest()
    return observer.start(spec, key, options.continue_from).run


def _shared(observer: Observer, spec: RunSpec, options: PipeOptions, chain: int) -> str:
    """The newest run of the name if it lacks this chain, or else the run that follows it."""
    newest = _newest(observer, spec.name)
    if newest and _lacks(newest, chain) and newest.seconds > _SIBLING_SECONDS:
        # It may be left from a failed launch; if so, another pipe is about to start the next.
        time.sleep(_SIBLING_SECONDS)
        newest = _newest(observer, spec.name)
    if newest and _lacks(newest, chain):
        return newest.id
    return _started(observer, spec, options, "after", newest.id if newest else "")


def _newest(observer: Observer, name: str) -> RunStatus | None:
    named = (run for run in observer.runs() if run.name == name and run.state != "damaged")
    return next((observer.status(run.id) for run in named), None)


def _lacks(run: RunStatus, chain: int) -> bool:
    if run.verdict or chain >= len(run.chains):
        return False
    own = run.chains[chain]
    return not (own.draws > run.held or own.warmup or own.phase == "closed")


def _check_same(found: RunSpec, wanted: RunSpec, options: PipeOptions) -> None:
    if found.names != wanted.names:
        difference = f"the columns {listing(found.names)}, not {listing(wanted.names)}"
    elif options.start is None and bool(found.continued_from) != bool(options.continue_from):
        difference = f"{'a' if found.continued_from else 'no'} --continue-from, unlike this pipe"
    else:
        has, wants = (
            {"chains": spec.chains, "sequential": spec.sequential, **spec.rule.model_dump()}
            for spec in (found, wanted)
        )
        # The monitor turns `count_warmup` off in a continued run, and `set` may change any setting.
        passed_over = Rule.model_fields if found.changes else ["count_warmup"] if found.held else []
        has = {key: value for key, value in has.items() if key not in passed_over}
        difference = listing([f"{k}={has[k]}, not {wants[k]}" for k in has if has[k] != wants[k]])
    if difference:
        raise InputError(
            f"Run {found.name!r} has {difference}. Give all its pipes the same columns and "
            "options, or choose another --name."
        )


class PipedChains:
    """The run's chains that this pipe carries, and which of them each label in the rows means."""

    def __init__(
        self, run: Run, observer: Observer, options: PipeOptions, warmup: int, walkers: int
    ) -> None:
        self.run, self._repeats = run, RepeatCheck(run, observer)
        indices = range(options.chains) if options.chain is None else [options.chain]
        self._ensembles = [
            [run.chain(index * walkers + walker, start=options.start) for walker in range(walkers)]
            for index in indices
        ]
        self.chains = [chain for ensemble in self._ensembles for chain in ensemble]
        # A sampler that rejoins after its first draw has its warm-up behind it.
        is_past_warmup = (options.start or 0) > run.held
        self._warmup_left = dict.fromkeys(self.chains, 0 if is_past_warmup else warmup)
        self._by_label: dict[str, dict[str, Chain]] = {}

    def add(self, block: Block) -> None:
        if block.restart:
            raise InputError("A second run starts on standard input. Give each run its own pipe.")
        chain = self.chain(block.label)
        rows = len(block.values) if block.warmup else self._warmup_left[chain]
        warmup, draws = np.split(block.values, [rows])
        if len(warmup):
            self._warmup_left[chain] = max(self._warmup_left[chain] - len(warmup), 0)
            chain.extend(warmup, warmup=True)
        if len(draws):
            self._repeats.check(chain.index, draws, "standard input")
            chain.extend(draws)

    def should_stop(self) -> bool:
        """Asks with no draws, so that a stop also reaches a sampler that is between rows."""
        return all(chain.extend([]) for chain in self.chains)

    def close(self) -> None:
        for chain in self.chains:
            chain.extend([])  # a chain that was given no row is ended too
        self.run.close()

    def chain(self, label: Label) -> Chain:
        """A label that is new gets the next chain that has none."""
        walkers = self._by_label.setdefault(label.chain, {})
        if label.walker in walkers:
            return walkers[label.walker]
        if len(self._by_label) > len(self._ensembles):
            raise InputError(
                f"The rows belong to chains {listing([*self._by_label])}, but this pipe carries "
                f"{plural(len(self._ensembles), 'chain')}. Give their number as --chains, with no "
                "--chain."
            )
        ensemble = self._ensembles[[*self._by_label].index(label.chain)]
        if len(walkers) == len(ensemble):
            raise InputError(
                f"The rows have more than {plural(len(ensemble), 'walker')}. Give their number as "
                "--walkers."
            )
        return walkers.setdefault(label.walker, ensemble[len(walkers)])


def run_pipe(
    options: PipeOptions, names: str | None, warmup: int, monitor: MonitorArgument, **given: Any
) -> Verdict | None:
    """Read rows with the `ReadOptions` given. None means that the verdict awaits other chains."""
    if not (sys.stdin and sys.stdout):  # a socket would take the closed descriptor's number
        raise InputError("Standard input or output is closed. Use /dev/null for one not needed.")
    if options.chain is not None and options.chain >= options.chains:
        raise InputError(
            f"There is no chain {options.chain} with --chains {options.chains}. Number the chains "
            "from 0, and give every pipe their count as --chains."
        )
    reading = ReadOptions(
        **given, chains=options.chains if options.chain is None and options.chains > 1 else None
    )
    check_format(reading.format)
    if reading.format in WRITTEN_WHOLE:
        raise InputError(
            f"The format {reading.format} has no rows to pipe. Use summary on its files."
        )
    if names is not None:
        reading.names, reading.format = _given_names(names), "csv"
    parser = Parser(Path("standard input"), reading)
    observer = Observer(monitor)
    observer.runs()  # a wrong connection file fails now, and not at the first rows
    warnings.showwarning = lambda message, *_, **__: _say(str(message))
    piped = _InputLoop(observer, options, parser, warmup).relay()
    verdict = _verdict(observer, piped, options.sequential)
    if verdict:
        print(verdict, file=sys.stderr)
    else:
        _say(f"No verdict until the other chains have run. See `streamdiag wait {piped.run.id}`.")
    return verdict


def _given_names(text: str) -> tuple[str, ...]:
    names = split_names(text)
    return checked_names(names if len(names) > 1 else text.split() or [""])


class _InputLoop:
    """Reads standard input, and says `stop` on standard output."""

    def __init__(
        self, observer: Observer, options: PipeOptions, parser: Parser, warmup: int
    ) -> None:
        self._observer, self._options = observer, options
        self._parser, self._warmup = parser, warmup
        self._said: list[str] = []
        self._piped: PipedChains | None = None
        self._last_read: float | None = None
        self._longest_pause = 0.0
        self._ended = False
        self._signal = 0

    def relay(self) -> PipedChains:
        """Send rows until they end or there are enough, and close the chains.

        After an error or SIGTERM, the rows are delivered at exit and the chains stay open, to be
        rejoined with --start.
        """
        try:
            self._take_rows()
        finally:
            with contextlib.suppress(OSError):  # the sampler may be gone, or may never read
                os.write(_STDOUT, b"stop\n")
            self._say_notes()
            self._let_sampler_end()
        if self._piped and self._signal == signal.SIGINT:
            self._piped.run.stop()
        elif self._signal:
            sys.exit(128 + self._signal)
        if not self._piped:
            raise InputError(
                "No row of numbers came on standard input. Print one draw a line, and check "
                "that the sampler started."
            )
        self._piped.close()
        return self._piped

    def _take_rows(self) -> None:
        """Signals are noted and not raised, so that no row is lost."""
        before = {
            number: signal.signal(number, lambda caught, _: setattr(self, "_signal", caught))
            for number in (signal.SIGINT, signal.SIGTERM)
        }
        try:
            last = False
            while not (last or self._ended or (self._piped and self._piped.should_stop())):
                last = bool(self._signal)  # one more read takes what was printed before it
                if (data := self._read()) is not None:
                    self._pass_on(data)
            if self._parser.reader and not self._signal:
                self._parser.reader.check()
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _read(self) -> bytes | None:
        """None if nothing comes for a moment."""
        if not select.select([_STDIN], [], [], _LISTEN_SECONDS)[0]:
            return None
        now = time.monotonic()
        if self._piped and self._last_read:
            self._longest_pause = max(_PAUSE_DECAY * self._longest_pause, now - self._last_read)
        self._last_read = now if self._piped else None
        data = os.read(_STDIN, _CHUNK_BYTES)
        self._ended = not data
        return data

    def _pass_on(self, data: bytes) -> None:
        """The rows above a bad one are sent before its error is raised."""
        blocks: list[Block] = []
        try:
            for block in self._parser.feed(data, final=not data):
                blocks.append(block)
        finally:
            for block in blocks:
                self._piped = self._piped or self._join({block.label for block in blocks})
                self._piped.add(block)

    def _join(self, labels: set[Label]) -> PipedChains:
        """`labels` are those of the first rows, in which every walker has had several turns."""
        options, reader = self._options, self._parser.reader
        assert reader
        if options.chains > 1 and options.chain is None and not reader.labels_chains:
            raise InputError(
                f"The run has {options.chains} chains. Say which one this pipe carries with "
                "--chain, or print a column named chain, or give --chain-column NAME."
            )
        walkers = reader.options.walkers or max(Counter(chain for chain, _ in labels).values())
        if walkers > 1 and options.sequential:
            raise InputError(WALKERS_ARE_NOT_SEQUENTIAL)
        self._say_notes()
        run = _joined_run(self._observer, options, reader, walkers)
        piped = PipedChains(run, self._observer, options, self._warmup, walkers)
        # By label and not by arrival, so that a rejoined or continued run gets the same chains.
        for label in in_natural_order(labels):
            piped.chain(label)
        return piped

    def _say_notes(self) -> None:
        for note in self._parser.notes():
            if note not in self._said:
                self._said.append(note)
                _say(note)

    def _let_sampler_end(self) -> None:
        """Leaving at once would kill, by SIGPIPE, a sampler that is about to read the stop."""
        deadline = time.monotonic() + max(_GRACE_SECONDS, _GRACE_PAUSES * self._longest_pause)
        while not (self._ended or self._signal) and time.monotonic() < deadline:
            self._read()


def _verdict(observer: Observer, piped: PipedChains, sequential: bool) -> Verdict | None:
    """Wait for the other chains while they run; those yet to start may be waiting for this one."""
    deadline = time.monotonic() + (0 if sequential else 2 * _SIBLING_SECONDS)
    while not (status := observer.status(piped.run.id)).verdict:
        idle = any(chain.phase in ("waiting", "silent") for chain in status.chains)
        if idle and time.monotonic() > deadline:
            return None
        try:
            with contextlib.suppress(TimeoutError):
                return piped.run.wait(timeout=1)
        except AbandonedError:
            return None
    return status.verdict


def _say(text: str) -> None:
    print(f"streamdiag: {printable(text)}", file=sys.stderr)
