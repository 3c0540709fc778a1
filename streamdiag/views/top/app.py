"""The app: a stack of views, the feeds that keep them fresh, and the keyboard."""

import threading
from pathlib import Path
from typing import Any, ClassVar

from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Container
from textual.message import Message
from textual.widget import Widget

from streamdiag.client.observer import Observer
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.record import LONGEST_NAME
from streamdiag.model.status import RunOverview
from streamdiag.model.text import duration
from streamdiag.views.top import bars
from streamdiag.views.top.feed import Feed
from streamdiag.views.top.panel import Drawing, Panel
from streamdiag.views.top.questions import ParameterQuestion, RunQuestion
from streamdiag.views.top.run_view import RunView
from streamdiag.views.top.runs_view import RunsView
from streamdiag.views.top.sheet import Sheet, help_lines
from streamdiag.views.top.view import Key, View
from streamdiag.wire.messages import Ack, Stop

PATIENCE = 5.0  # seconds before a question is asked again
LATE = 2.5  # seconds before the header says that no answer has come


class Answered(Message):
    def __init__(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None:
        super().__init__()
        self.question, self.answer = question, answer


class Top(App[None]):
    """Keys are handled here, in order, and never through focus: with focus, a quickly typed
    filter such as `/xy` could reach the keys that stop a run."""

    CSS_PATH = "top.tcss"
    ENABLE_COMMAND_PALETTE = False
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (120, "wide")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "tiny"), (20, "short"), (38, "tall")]  # noqa: RUF012
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]

    def __init__(self, run: str | None = None, monitor: str | Path | None = None) -> None:
        super().__init__(ansi_color=True)
        # Asked before the screen is taken over, so that a wrong name is an ordinary error.
        first = Observer(monitor)
        self._first = first.status(run) if run else first.runs()
        # Starting a monitor from now on could race with one that its owner is restarting.
        self._observer = Observer(first.locator, PATIENCE, start=False)
        self._views: list[tuple[View, Widget]] = []
        self._run_feed: Feed[RunQuestion] = Feed(self._observer, self._deliver)
        self._parameter_feed: Feed[ParameterQuestion] = Feed(self._observer, self._deliver)
        self._errors: dict[type, Exception] = {}  # by the kind of question that failed
        self._stopping: RunOverview | None = None
        self._notice = ""  # until the next key
        self._redraw_due = False

    def _deliver(self, question: RunQuestion | ParameterQuestion, answer: Any) -> None:
        self.post_message(Answered(question, answer))

    @property
    def view(self) -> View:
        return self._views[-1][0]

    def compose(self) -> ComposeResult:
        yield Panel(self._header, "header", framed=False)
        yield Container(id="body")
        yield Panel(self._footer, "footer", framed=False)
        yield Panel(self._confirmation, "confirmation")

    def on_mount(self) -> None:
        self.set_interval(1, self.query_one("#header", Panel).redraw)
        self.enter(RunsView(self))
        if isinstance(self._first, RunOverview):
            self.enter(RunView(self, self._first))

    def on_unmount(self) -> None:
        self._run_feed.close()
        self._parameter_feed.close()

    def enter(self, view: View) -> None:
        if self._views:
            self._views[-1][1].display = False
        self._views.append((view, view.layout()))
        self.query_one("#body").mount(self._views[-1][1])
        self._changed()

    def leave(self) -> None:
        _, widget = self._views.pop()
        widget.display = False
        widget.remove()
        self._views[-1][1].display = True

    def confirm_stop(self, run: RunOverview | None) -> None:
        self._stopping = run
        self.query_one("#confirmation").display = run is not None

    def _stop(self, run: RunOverview) -> None:
        def stop() -> None:
            try:
                self._observer.ask(Stop(run=run.id), Ack)
            except (StreamdiagError, OSError) as error:
                self._notice = f"Stop not confirmed. {error}"

        self.confirm_stop(None)
        # No daemon: a stop goes through even if the next key quits.
        threading.Thread(target=stop).start()

    def _keys(self) -> list[Key]:
        if run := self._stopping:
            return [
                Key("y", lambda: self._stop(run), "y", "stop the run"),
                Key("n escape enter q", lambda: self.confirm_stop(None), "n", "keep it running"),
            ]
        keys = self.view.keys()
        if self.view.typed is not None:
            return keys
        if len(self._views) > 1:
            keys.append(Key("left escape backspace", self.leave, "←", "back"))
        if self.view.crumb != "help" or not isinstance(self.view, Sheet):
            sheet = Sheet(self, "help", help_lines)
            keys.append(Key("question_mark f1", lambda: self.enter(sheet), "?", "help"))
        return [*keys, Key("q", self.exit, "q", "quit")]

    def _act(self, name: str) -> None:
        if key := next((key for key in self._keys() if name in key.names.split()), None):
            key.action()

    def _type(self, text: str) -> None:
        if self.view.typed is not None:
            self.view.retype((self.view.typed + text)[:LONGEST_NAME])

    def on_key(self, event: events.Key) -> None:
        self._notice = ""
        if self.view.typed is not None and event.is_printable and event.character:
            self._type(event.character)
        else:
            self._act(event.key)
        self._changed()

    def on_paste(self, event: events.Paste) -> None:
        self._type(event.text.strip())
        self._changed()

    def on_panel_scrolled(self, event: Panel.Scrolled) -> None:
        self._act(event.direction)
        self._changed()

    def on_click(self, event: events.Click) -> None:
        cursor, panel = self.view.cursor, event.widget
        if cursor and panel and panel.id == self.view.cursor_panel and not self._stopping:
            index = cursor.top + event.screen_y - panel.region.y - 2  # the frame and the headings
            if index == cursor.index:
                self._act("enter")
            elif index in cursor.shown:
                cursor.move(index - cursor.index)
            self._changed()

    def on_panel_resized(self) -> None:
        self._follow()

    def on_answered(self, event: Answered) -> None:
        if isinstance(event.answer, Exception):
            self._errors[type(event.question)] = event.answer
        else:
            self._errors.pop(type(event.question), None)
            for view, _ in list(self._views):
                view.receive(event.question, event.answer)
        self._changed()

    def _follow(self) -> None:
        of_run, of_parameters = self.view.questions()
        self._run_feed.follow(of_run)
        self._parameter_feed.follow(of_parameters)
        asked = (type(of_run), type(of_parameters))
        self._errors = {kind: error for kind, error in self._errors.items() if kind in asked}

    def _changed(self) -> None:
        """Ask at once, but draw after the keys and answers that are already waiting."""
        self._follow()
        if not self._redraw_due:
            self._redraw_due = True
            self.call_later(self._redraw)

    def _redraw(self) -> None:
        self._redraw_due = False
        bars_and_dialog = [child for child in self.screen.children if isinstance(child, Panel)]
        for panel in (*bars_and_dialog, *self._views[-1][1].walk_children(Panel)):
            panel.redraw()

    def _trouble(self) -> str:
        waited = max(self._run_feed.waited, self._parameter_feed.waited)
        if waited > LATE:
            return f"no answer from the monitor for {duration(waited)}; figures are old"
        return self._notice or next(map(str, self._errors.values()), "")

    def _header(self, width: int, _: int) -> Drawing:
        crumbs = [view.crumb for view, _ in self._views if view.crumb]
        return Drawing([bars.header(crumbs, self._trouble(), width)])

    def _footer(self, width: int, _: int) -> Drawing:
        return Drawing([bars.footer(self._keys(), self.view.typed, width)] if self._views else [])

    def _confirmation(self, width: int, _: int) -> Drawing:
        return Drawing(bars.stop_question(self._stopping, width) if self._stopping else [], "stop")
