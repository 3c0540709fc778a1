"""Ctrl-C, held back until a sampler is between draws and its state is whole."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType


class Interrupts:
    """The first Ctrl-C is only noted; a second is raised, for a draw that takes too long."""

    def __init__(self) -> None:
        self.seen = False
        self._is_patient = True

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """A program's own handler is left in charge."""
        is_main = threading.current_thread() is threading.main_thread()
        if not (is_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler):
            yield
            return
        signal.signal(signal.SIGINT, self._note)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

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
