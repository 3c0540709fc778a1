"""What every screen has: a header, a footer, help, and the way to stop a run.

Every binding has priority, so the app acts on each key before it reads the next. An ordinary
binding acts later, and a quickly typed filter such as `/xy` could reach the keys that stop a run.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.screen import ModalScreen, Screen
from textual.widgets import Footer

from streamdiag.model.status import RunOverview
from streamdiag.views.palette import ACCENT, BAD, GOOD, QUIET
from streamdiag.views.run_text import UNFINISHED, line
from streamdiag.views.top.panels import (
    Drawing,
    Lines,
    ListPanel,
    Panel,
    ScrollingPanel,
    fit,
    hanging,
    wrapped,
)
from streamdiag.views.top.polling import Poll

_HELP = {
    "Everywhere": {
        "↑ ↓  j k": "move; also the mouse, page up, page down, home and end",
        "enter  ←": "open; go back, as esc does",
        "/": "filter parameters, by part of a name or a glob such as beta*",
        "x": "stop the run, after asking; its draws are kept",
        "q": "quit; every run carries on",
    },
    "A run": {
        "s  S  r": "next order; previous order; reverse",
        "w  c  e": "findings and why it has not stopped; every chain; the event log",
        "t": "change its targets or budget: the rule",
        "u": "warm-up traces; ↑ ↓ step through the parameters",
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

Bindings = list[BindingType]


def key(names: str, action: str, label: str = "", display: str | None = None) -> Binding:
    """Bind keys to an action. One without a label is left off the footer."""
    return Binding(names, action, label, show=bool(label), key_display=display, priority=True)


def moving_keys(label: str = "") -> Bindings:
    """The keys that move by a row, by a page or to an end."""
    return [
        key("up,k", "move(-1)", label, "↑↓"),
        key("down,j", "move(1)"),
        key("pageup", "move(0, -1)"),
        key("pagedown,space", "move(0, 1)"),
        key("home,g", "move(-1_000_000_000)"),
        key("end,G", "move(1_000_000_000)"),
    ]


# On every screen, so that `/xy` stops no run wherever it is typed.
FILTER_KEY = key("slash", "app.filter")
COMMON_KEYS: Bindings = [
    key("x", "confirm_stop", "stop"),
    key("left", "back", "back"),
    key("escape,backspace", "back"),
    key("q", "quit", "quit"),
    key("question_mark,f1", "help", "help"),
    FILTER_KEY,
]


class KeyFooter(Footer):
    """Is rebuilt only if its keys have changed and no filter covers it, as that is slow."""

    _keys: Sequence[str] = ()

    def compose(self) -> ComposeResult:
        children = list(super().compose())
        self._keys = list(self.screen.active_bindings) if children else ()
        return children

    async def recompose(self) -> None:
        if not self.screen.focused and self._keys != list(self.screen.active_bindings):
            await super().recompose()


class TopScreen(Screen[None], inherit_bindings=False):
    """A screen of panels, which draw the latest answers to its polls."""

    def __init__(self, title: str = "") -> None:
        super().__init__()
        self.title = title
        self.header = Panel(self._header, "header")
        self.footer = KeyFooter(compact=True)
        self._trouble = ""

    def on_screen_resume(self, event: events.ScreenResume) -> None:
        event.refresh_styles = False  # they never change, and applying them again is slow
        self.redraw()

    def polls(self) -> tuple[Poll | None, Poll | None]:
        """What to fetch about runs, and about parameters, which may take much longer."""
        return None, None

    def current_run(self) -> RunOverview | None:
        """The run that the stop key means."""
        return None

    def redraw(self) -> None:
        """Draw every panel again, and the footer if the stop key has come or gone."""
        for panel in self.walk_children():
            if isinstance(panel, Panel | ScrollingPanel):
                panel.redraw()
        self.refresh_bindings()

    def show_trouble(self, trouble: str) -> None:
        """Say in the header what is wrong with the monitor; if nothing, that it is connected."""
        self._trouble = trouble
        self.header.redraw()

    def _header(self, width: int, _: int) -> Drawing:
        right = line(("● connected ", GOOD))
        if self._trouble:
            right = line((f" ! {self._trouble} ", f"bold reverse {BAD}"))
        right.truncate(width, overflow="ellipsis")
        left = line((" streamdiag", f"bold {ACCENT}"))
        titles = [screen.title for screen in self.app.screen_stack if screen.title]
        room = (width - right.cell_len - left.cell_len - 1) // max(len(titles), 1) - 3
        for title in titles if room > 3 else ():
            left += line((" / ", QUIET), (fit(title, room), "bold"))
        left.truncate(width - right.cell_len, pad=True)
        return Drawing([left + right])

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        if action == "confirm_stop":
            run = self.current_run()
            return run is not None and run.state in UNFINISHED
        return action != "back" or self is not self.app.screen_stack[0]

    def action_move(self, rows: int, pages: int = 0) -> None:
        self.query_one(ListPanel).move(rows, pages)

    def on_mouse_scroll_up(self) -> None:
        self.app.simulate_key("up")

    def on_mouse_scroll_down(self) -> None:
        self.app.simulate_key("down")

    def action_confirm_stop(self) -> None:
        if run := self.current_run():
            self.app.push_screen(StopDialog(run))

    def action_back(self) -> None:
        self.app.pop_screen()

    def action_help(self) -> None:
        self.app.push_screen(TextScreen(self, "help", _help))

    def action_quit(self) -> None:
        self.app.exit()


class TextScreen(TopScreen):
    """One panel of text that scrolls: reasons, chains, events or help."""

    BINDINGS: ClassVar[Bindings] = [*moving_keys("scroll"), *COMMON_KEYS]

    def __init__(
        self,
        opened_from: TopScreen,
        title: str,
        lines: Callable[[int], Sequence[Text]],
        poll: Poll | None = None,
        headed: bool = False,
    ) -> None:
        super().__init__(title)
        self._opened_from, self._poll = opened_from, poll
        self._panel = ScrollingPanel(lines, headed)
        self._panel.border_title = line((title, "bold"))

    def compose(self) -> ComposeResult:
        yield from (self.header, self._panel, self.footer)

    def polls(self) -> tuple[Poll | None, None]:
        return self._poll, None

    def current_run(self) -> RunOverview | None:
        """That of the screen from which this one was opened."""
        return self._opened_from.current_run()

    def check_action(self, action: str, parameters: tuple[object, ...]) -> bool:
        return (action, self.title) != ("help", "help") and super().check_action(action, parameters)

    def action_move(self, rows: int, pages: int = 0) -> None:
        by = rows + pages * (self._panel.size.height - 1)
        self._panel.scroll_relative(y=by, animate=False)


def _help(width: int) -> Lines:
    lines = []
    for heading, entries in _HELP.items():
        lines.append(line((heading, "bold")))
        for keys, meaning in entries.items():
            lines += hanging(line((f"  {keys:11}", ACCENT)), line(meaning), width)
        lines.append(line())
    return lines[:-1]


class StopDialog(ModalScreen[None], inherit_bindings=False):
    """Asks before a run is stopped."""

    BINDINGS: ClassVar[Bindings] = [
        key("y", "app.stop_run", "stop the run"),
        key("n,escape,enter,q", "app.pop_screen", "keep it running"),
        FILTER_KEY,
    ]

    def __init__(self, run: RunOverview) -> None:
        super().__init__()
        self.run = run

    def compose(self) -> ComposeResult:
        yield from (Panel(self._draw, "confirmation"), Footer(compact=True))

    def _draw(self, width: int, _: int) -> Drawing:
        effect = "Its samplers are told to stop. The draws are kept, and its verdict is final."
        style = f"bold {ACCENT}"
        lines = [
            line((f"Stop {fit(self.run.name, width - 6)}?", f"bold {BAD}")),
            *wrapped(line(effect), width, 2),
            line(),
            line(("y", style), " stop the run   ", ("n", style), " keep it running"),
        ]
        return Drawing(lines, "stop")
