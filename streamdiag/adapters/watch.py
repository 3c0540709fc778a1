"""`streamdiag watch`: feed growing files to the monitor, and stop their samplers at the verdict."""

import contextlib
import glob
import re
import shlex
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from types import FrameType

import numpy as np

from streamdiag.adapters.earlier_run import EarlierRun, RepeatCheck
from streamdiag.adapters.processes import Samplers
from streamdiag.analysis.sources import reading
from streamdiag.client.chain import Chain
from streamdiag.client.observer import Observer
from streamdiag.client.run import Run, start
from streamdiag.formats.delimited import Advance, no_progress
from streamdiag.formats.files import (
    WRITTEN_WHOLE,
    check_format,
    ensemble_numbers,
    is_companion,
    matching_columns,
    whole_file_kind,
    without_companions,
)
from streamdiag.formats.follower import Follower, Replaced
from streamdiag.formats.options import WALKERS_ARE_NOT_SEQUENTIAL, ReadOptions
from streamdiag.formats.paths import (
    check_distinct,
    in_natural_order,
    is_pattern,
    matches,
    uncompressed,
)
from streamdiag.formats.reader import Block, Label, Reader
from streamdiag.formats.stan import StanReader
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.model.rule import Rule
from streamdiag.model.spec import DrawSpec
from streamdiag.model.text import listing, plural
from streamdiag.model.verdict import Verdict

_CHAIN_SUFFIXES = (".csv", ".tsv", ".txt", ".log", ".dat", ".p", ".trace", ".ext", ".m")
_WHOLE_SUFFIXES = (".zip", ".json", ".npy", ".nc", ".h5", ".hdf5")
_CLOCK_SLACK = 5.0  # seconds by which a file's time may be behind that of its writer's start
_PAUSE = 0.05  # seconds between reads of files that have nothing new
_SEARCH_PAUSE = 0.5  # seconds between looks for new files
_START_SECONDS = 3.0  # for the other files to follow the first, before the run starts anyway
_EXIT_SECONDS = 5.0  # for a sampler to end after the signal
Say = Callable[[str], None]


