"""Asks the monitor for what is on screen, on threads, so that no key ever waits for it."""

import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from streamdiag.client.observer import Observer, Unreachable
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.events import Event
from streamdiag.model.status import RunOverview, RunStatus

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.5, 5.0
_PAUSE_PER_SECOND_ASKING = 50  # so that answering takes at most 2% of the monitor's time


class Poll(NamedTuple):
    """A request to repeat. One that differs from the last is made at once."""

    fetch: Callable[..., Any]  # called on a thread, with an observer and the arguments
    receive: Callable[..., None]  # called by the app, with what was fetched and the arguments
    arguments: tuple[Any, ...] = ()


class Poller:
    """Repeats one poll, and passes each answer to `deliver` on its own thread."""

    def __init__(self, observer: Observer, deliver: Callable[[Poll, Any], object]) -> None:
        self.error = ""  # why the latest request was refused
        self._observer, self._deliver = observer, deliver
        self._poll: Poll | None = None
        self._wake = threading.Event()
        self._closed = False
        self._spent = 0.0
        self._asked: float | None = None
        # A daemon, so that quitting does not wait for a monitor that has stopped answering.
        threading.Thread(target=self._work, daemon=True).start()

    def follow(self, poll: Poll | None) -> None:
        """Repeat this from now on, in place of any that was waiting."""
        if poll != self._poll:
            self._poll, self.error = poll, ""
            self._wake.set()

    @property
    def waited(self) -> float:
        """For how many seconds the monitor has not answered."""
        asked = self._asked
        return 0.0 if asked is None else time.monotonic() - asked

    def close(self) -> None:
        """End the thread."""
        self._closed = True
        self._wake.set()

    def _work(self) -> None:
        pause = None
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            if self._closed:
                return
            if poll := self._poll:
                pause = self._ask(poll)
            else:
                pause = self._asked = None

    def _ask(self, poll: Poll) -> float:
        began = time.monotonic()
        self._asked = self._asked or began
        try:
            self._deliver(poll, poll.fetch(self._observer, *poll.arguments))
            self.error = ""
        except Unreachable:
            return _SHORTEST_PAUSE  # `waited` keeps growing, and the header shows it
        except (StreamdiagError, OSError) as error:
            self.error = str(error) if poll == self._poll else ""
        self._asked, spent = None, time.monotonic() - began
        # One slow answer, such as the first, says little about the next.
        usual, self._spent = min(spent, self._spent), spent
        return min(max(_PAUSE_PER_SECOND_ASKING * usual, _SHORTEST_PAUSE), _LONGEST_PAUSE)


class WatchedRun:
    """The latest news of one run, shared by the screens that show it."""

    def __init__(self, overview: RunOverview) -> None:
        self.overview = overview
        self.status = overview if isinstance(overview, RunStatus) else None
        self.events: list[Event] = []

    def poll(self, events: int = 0) -> Poll:
        """Keeps the status fresh, and this many of the latest events."""
        return Poll(self._fetch, self._receive, (events,))

    def _fetch(self, observer: Observer, events: int) -> tuple[RunStatus, list[Event]]:
        status = observer.status(self.overview.id)  # by id, since a name moves on to a newer run
        first = max(status.event_count - events, 0)
        return status, list(observer.events(status.id, since=first)) if events else self.events

    def _receive(self, answer: tuple[RunStatus, list[Event]], _: int) -> None:
        self.status, self.events = answer
        self.overview = self.status
