"""The panels, and lines of text that fit them: shortened, wrapped or aligned in columns."""

import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.style import Style
from rich.text import Text
from textual import events
from textual.geometry import Region, Size, clamp
from textual.message import Message
from textual.scroll_view import ScrollView
from textual.strip import Strip
from textual.widget import Widget

from streamdiag.model.text import printable
from streamdiag.views.palette import QUIET
from streamdiag.views.run_text import Cells, line, words_and_style

Lines = list[Text]

_CONSOLE = Console()


def quiet(words: str) -> Lines:
    """One dim line, to stand in for what cannot be shown."""
    return [line((words, QUIET))]


def wrapped(text: Text, width: int, most: int | None = None) -> Lines:
    """Wrap onto at most `most` lines, with an ellipsis if some is left off."""
    lines = list(text.wrap(_CONSOLE, max(width, 1)))
    if most and len(lines) > most:
        lines[most - 1].truncate(width - 1)
        lines[most - 1].append("…")
    return lines[:most]


def hanging(lead: Text, text: Text, width: int, most: int | None = None) -> Lines:
    """Wrap `text` to the right of `lead`."""
    first, *rest = wrapped(text, width - lead.cell_len, most)
    return [lead + first, *(line(" " * lead.cell_len) + more for more in rest)]


def fit(text: str, width: int) -> str:
    """Shorten in the middle: long names tend to differ in their last index."""
    text = printable(text)
    if cell_len(text) <= width:
        return text
    tail = (width - 1) // 2
    return set_cell_size(text, width - 1 - tail) + "…" + set_cell_size(text[::-1], tail)[::-1]


def table(widths: Mapping[str, int], rows: Iterable[Cells], left: Container[str]) -> Lines:
    """The headings and a line a row. Columns go by heading, and one of no width is left out.

    The `left` columns hold text, which is shortened to fit. The others hold figures, and widen.
    """
    rows = [{heading: (heading, "bold") for heading in widths}, *rows]
    columns = []
    for heading, width in widths.items():
        if width <= 0:
            continue
        cells = [words_and_style(row.get(heading, "")) for row in rows]
        if heading in left:
            columns.append([(set_cell_size(fit(x, width), width), style) for x, style in cells])
        else:
            longest = max(len(words) for words, _ in cells)
            columns.append([(words.rjust(max(width, longest)), style) for words, style in cells])
    return [line(" ").join(map(line, cells)) for cells in zip(*columns, strict=True)]


class Changed(Message):
    """A click or a new size may have changed what to fetch and draw."""


class Drawing(NamedTuple):
    """A panel's lines, with the title and the note for its border."""

    lines: Lines
    title: str | Text = ""
    note: str = ""


def _strip(text: Text, widget: Widget) -> Strip:
    strip = Strip(text.render(widget.app.console)).apply_style(Style())
    return strip.adjust_cell_length(widget.size.width, Style())


class Panel(Widget):
    """Shows what `draw(width, height)` returns. Lines that did not change are not sent again."""

    def __init__(self, draw: Callable[[int, int], Drawing], id: str) -> None:
        super().__init__(id=id)
        self._draw = draw
        self._drawn, self._drawn_size = Drawing([]), Size()

    def render_lines(self, crop: Region) -> list[Strip]:
        if self.size != self._drawn_size:  # Resize comes only after a first, empty frame
            self.redraw()
        return super().render_lines(crop)

    def redraw(self) -> None:
        """Draw again from the latest figures."""
        width, height = self._drawn_size = self.size
        if width < 4 or height < 1:
            return
        before, self._drawn = self._drawn, self._draw(width, height)
        lines, title, note = self._drawn
        if (title, note) != (before.title, before.note):
            # As Text, since Textual would read a string as markup.
            self.border_title = line((title, "bold")) if isinstance(title, str) else title
            self.border_subtitle = line((note, QUIET))
        for text in lines:
            text.truncate(width, overflow="ellipsis")
        for row in range(height):
            if lines[row : row + 1] != before.lines[row : row + 1]:
                self.refresh(Region(0, row, width, 1))

    def render_line(self, y: int) -> Strip:
        return _strip(self._drawn.lines[y] if y < len(self._drawn.lines) else line(), self)


class ListPanel(Panel):
    """A cursor among `total` rows under a line of headings. Only those `shown` need exist."""

    total = index = top = page = 0

    @property
    def shown(self) -> range:
        """The rows on screen."""
        return range(self.top, min(self.top + self.page, self.total))

    def move(self, rows: int = 0, pages: int = 0) -> None:
        """Move the cursor, and keep it among the rows and on screen."""
        self.index = clamp(self.index + rows + pages * self.page, 0, max(self.total - 1, 0))
        self.top = clamp(self.top, self.index - max(self.page - 1, 0), self.index)
        self.top = clamp(self.top, 0, max(self.total - self.page, 0))

    def redraw(self) -> None:
        if self.size.height and (page := max(self.size.height - 1, 1)) != self.page:
            self.page = page
            self.post_message(Changed())
        self.move()
        super().redraw()

    def marked(self, lines: Lines) -> Lines:
        """Put the cursor's line in reverse video, which shows with or without colour."""
        if self.index in self.shown:
            current = lines[1 + self.index - self.top]
            # Bars stay as they are: reversed, they would say the opposite.
            words = len(re.split("[▁-█━┄]", current.plain)[0])
            current.spans = [span for span in current.spans if span.start >= words]
            current.stylize("reverse", 0, words)
        return lines

    def on_click(self, event: events.Click) -> None:
        index = self.top + event.y - self.gutter.top - 1
        if index == self.index:
            self.app.simulate_key("enter")
        elif index in self.shown:
            self.move(index - self.index)
            self.post_message(Changed())


class ScrollingPanel(ScrollView, can_focus=False):
    """Scrolls through what `lines(width)` returns. If `headed`, the first line stays in place."""

    def __init__(self, lines: Callable[[int], Sequence[Text]], headed: bool) -> None:
        super().__init__(classes="-ansi-scrollbar")
        self._make_lines, self._headed = lines, headed
        self._lines: Sequence[Text] = []

    def on_resize(self) -> None:
        self.redraw()

    def redraw(self) -> None:
        """Draw again from the latest figures."""
        if (width := self.scrollable_content_region.width) >= 4:
            self._lines = self._make_lines(width)
            self.virtual_size = Size(width, len(self._lines))
            self.refresh()

    def render_line(self, y: int) -> Strip:
        row = 0 if self._headed and y == 0 else y + self.scroll_offset.y
        return _strip(self._lines[row] if row < len(self._lines) else line(), self)
