"""One run's worth of watching: from the files' first bytes to the verdict."""

import contextlib
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from streamdiag.client.run import Run, start
from streamdiag.errors import InputError
from streamdiag.readers.follower import Follower, Replaced
from streamdiag.sources import reading
from streamdiag.text import listing, plural
from streamdiag.watching.chain_file import ChainFile
from streamdiag.watching.samplers import Samplers
from streamdiag.wire.rule import Rule
from streamdiag.wire.verdict import Verdict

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
