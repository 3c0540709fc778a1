"""Asks the monitor for what is on screen, on a thread, so that no key ever waits for it."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

from streamdiag.client.locator import Unreachable
from streamdiag.client.observer import Observer
from streamdiag.model.errors import StreamdiagError

Answer = TypeVar("Answer", covariant=True)

SHORTEST_PAUSE, LONGEST_PAUSE = 0.5, 5.0
PAUSE_PER_SECOND_ASKING = 50  # so that answering takes at most 2% of the monitor's time


class Question(Hashable, Protocol[Answer]):
    def ask(self, observer: Observer) -> Answer: ...


Q = TypeVar("Q", bound=Question[Any])


class Feed(Generic[Q]):
    """Repeats one question. A new one is asked at once, and replaces any that was waiting."""

    def __init__(self, observer: Observer, deliver: Callable[[Q, Any], object]) -> None:
        self._observer = observer
        self._deliver = deliver  # called on the thread, with the answer or the error
        self._question: Q | None = None
        self._wake = threading.Event()
        self._closed = False
        self._spent = 0.0
        self._asked: float | None = None
        # A daemon, so that quitting does not wait for a monitor that has stopped answering.
        threading.Thread(target=self._work, daemon=True).start()

    def follow(self, question: Q | None) -> None:
        if question != self._question:
            self._question = question
            self._wake.set()

    @property
    def waited(self) -> float:
        """For how many seconds the present question has gone unanswered."""
        asked = self._asked
        return 0.0 if asked is None else time.monotonic() - asked

    def close(self) -> None:
        self._closed = True
        self._wake.set()

    def _work(self) -> None:
        pause = None
        while True:
            self._wake.wait(pause)
            self._wake.clear()
            if self._closed:
                return
            question = self._question
            if question is None:
                pause = self._asked = None
            else:
                pause = self._answer(question)

    def _answer(self, question: Q) -> float:
        began = time.monotonic()
        self._asked = self._asked or began
        try:
            answer = question.ask(self._observer)
        except Unreachable:
            return SHORTEST_PAUSE  # `waited` keeps growing, and the header shows it
        except (StreamdiagError, OSError) as error:
            answer = error
        self._asked, spent = None, time.monotonic() - began
        self._deliver(question, answer)
        # One slow answer, such as the first, says little about the next.
        usual, self._spent = min(spent, self._spent), spent
        return min(max(PAUSE_PER_SECOND_ASKING * usual, SHORTEST_PAUSE), LONGEST_PAUSE)