class Backlog:
    """The blocks that a file gives before its run starts. Beyond 4 MB they wait on disk."""

    def __init__(self) -> None:
        self.draws: Counter[Label] = Counter()  # after warm-up, by chain
        self._kinds: list[tuple[Label, bool]] = []
        self._spool = tempfile.SpooledTemporaryFile(1 << 22)  # noqa: SIM115

    def add(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            if block.restart:
                self.draws.clear()
                self._kinds.clear()
                self._spool.seek(0)
            else:
                self.draws[block.label] += 0 if block.warmup else len(block.values)
                self._kinds.append((block.label, block.warmup))
                np.save(self._spool, block.values)

    def drain(self) -> Iterator[Block]:
        with self._spool:
            self._spool.seek(0)
            for label, warmup in self._kinds:
                yield Block(np.load(self._spool), label, warmup)


class ChainFile:
    """One followed file, and the run's chains that its rows go to."""

    def __init__(self, follower: Follower, *, is_from_start: bool) -> None:
        """`is_from_start` says that watching began before the sampler did."""
        self.follower = follower
        self.present: int | None = None  # draws that were already there; None until it is ready
        self.chains: dict[Label, Chain] = {}
        self.is_joined = self.is_closed = False
        self._is_from_start = is_from_start
        self._backlog = Backlog()
        self._columns: list[int] | slice = slice(None)
        self._begun: set[Chain] = set()  # those past their warm-up
        self._is_read_to_end = False

    @property
    def labels(self) -> list[Label]:
        return in_natural_order(self._backlog.draws) or [Label()]

    def read_ahead(self, is_last: bool, advance: Advance) -> None:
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
            # A file that appears after the run began may also arrive with many draws.
            held = max(self._backlog.draws.values(), default=0)
            self.present = follower.repeated if self._is_from_start else held

    def join(self, first: Follower, repeats: RepeatCheck) -> None:
        """Start feeding `chains`, with the columns in the order of the `first` file."""
        own = self.follower
        self._columns = matching_columns(
            own.names or (), str(own.path), first.names or (), str(first.path)
        )
        self.is_joined, self._repeats = True, repeats
        self._push(self._backlog.drain())

    def push_new(self, is_last: bool) -> bool:
        """Pass on what is new, and say whether there was any."""
        if not self._is_read_to_end or (self.is_closed and not is_last):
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

    def confirm(self) -> None:
        """Rows that came after the verdict may show that the file was read wrongly."""
        follower, size = self.follower, self.follower.size()
        if not self.is_joined or self._is_read_to_end or isinstance(follower.reader, StanReader):
            return
        while follower.position < size and (blocks := follower.poll()) is not None:
            if any(block.label not in self.chains for block in blocks):
                raise Replaced(follower.path)
        assert follower.reader
        follower.reader.check()

    def close(self) -> None:
        self.is_closed = True
        for chain in self.chains.values():
            chain.close()

    def _rest(self) -> list[Block]:
        was_over, self._is_read_to_end = self._is_read_to_end, True
        return [] if was_over else self.follower.finish()

    def _push(self, blocks: Iterable[Block]) -> None:
        for block in blocks:
            chain = self.chains.get(block.label)
            if chain is None or (block.restart and chain in self._begun):
                raise Replaced(self.follower.path)
            if len(block.values):
                rows = block.values[:, self._columns]
                if not block.warmup:
                    self._repeats.check(chain.index, rows, self.follower.path)
                    self._begun.add(chain)
                chain.extend(rows, warmup=block.warmup)


class Search:
    """The files that globs or folders come to hold, but not those of earlier runs."""

    def __init__(self, paths: Sequence[Path], options: ReadOptions, samplers: Samplers) -> None:
        self._paths, self._options = paths, replace(options, chains=None)
        first = next(path for path in paths if Search.takes(path, options))
        self.unknown = first if is_pattern(first) else first / "*"  # stands for a file to come
        self._since = samplers.began() - _CLOCK_SLACK
        # A launched command may go on with a file that is there, but then it changes it.
        self._earlier = {
            path: (_size_and_time(path), Follower(path, self._options, skip_present=True))
            for path in (self._matches() if samplers.command else ())
        }

    @staticmethod
    def takes(path: Path, options: ReadOptions) -> bool:
        """Whether this is a glob or a folder. With --chains, an absent path with no suffix is."""
        if path.exists() or options.chains is None:
            return path.is_dir() or (is_pattern(path) and bool({"*", "?"} & set(str(path))))
        return is_pattern(path) or not path.suffix

    def fill(self, files: Sequence[ChainFile]) -> None:
        """Give each new match to one of the `files` that still lack one."""
        followers = [file.follower for file in files]
        known = [follower.path for follower in followers if follower.path != self.unknown]
        new = [
            path
            for path in self._matches()
            if path not in known
            and self._is_written(path)
            and not any(follower.holds(path) for follower in followers)
        ]
        if len(known) + len(new) > len(files):
            raise InputError(
                f"{plural(len(known) + len(new), 'file')} match, but --chains is {len(files):,}: "
                f"{listing([path.name for path in (*known, *new)], 8)}. Give a glob that matches "
                "only the chains of this run, or their true number."
            )
        lacking = [file for file in files if file.follower.path == self.unknown]
        for file, path in zip(lacking, new, strict=False):
            _check_followable(path, self._options)
            earlier = self._earlier.get(path)
            file.follower = earlier[1] if earlier else Follower(path, self._options)

    def _matches(self) -> list[Path]:
        found = []
        for path in self._paths:
            if path.is_dir():
                inside = matches(Path(glob.escape(str(path)), "*"))
                found += [each for each in inside if each.suffix in _CHAIN_SUFFIXES]
            else:
                found += matches(path) if is_pattern(path) else filter(Path.exists, [path])
        found = list(dict.fromkeys(found))
        return [] if all(map(is_companion, found)) else without_companions(found)

    def _is_written(self, path: Path) -> bool:
        version = _size_and_time(path)
        is_earlier = path in self._earlier and self._earlier[path][0] == version
        return version is not None and version[1] >= self._since and not is_earlier


def _size_and_time(path: Path) -> tuple[int, float] | None:
    with contextlib.suppress(FileNotFoundError):
        status = path.stat()
        return status.st_size, status.st_mtime
    return None


class Watcher:
    """Feeds a set of files to a run, and to a new run whenever one of them is `Replaced`."""

    def __init__(
        self,
        paths: Sequence[Path],
        samplers: Samplers,
        options: ReadOptions,
        sequential: bool,
        say: Say,
        earlier: EarlierRun | None,
    ) -> None:
        self._samplers, self._sequential, self._say = samplers, sequential, say
        self._earlier, self._held = earlier, earlier.held if earlier else 0
        self._search: Search | None = None
        self._next_search = 0.0
        self._chains: int | None = None  # how many the files must show before a run starts
        self._said: set[str] = set()
        check_format(options.format)
        if sought := [path for path in paths if Search.takes(path, options)]:
            if options.chains is None:
                raise InputError(
                    f"{sought[0]} is a glob or a folder, and a verdict needs every chain. Say how "
                    "many files to wait for, with --chains N."
                )
            self._search = Search(paths, options, samplers)
            followers = [Follower(self._search.unknown) for _ in range(options.chains)]
        else:
            check_distinct(paths)
            paths, self._chains = without_companions(paths, options.format), options.chains
            each = options.for_each_of(len(paths))
            for path in paths:
                _check_followable(path, options)
            followers = [Follower(p, each, skip_present=bool(samplers.command)) for p in paths]
        self.files = [ChainFile(each, is_from_start=bool(samplers.command)) for each in followers]

    def verdict(
        self, name: str | None, rule: Rule, monitor: str | Path | None
    ) -> tuple[Run, Verdict]:
        """The last run, and its verdict."""
        while True:
            try:
                first = self._attach()
                stem = re.sub(r"[^\w.-]+|[-_.]?\d+$", "", first.follower.path.stem)
                name = name or stem.strip(".-")[:60] or "watch"
                return self._feed(first, name, rule, monitor)
            except Replaced as replaced:
                self._say(f"{replaced} is a new file or has a new chain, so all are judged afresh.")
                followers = [file.follower.afresh() for file in self.files]
                self.files = [ChainFile(each, is_from_start=False) for each in followers]

    def say_notes(self) -> None:
        for note in (note for file in self.files for note in file.follower.notes()):
            self._say_once(note)

    def _say_once(self, sentence: str) -> None:
        if sentence not in self._said:
            self._said.add(sentence)
            self._say(sentence)

    def _poll_paths(self, *, now: bool) -> None:
        """Look for new files, and say what has happened to those that are followed."""
        if self._search and (now or time.monotonic() > self._next_search):
            self._search.fill(self.files)
            self._next_search = time.monotonic() + _SEARCH_PAUSE
        for file in self.files:
            while file.follower.messages:
                self._say(file.follower.messages.pop(0))

    def _attach(self) -> ChainFile:
        """Read what is there, until the columns are known. Returns a file that has shown them."""
        files, has_told, due = self.files, False, None
        while True:
            is_last = self._samplers.ended()
            self._poll_paths(now=is_last)
            unread = sum(file.follower.size() - file.follower.position for file in files)
            with reading(unread) as advance:
                for file in files:
                    self._read_ahead(file, is_last, advance)
            ready = [file for file in files if file.present is not None]
            if not self._lacks_chains(is_last and bool(ready)) and ready:
                due = due or time.monotonic() + _START_SECONDS
                repeats = any(f.follower.is_repeating and f.follower.position for f in files)
                is_due = (self._sequential or time.monotonic() > due) and not (repeats or is_last)
                if len(ready) == len(files) or is_due:
                    return ready[0]
            if is_last:
                raise self._unwritten()
            if not has_told:
                self._say(f"Waiting for {self._files_without_draws() or 'the other chains'}.")
                has_told = True
            time.sleep(_PAUSE)

    def _read_ahead(self, file: ChainFile, is_last: bool, advance: Advance) -> None:
        file.read_ahead(is_last, advance)
        if (reader := file.follower.reader) and reader.is_long_form and not is_last:
            whole = f"{reader.path} has a row for each value, so it can only be read whole."
            if not self._samplers.are_given:
                raise InputError(f"{whole} Use summary on it.")
            self._say_once(f"{whole} It is judged when its sampler ends.")

    def _lacks_chains(self, is_last: bool) -> bool:
        """Whether --chains promises chains that the files, which label theirs, have yet to show."""
        found = sum(len({label.chain for label in file.labels}) for file in self.files)
        if self._chains in (None, found, sum(len(file.labels) for file in self.files)):
            return False
        is_labelled = any(file.present is None or file.labels[0].chain for file in self.files)
        if found > (self._chains or 0) or is_last or not is_labelled:
            raise InputError(
                f"The files hold {plural(found, 'chain')}, but --chains is {self._chains:,}. Name "
                "every chain's file, or give --chain-column NAME if a column labels the chains."
            )
        return True

    def _chain_sources(self, first: ChainFile) -> list[tuple[ChainFile, Label]]:
        """The file and label of each of the run's chains, in order."""
        if self._search:
            paths = in_natural_order({file.follower.path for file in self.files})
            unknown = self._search.unknown
            self.files.sort(
                key=lambda f: (f.follower.path == unknown, paths.index(f.follower.path))
            )
        # A file that is yet to come is expected to have the walkers that the first has.
        expected = first.labels if first.labels[0].walker else [Label()]
        return [
            (file, label)
            for file in self.files
            for label in (expected if file.present is None else file.labels)
        ]

    def _most_draws(self, reader: Reader, present: int) -> int | None:
        """What the sampler is set to make, with the held draws. A longer file disproves that."""
        most = reader.most_draws
        return self._held + most if most and most >= present else None

    def _feed(
        self, first: ChainFile, name: str, rule: Rule, monitor: str | Path | None
    ) -> tuple[Run, Verdict]:
        sources = self._chain_sources(first)
        groups = ensemble_numbers([label.walker and (file, label.chain) for file, label in sources])
        if groups and self._sequential:
            raise InputError(WALKERS_ARE_NOT_SEQUENTIAL)
        if (lacking := self._files_without_draws()) and not self._sequential:
            self._say(
                f"There are no draws yet in {lacking}; a verdict needs every chain. If the chains "
                "run one after another, give --sequential."
            )
        self.say_notes()
        reader = first.follower.reader
        assert reader and reader.names
        spec = DrawSpec.checked(reader.names, rule, groups, warn=False, chains=len(sources))
        present = max(file.present or 0 for file in self.files)
        soonest = rule.min_draws if self._held else spec.earliest_stop
        covered = max(present, soonest - self._held)
        if present:
            rule = _judging_all(rule, self._held + present, soonest, self._say)
        with start(
            name,
            reader.names,
            len(sources),
            rule,
            sequential=self._sequential,
            groups=groups,
            max_treedepth=reader.max_treedepth,
            continue_from=self._earlier.run if self._earlier else None,
            most_draws=self._most_draws(reader, present),
            monitor=monitor,
        ) as run:
            watched = plural(len(sources), "walker" if groups else "chain")
            self._say(f"Watching {watched} as the run {name!r}, whose id is {run.id}.")
            for number, (file, label) in enumerate(sources):
                file.chains[label] = run.chain(number)
            verdict = self._follow(run, first.follower, covered, Observer(monitor))
            if verdict.status != "stopped":
                for file in self.files:
                    file.confirm()
                self._poll_paths(now=True)
            return run, verdict

    def _follow(self, run: Run, first: Follower, covered: int, observer: Observer) -> Verdict:
        """No verdict can come before a file's first `covered` draws are judged."""
        repeats = RepeatCheck(run, observer)
        while not all(file.is_closed for file in self.files):
            is_last, is_busy = self._samplers.ended(), False
            self._poll_paths(now=is_last)
            for file in self.files:
                if file.present is None:
                    self._read_ahead(file, is_last, no_progress)
                if file.present is None:
                    if is_last:
                        raise self._unwritten()
                    continue
                if not file.is_joined:
                    if file.present > covered:
                        raise Replaced(file.follower.path)
                    file.join(first, repeats)
                is_busy |= file.push_new(is_last)
            with contextlib.suppress(TimeoutError):
                return run.wait(timeout=0 if is_busy else _PAUSE)
        return run.wait()

    def _files_without_draws(self) -> str:
        paths = Counter(file.follower.path for file in self.files if file.present is None)
        unknown = self._search and self._search.unknown
        return listing(
            [
                f"{plural(n, 'new file')} matching {p}" if p == unknown else p
                for p, n in paths.items()
            ]
        )

    def _unwritten(self) -> InputError:
        return InputError(
            f"The sampler ended{self._samplers.exit_remark()} without writing draws to "
            f"{self._files_without_draws()}. Check its output, and that these are the files "
            "it writes."
        )


def _judging_all(rule: Rule, present: int, soonest: int, say: Say) -> Rule:
    """A rule that gives no verdict on fewer than the `present` draws.

    Early draws may pass where later ones, already written, would not.
    `soonest` is the fewest draws at which the rule could pass.
    """
    for setting in ("max_draws", "min_draws"):
        if (value := getattr(rule, setting)) is not None and value < present:
            say(f"{setting} is raised to {present:,}, the draws that a chain has already.")
            rule = rule.changed(**{setting: present})
    return rule.changed(count_warmup=False) if present > soonest else rule


def watch(
    paths: Sequence[Path],
    samplers: Samplers,
    rule: Rule,
    *,
    stop_with: signal.Signals,
    name: str | None,
    sequential: bool,
    options: ReadOptions,
    continue_from: str | None,
    monitor: str | Path | None,
    say: Say,
) -> Verdict:
    """Launch the command, if there is one, follow the files, and signal at the verdict."""
    earlier = None if continue_from is None else EarlierRun(continue_from, monitor)
    watcher = Watcher(paths, samplers, options, sequential, say, earlier)
    if samplers.command:
        Observer(monitor).runs()  # fails before the launch if there is no monitor
        samplers.launch()
        _pass_on_interrupts(samplers)
    try:
        run, verdict = watcher.verdict(name, rule, monitor)
    except StreamdiagError, OSError:
        # A fault of ours, or one bad line, must not cost a long run.
        if samplers.child and samplers.command_runs():
            say(f"The command is left running; to end it: kill -- -{samplers.child.pid}")
        raise
    followers = [file.follower for file in watcher.files]
    _stop(samplers, followers, stop_with, say)
    watcher.say_notes()
    if run.held:
        say("For the earlier draws and the new ones as one, run:")
        say(f"  streamdiag export {run.id} --out draws.nc")
    elif verdict.draws and all(isinstance(each.reader, StanReader) for each in followers):
        _offer_mending(followers, verdict, run.name, say)
    return verdict


def _check_followable(path: Path, options: ReadOptions) -> None:
    # The file may not exist yet, so its name must tell too.
    is_packed = path.suffix.lower() in _WHOLE_SUFFIXES or uncompressed(path) != path
    is_whole = options.format in WRITTEN_WHOLE or is_packed
    if is_whole or (path.is_file() and whole_file_kind(path, options.format)):
        raise InputError(
            f"{path} is compressed or in a format that is written whole, so it cannot be followed. "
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
        runs = ", which still runs. End it yourself; next time, give --signal HUP or KILL"
        say(f"Sent {stop_with.name} to the sampler{'' if samplers.wait(_EXIT_SECONDS) else runs}.")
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
