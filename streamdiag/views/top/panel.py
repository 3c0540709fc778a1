"""The one widget: a frame around lines that a function draws to size."""

from collections.abc import Callable
from dataclasses import dataclass

from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Region
from textual.message import Message
from textual.strip import Strip
from textual.widget import Widget

from streamdiag.views.top.cells import QUIET, Lines, line

FRAME = "bright_black"


class Drawing:
    """A panel's content, with a title on the top edge and a note on the bottom one."""

    def __init__(self, lines: Lines, title: str | Text = "", note: str = "") -> None:
        self.lines = lines
        self.title = line((title, "bold")) if isinstance(title, str) else title
        self.note = line((note, QUIET))


Draw = Callable[[int, int], Drawing]


class Panel(Widget):
    """Repaints only the lines that changed, which keeps a slow link quiet."""

    ALLOW_SELECT = False

    class Resized(Message):
        """It may now have room for other rows."""

    @dataclass
    class Scrolled(Message):
        direction: str

    def __init__(self, draw: Draw, id: str, *, framed: bool = True) -> None:
        super().__init__(id=id)
        self._draw = draw
        self._framed = framed
        self._lines: Lines = []
        self._strips: list[Strip] = []

    def on_resize(self, _: events.Resize) -> None:
        self.redraw()
        self.post_message(self.Resized())

    def on_mouse_scroll_up(self) -> None:
        self.post_message(self.Scrolled("up"))

    def on_mouse_scroll_down(self) -> None:
        self.post_message(self.Scrolled("down"))

    def redraw(self) -> None:
        width, height = self.size
        if width < 8 or height < 1 + 2 * self._framed:
            return
        if self._framed:
            lines = _framed(self._draw(width - 4, height - 2), width, height)
        else:
            lines = self._draw(width, height).lines
        before, strips = self._lines, self._strips
        self._lines, self._strips = lines, []
        for row, text in enumerate(lines):
            if row < len(before) and text == before[row]:
                self._strips.append(strips[row])
            else:
                self._strips.append(Strip(text.render(self.app.console)).apply_style(Style()))
                self.refresh(Region(0, row, width, 1))

    def render_line(self, y: int) -> Strip:
        strip = self._strips[y] if y < len(self._strips) else Strip([])
        return strip.adjust_cell_length(self.size.width, Style())


def _framed(drawing: Drawing, width: int, height: int) -> Lines:
    lines = [_edge("╭", drawing.title, "╮", width, left=True)]
    for row in range(height - 2):
        text = drawing.lines[row].copy() if row < len(drawing.lines) else line()
        text.truncate(width - 4, overflow="ellipsis", pad=True)
        lines.append(Text.assemble(("│ ", FRAME), text, (" │", FRAME), end=""))
    return [*lines, _edge("╰", drawing.note, "╯", width, left=False)]


def _edge(start: str, label: Text, end: str, width: int, *, left: bool) -> Text:
    label.truncate(width - 6, overflow="ellipsis")
    if label:
        label.pad(1)
    rest = "─" * (width - 3 - label.cell_len)
    before, after = ("─", rest) if left else (rest, "─")
    return Text.assemble((start + before, FRAME), label, (after + end, FRAME), end="")
