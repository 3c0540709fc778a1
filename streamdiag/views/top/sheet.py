"""A whole screen of text that scrolls: reasons, chains, events or help."""

from collections.abc import Callable, Sequence
from typing import Any

from rich.text import Text
from textual.containers import Vertical
from textual.widget import Widget

from streamdiag.views.top.cells import ACCENT, Lines, line, wrapped
from streamdiag.views.top.panel import Drawing, Panel
from streamdiag.views.top.questions import ParameterQuestion, RunQuestion
from streamdiag.views.top.view import Cursor, Host, Key, View

_HELP = {
    "Everywhere": {
        "↑ ↓  j k": "move; also the mouse, page up, page down, home and end",
        "enter  ←": "open; go back, as esc does",
        "x": "stop the run, after asking; its draws are kept",
        "q": "quit; every run carries on",
    },
    "A run": {
        "/": "filter parameters, by part of a name or a glob such as beta*",
        "s  S  r": "next order; previous order; reverse",
        "w  c  e": "why it has not stopped; every chain; the event log",
    },
    "A parameter": {
        "↑ ↓": "step through the table's rows",
        "c  b": "one chain at a time; hide or show the burn-in",
    },
    "Signs": {
        "~": "an estimate from block summaries; a stop rests on exact figures",
        "!  ✗  ✓": "misses the rule or needs attention; not met; met",
        "⠄⠄⠄": "the rule's target, or the band of white noise",
    },
}


class Sheet(View):
    """Its owner, the view beneath it, receives the answers to its question."""

    cursor: Cursor

    def __init__(
        self,
        host: Host,
        title: str,
        lines: Callable[[int], Sequence[Text]],
        question: RunQuestion | None = None,
        *,
        headed: bool = False,
    ) -> None:
        super().__init__(host)
        self.crumb = title
        self.cursor = Cursor()
        self._lines = lines
        self._question = question
        self._fixed = int(headed)  # lines that do not scroll

    def layout(self) -> Widget:
        return Vertical(Panel(self._draw, "sheet"))

    def keys(self) -> list[Key]:
        up, *others = self.cursor.keys()
        return [up._replace(cap="↑↓", label="scroll"), *others]

    def questions(self) -> tuple[RunQuestion | None, None]:
        return self._question, None

    def receive(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None:
        pass

    def _draw(self, width: int, height: int) -> Drawing:
        lines = self._lines(width)
        # The cursor is the first line shown, so every key press scrolls.
        self.cursor.resize(max(len(lines) - height, 0) + 1, height - self._fixed)
        first = self.cursor.index + self._fixed
        below = len(lines) - self.cursor.index - height
        note = f"↓ {below:,} more" if below > 0 else ""
        shown = [*range(self._fixed), *range(first, first + height)]
        return Drawing([lines[row] for row in shown if row < len(lines)], self.crumb, note)


def help_lines(width: int) -> Lines:
    lines = []
    for heading, entries in _HELP.items():
        lines.append(line((heading, "bold")))
        for keys, meaning in entries.items():
            lines += wrapped(line((f"  {keys:11}", ACCENT), meaning), width)
        lines.append(line())
    return lines[:-1]
