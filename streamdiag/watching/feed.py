"""One run's worth of watching: from the files' first bytes to the verdict."""

import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from streamdiag.client.run import Run, start
from streamdiag.errors import InputError
from streamdiag.readers.base import Block
from streamdiag.readers.chains import in_natural_order, matching_columns
from streamdiag.readers.follower import Follower, Replaced
from streamdiag.sources import reading
from streamdiag.text import listing, plural
from streamdiag.watching.backlog import Backlog
from streamdiag.watching.samplers import Samplers
from streamdiag.wire.rule import Rule
from streamdiag.wire.verdict import Verdict

_PAUSE = 0.05
Say = Callable[[str], None]


class Feed:
    def __init__(self, followers: Sequence[Follower], samplers: Samplers, say: Say) -> None:
        self._followers = followers
        self._samplers = samplers
        self._say = say
        self._backlogs = {follower: Backlog() for follower in followers}
        self._is_over = False  # the samplers have gone, and every byte is read

    def attach(self) -> int:
        """Read until every file has shown its columns. Returns the most draws that a chain had.

        A file that comes later counts with what it holds when first seen: it may be a copy.
        """
        present: dict[Follower, int] = {}
        told = False
        while True:
            is_last = self._samplers.ended()
            sizes = {follower: follower.size() for follower in self._followers}
            with reading(sum(size - each.position for each, size in sizes.items())) as advance:
                for follower, backlog in self._backlogs.items():
                    _catch_up(follower, sizes[follower], backlog, advance)
                    if is_last:
                        backlog.add(follower.finish())
                    if backlog.draws or follower.names:
                        present.setdefault(follower, max(backlog.draws.values(), default=0))
            self._is_over = is_last
            silent = [str(each.path) for each in self._followers if each.names is None]
            if not silent:
                return max(present.values())
            if is_last:
                raise InputError(
                    f"The sampler ended{self._samplers.exit_remark()} without writing draws to "
                    f"{listing(silent)}. Check its output, and that these are the files it writes."
                )
            if not told:
                self._say(f"Waiting for {listing(silent)}.")
                told = True
            time.sleep(_PAUSE)

    def judge(self, name: str, rule: Rule, monitor: str | Path | None) -> Verdict:
        """Start a run and feed it. If a file is `Replaced`, that run is stopped."""
        first = self._followers[0]
        names = first.names or ()
        self._columns = {
            each: matching_columns(each.names or (), str(each.path), names, str(first.path))
            for each in self._followers
        }
        sources = [
            (follower, label)
            for follower, backlog in self._backlogs.items()
            for label in in_natural_order(backlog.draws) or [""]
        ]
        with start(name, names=names, chains=len(sources), rule=rule, monitor=monitor) as run:
            self._say(f"Watching {plural(len(sources), 'chain')} as the run {name!r}.")
            self._chains = {source: run.chain(number) for number, source in enumerate(sources)}
            for follower, backlog in self._backlogs.items():
                self._push(follower, backlog.drain())
            return self._follow(run)

    def _follow(self, run: Run) -> Verdict:
        growing = list(self._followers)
        while growing:
            is_last = self._is_over or self._samplers.ended()
            is_idle = True
            for follower in list(growing):
                blocks = None if self._is_over else follower.poll()
                if blocks is not None:
                    self._push(follower, blocks)
                    is_idle = False
                elif is_last or follower.finished:
                    self._push(follower, [] if self._is_over else follower.finish())
                    for (source, _), chain in self._chains.items():
                        if source is follower:
                            chain.close()
                    growing.remove(follower)
            for follower in set(self._followers) - set(growing):
                if not is_last and follower.poll():
                    raise Replaced(follower.path)  # a finished file is being written again
            try:
                return run.wait(timeout=_PAUSE * is_idle)
            except TimeoutError:
                continue
        return run.wait()

    def _push(self, follower: Follower, blocks: Iterable[Block]) -> None:
        for block in blocks:
            chain = self._chains.get((follower, block.chain))
            if block.restart or chain is None:
                raise Replaced(follower.path)
            if len(block.values):
                chain.extend(block.values[:, self._columns[follower]], warmup=block.warmup)


def _catch_up(
    follower: Follower, size: int, backlog: Backlog, advance: Callable[[int], None]
) -> None:
    """Read as far as `size`, and not on for as long as a fast sampler writes."""
    before = follower.position
    while (blocks := follower.poll()) is not None:
        backlog.add(blocks)
        advance(follower.position - before)
        if (before := follower.position) >= size:
            return
