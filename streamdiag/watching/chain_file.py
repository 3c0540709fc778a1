"""One watched file, from waiting for it to feeding its chains."""

from collections.abc import Callable, Iterable

from streamdiag.client.chain import Chain
from streamdiag.readers.base import Block
from streamdiag.readers.chains import in_natural_order, matching_columns
from streamdiag.readers.follower import Follower, Replaced
from streamdiag.watching.backlog import Backlog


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
