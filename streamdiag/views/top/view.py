"""What the screens have in common: keys, a cursor, and their place in the app."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

from textual.widget import Widget

from streamdiag.model.status import RunOverview
from streamdiag.views.top.cells import Lines
from streamdiag.views.top.questions import ParameterQuestion, RunQuestion
from streamdiag.views.top.run_panels import UNFINISHED


class Key(NamedTuple):
    names: str  # as Textual names them, with spaces between
    action: Callable[[], object]
    cap: str = ""  # as shown; a key without one is left off the footer
    label: str = ""


class Host(Protocol):
    def enter(self, view: "View") -> None: ...
    def leave(self) -> None: ...
    def confirm_stop(self, run: RunOverview) -> None: ...


@dataclass
class Cursor:
    """A place in a list of `total` rows, of which `height` show from `top`."""

    total: int = 0
    height: int = 1
    index: int = 0
    top: int = 0

    def move(self, by: int = 0) -> None:
        self.index = max(0, min(self.index + by, self.total - 1))
        self.top = min(max(self.top, self.index - self.height + 1), self.index)
        self.top = max(0, min(self.top, self.total - self.height))

    def resize(self, total: int, height: int) -> None:
        self.total, self.height = total, max(height, 1)
        self.move()

    @property
    def shown(self) -> range:
        return range(self.top, min(self.top + self.height, self.total))

    def keys(self) -> list[Key]:
        steps = {"up k": -1, "down j": 1, "pageup": -self.height, "pagedown space": self.height}
        steps |= {"home g": -self.total, "end G": self.total}
        return [Key(names, partial(self.move, by)) for names, by in steps.items()]

    def marked(self, rows: Lines, width: int) -> Lines:
        """Reverse video marks the row, with or without colour."""
        if self.index - self.top < len(rows):
            current = rows[self.index - self.top]
            current.truncate(width, pad=True)
            # Bars stay as they are: reversed, they would say the opposite.
            words = len(re.split("[▁-█━┄]", current.plain)[0])
            current.spans = [span for span in current.spans if span.start >= words]
            current.stylize("reverse", 0, words)
        return rows


class View(ABC):
    """A screen. It holds the latest answers, and its panels draw them."""

    crumb = ""  # its name in the header
    cursor: Cursor | None = None
    cursor_panel = ""  # the id of the panel in which a click moves the cursor

    def __init__(self, host: Host) -> None:
        self.host = host

    @abstractmethod
    def layout(self) -> Widget: ...

    @abstractmethod
    def keys(self) -> list[Key]: ...

    @abstractmethod
    def questions(self) -> tuple[RunQuestion | None, ParameterQuestion | None]: ...

    @abstractmethod
    def receive(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None: ...

    @property
    def typed(self) -> str | None:
        """The text being typed, if any. Characters then go to `retype`, not to keys."""
        return None

    def retype(self, text: str) -> None:
        raise NotImplementedError


def stop_key(host: Host, run: RunOverview) -> list[Key]:
    return [Key("x", partial(host.confirm_stop, run), "x", "stop")] * (run.state in UNFINISHED)
