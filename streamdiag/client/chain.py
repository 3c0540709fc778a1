"""What a sampler holds: it takes draws, and says when to stop."""

import time
import warnings
from time import monotonic
from typing import Any, Self

from numpy.typing import ArrayLike

from streamdiag.client.courier import courier
from streamdiag.client.link import Link, Ticket
from streamdiag.client.writer import Writer
from streamdiag.model.draws import Array, as_numbers
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.stats.checkpoints import next_checkpoint

_LISTEN_SECONDS = 0.005  # how often a sampler looks for the stop


class Chain:
    """One chain of a run, for one thread at a time. It can be pickled, or inherited by a fork."""

    def __init__(
        self, ticket: Ticket, chains: range, start: int | None = None, warmed: int = 0
    ) -> None:
        self._ticket = ticket
        self._writer = Writer(ticket.run, chains, ticket.columns, start, warmed)
        self._link: Link | None = None
        self._attached_as = ""
        self._passed_on = False

    @property
    def index(self) -> int:
        return self._writer.chains.start

    @property
    def count(self) -> int:
        """The draws after warm-up so far, which is also the index of the next."""
        return self._writer.length(False)

    def push(self, draw: ArrayLike, warmup: bool = False) -> bool:
        """Copy one draw, a value for each name. Returns True once this chain should stop."""
        writer = self._writer
        filled = writer.filled
        try:
            if (
                filled < writer.room
                and len(draw) == writer.columns  # type: ignore[arg-type]
                and warmup is writer.warmup
                and monotonic() < writer.due
            ):
                writer.rows[filled] = draw
                writer.filled = filled + 1
                return writer.stop
        except (TypeError, ValueError):
            pass  # the slow way explains what is wrong
        values = as_numbers(draw, "A draw")
        if values.ndim > 1 or values.size != writer.columns:
            raise self._wrong_shape(values, f"({writer.columns},), or use extend() for many draws")
        return self.add(values.reshape(1, 1, -1), warmup)

    def extend(self, block: ArrayLike, warmup: bool = False) -> bool:
        """Copy a block of (draws, parameters). Returns True once this chain should stop."""
        values, columns = as_numbers(block, "Draws"), self._writer.columns
        if values.ndim == 1 and (columns == 1 or not values.size):
            values = values.reshape(-1, columns)
        if values.ndim != 2 or values.shape[1] != columns:
            raise self._wrong_shape(values, f"(draws, {columns}), or use push() for one draw")
        return self.add(values[None], warmup)

    def add(self, block: Array, warmup: bool) -> bool:
        """Take (chains, draws, columns) whose shape is known to be right."""
        writer, warmup = self._writer, bool(warmup)
        if writer.refusal:
            writer.told = True
            raise writer.refusal
        if writer.closed:
            raise InputError(f"{writer.label} is closed, and takes no more draws.")
        if warmup and self.count:
            raise InputError(f"{writer.label} is past its warm-up. Send warm-up draws first.")
        link, self._passed_on = self._attach(), False
        with link.lock:
            if warmup != writer.warmup or block.shape[1] > writer.free:
                link.enqueue(writer, writer.drain(reuse=True))
                writer.warmup = warmup
            decisive = not warmup and self.count + block.shape[1] >= self._next_decisive(link)
            if block.shape[1] > writer.free:
                link.enqueue(writer, writer.bypass(block))
            else:
                writer.hold(block)
            if decisive:
                link.enqueue(writer, writer.drain(reuse=True))
            link.tend()
            ticket = link.ticket
            writer.stop |= (
                ticket.stop or self.count >= ticket.limit or time.time() > ticket.deadline
            )
            writer.make_room(writer.free if warmup else self._next_decisive(link) - self.count - 1)
            writer.due = monotonic() + _LISTEN_SECONDS
            news, link.warnings = link.warnings, []
        for warning in news:
            warnings.warn(warning, RuntimeWarning, stacklevel=3)
        return writer.stop

    def flush(self) -> None:
        """Wait until the monitor has stored every draw so far; do this before a checkpoint."""
        if self.active:
            self._attach().flush([self._writer])

    def close(self) -> None:
        """Deliver the last draws and end the chain, which caps the length of the others.

        Raises `UndeliveredError`, saying where the draws are kept, if the monitor stays away.
        """
        if not self._writer.closed:
            self._attach().flush([self._writer], close=not self._passed_on)

    def halt(self) -> None:
        """Take a stop that this process has learnt of some other way."""
        self._writer.stop = True

    @property
    def active(self) -> bool:
        """Whether this process has given it draws and has not closed it."""
        return self._attached_as == self._writer.token and not self._writer.closed

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        """A sampler that fails leaves its chain open, to be rejoined."""
        if error_type is None:
            self.close()
        else:
            flush_chains([self], quietly=True)

    def __reduce__(self) -> tuple[Any, ...]:
        writer = self._writer
        self._passed_on, writer.room = True, 0  # the copy writes from here on, unless this does
        start = self.count if writer.resume or self.count or writer.length(True) else None
        return Chain, (self._ticket, writer.chains, start, writer.length(True))

    def __repr__(self) -> str:
        return f"<{self._writer.label} of run {self._ticket.run}, {self.count:,} draws>"

    def _attach(self) -> Link:
        if self._link is None or self._attached_as != self._writer.token:
            self._ticket.locator.check_reachable()
            self._link = courier.attach(self._ticket, self._writer)
            self._attached_as = self._writer.token
        return self._link

    def _next_decisive(self, link: Link) -> int:
        """The next length that could bring a verdict, and so is sent without delay."""
        count, ticket = self.count, link.ticket
        checkpoint = next_checkpoint(max(count, ticket.first_look - 1))
        return int(min(checkpoint, ticket.limit)) if count < ticket.limit else checkpoint

    def _wrong_shape(self, values: Array, wanted: str) -> InputError:
        writer = self._writer
        return InputError(
            f"{writer.label} was given shape {values.shape}, but the run has {writer.columns:,} "
            f"names. Give one value for each name, in shape {wanted}."
        )


def flush_chains(chains: list[Chain], *, close: bool = False, quietly: bool = False) -> None:
    """Wait once for all of a run's chains that are active here.

    `quietly` turns an error into a warning, and says nothing of one that the user has seen.
    """
    active = [chain for chain in chains if chain.active and not (quietly and chain._writer.told)]
    if not active:
        return
    link = active[0]._attach()
    try:
        link.flush([c._writer for c in active if not c._passed_on], close=close)
        link.flush([c._writer for c in active if c._passed_on])
    except StreamdiagError as error:
        if not quietly:
            raise
        warnings.warn(str(error), RuntimeWarning, stacklevel=3)
