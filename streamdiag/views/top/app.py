"""The app: it keeps the screen on top supplied with figures, and stops or steers a run."""

import threading
from pathlib import Path
from typing import Any, ClassVar

from textual import events
from textual.app import App

from streamdiag.client.observer import Observer
from streamdiag.model.errors import InputError, StreamdiagError
from streamdiag.model.text import duration
from streamdiag.views.top.parameters import ParameterScreen
from streamdiag.views.top.polling import Poll, Poller
from streamdiag.views.top.rule_editor import RuleDialog
from streamdiag.views.top.runs import FilterInput, RunListScreen, RunScreen
from streamdiag.views.top.screens import Bindings, StopDialog, TopScreen, key
from streamdiag.wire.messages import Ack, Stop

_TIMEOUT = 5.0  # seconds before a request is made again
_LATE = 2.5  # seconds before the header says that no answer has come


class Top(App[None]):
    """The terminal monitor. It opens on `run`, or else on the list of the monitor's runs."""

    CSS_PATH = "top.tcss"
    ENABLE_COMMAND_PALETTE = ALLOW_SELECT = False
    AUTO_FOCUS = None
    SCREENS = {"parameter": ParameterScreen}  # noqa: RUF012
    BINDINGS: ClassVar[Bindings] = [key("ctrl+c", "quit")]

    def __init__(self, run: str | None = None, monitor: str | Path | None = None) -> None:
        super().__init__(ansi_color=True)
        self.animation_level = "none"
        # Asked before the screen is taken over, so that a wrong name is an ordinary error.
        first = Observer(monitor)
        self._first_run = first.status(run) if run else None
        self._first_list = first.runs()
        # Starting a monitor from now on could race with one that its owner is restarting.
        self._observer = Observer(first.locator, _TIMEOUT, start=False)
        # One for each of a screen's `polls`, so that a slow answer does not hold up the other.
        self._pollers = [Poller(self._observer, self._deliver) for _ in range(2)]
        self._notice = ""  # until the next key
        self._redraw_due = False

    def get_default_screen(self) -> RunListScreen:
        return RunListScreen(self._first_list)

    def on_mount(self) -> None:
        self.set_interval(0.5, self._show_trouble)
        if self._first_run:
            self.push_screen(RunScreen(self._first_run))
        self.on_changed()

    def on_unmount(self) -> None:
        for poller in self._pollers:
            poller.close()

    async def on_event(self, event: events.Event) -> None:
        if not isinstance(event, events.Key | events.Paste) or event.is_forwarded:
            await super().on_event(event)
            return
        self._notice, field = "", self.focused or self.screen
        typed = event.text.strip() if isinstance(event, events.Paste) else event.character or ""
        is_text = isinstance(event, events.Paste) or event.is_printable
        if is_text and isinstance(field, FilterInput | RuleDialog):
            field.enter(typed)
        else:
            await super().on_event(event)
        self.on_changed()

    async def action_filter(self) -> None:
        """Go to the run's screen, from wherever the key was pressed, and type a filter there."""
        while not isinstance(self.screen, RunScreen | RunListScreen):
            self.pop_screen()
        if isinstance(self.screen, RunListScreen):
            await self.screen.action_open()
        if isinstance(self.screen, RunScreen):
            self.screen.edit_filter()

    def action_stop_run(self) -> None:
        """Stop the run that the dialog names."""
        if isinstance(self.screen, StopDialog):
            # No daemon: a stop goes through even if the next key quits.
            threading.Thread(target=self._stop, args=(self.screen.run.id,)).start()
            self.pop_screen()

    def action_change_rule(self) -> None:
        """Send the dialog's edits. It stays open until they are made, so a refusal loses none."""
        if isinstance(dialog := self.screen, RuleDialog) and not dialog.is_locked:
            try:
                settings, replaced = dialog.edits()
            except InputError as error:
                dialog.show_refusal(str(error))
                return
            if not replaced:
                self.pop_screen()
                return
            dialog.show_waiting()
            threading.Thread(target=self._change_rule, args=(dialog, settings, replaced)).start()

    def _change_rule(self, dialog: RuleDialog, settings: dict[str, Any], clear: list[str]) -> None:
        def finish(warnings: list[str], refusal: str = "") -> None:
            if self.screen is not dialog:
                self._notice = refusal and f"Rule not changed. {refusal}"
            elif refusal:
                dialog.show_refusal(refusal)
            elif warnings:
                dialog.show_warnings(warnings)
            else:
                self.pop_screen()

        try:
            reply = self._observer.set_rule(dialog.run.id, settings, clear)
            self.call_later(finish, reply.warnings)
        except (StreamdiagError, OSError) as error:
            self.call_later(finish, [], str(error))

    def _stop(self, run: str) -> None:
        try:
            self._observer.ask(Stop(run=run), Ack)
        except (StreamdiagError, OSError) as error:
            self._notice = f"Stop not confirmed. {error}"

    def _deliver(self, poll: Poll, answer: Any) -> None:
        def receive() -> None:
            poll.receive(answer, *poll.arguments)
            self.on_changed()

        self.call_later(receive)

    def _shown(self) -> list[TopScreen]:
        """The screen on top, or under the dialog; none while the app closes."""
        return [screen for screen in self.screen_stack if isinstance(screen, TopScreen)][-1:]

    def on_changed(self) -> None:
        """Ask at once, but draw after the keys and answers that are already waiting."""
        for screen in self._shown():
            for poller, poll in zip(self._pollers, screen.polls(), strict=True):
                poller.follow(poll)
        if not self._redraw_due:
            self._redraw_due = True
            self.call_later(self._redraw)

    def _redraw(self) -> None:
        self._redraw_due = False
        self._show_trouble()
        for screen in self._shown():
            screen.redraw()

    def _show_trouble(self) -> None:
        trouble = self._notice or self._pollers[0].error or self._pollers[1].error
        if (waited := max(poller.waited for poller in self._pollers)) > _LATE:
            trouble = f"no answer from the monitor for {duration(waited)}; figures are old"
        for screen in self._shown():
            screen.show_trouble(trouble)
