"""A dialog that changes a live run's rule. Like a filter, it takes what is typed at once."""

from typing import Any, ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.screen import ModalScreen

from streamdiag.model.rule import Rule, parse_setting
from streamdiag.model.text import printable
from streamdiag.views.palette import ACCENT, BAD, GOOD, QUIET, WARN
from streamdiag.views.run_text import line
from streamdiag.views.top.panels import Drawing, Panel, fit, wrapped
from streamdiag.views.top.polling import WatchedRun
from streamdiag.views.top.screens import Bindings, key

_FIRST = ("ess", "rhat", "within", "mcse", "quantiles", "ignore", "only", "max_draws", "max_time")
_SETTINGS = (*_FIRST, *(name for name in Rule.model_fields if name not in _FIRST))
_NAME_WIDTH, _MESSAGE_LINES = 17, 4
_LONGEST_TEXT = 100_000
_EXAMPLES = {
    "ess": "4000, or tau=4000, 400",
    "within": "0.01, or beta=0.01, mu=0.1",
    "mcse": "0.02, or tau=0.02",
    "ignore": "y_rep, z*",
    "only": "mu, beta",
}


class RuleDialog(ModalScreen[None], inherit_bindings=False):
    """A line for each setting. Only those that were edited are sent, all in one change."""

    BINDINGS: ClassVar[Bindings] = [
        key("up,shift+tab", "move(-1)"),
        key("down,tab", "move(1)"),
        key("backspace", "erase"),
        key("ctrl+u,delete", "clear"),
        key("enter", "app.change_rule"),
        key("escape", "app.pop_screen"),
    ]

    def __init__(self, run: WatchedRun) -> None:
        super().__init__()
        self.run = run.overview
        self.is_locked = False  # no more edits: the change is on its way, or has been made
        rule = run.status.rule if run.status else Rule()
        self._before = {
            name: rule.text(name) if name in rule.stated() else "" for name in _SETTINGS
        }
        self._texts, self._index = dict(self._before), 0
        self._message: Text | None = None
        self._panel = Panel(self._draw, "rule-editor")
        if not run.status:  # it still takes what is typed, which would otherwise act as keys
            self._show("The rule has not arrived yet. Try again.", WARN, is_locked=True)

    def compose(self) -> ComposeResult:
        yield self._panel

    def edits(self) -> tuple[dict[str, Any], list[str]]:
        """The new settings, and the names of all that are to be replaced."""
        edited = {name: x for name, x in self._texts.items() if x != self._before[name]}
        return {name: parse_setting(name, x) for name, x in edited.items() if x.strip()}, [*edited]

    def enter(self, text: str) -> None:
        """Add typed or pasted text to the chosen setting."""
        self._edit((self._texts[_SETTINGS[self._index]] + printable(text))[:_LONGEST_TEXT])

    def show_waiting(self) -> None:
        self._show("Waiting for the monitor.", QUIET, is_locked=True)

    def show_refusal(self, message: str) -> None:
        self._show(message, f"bold {BAD}", is_locked=False)

    def show_warnings(self, warnings: list[str]) -> None:
        self._show(" ".join(["The rule has changed.", *warnings]), WARN, is_locked=True)

    def action_move(self, rows: int) -> None:
        if not self.is_locked:
            self._index, self._message = (self._index + rows) % len(_SETTINGS), None
            self._panel.redraw()

    def action_erase(self) -> None:
        self._edit(self._texts[_SETTINGS[self._index]][:-1])

    def action_clear(self) -> None:
        self._edit("")

    def _edit(self, text: str) -> None:
        if not self.is_locked:
            self._texts[_SETTINGS[self._index]], self._message = text, None
            self._panel.redraw()

    def _show(self, message: str, style: str, *, is_locked: bool) -> None:
        self._message, self.is_locked = line((message, style)), is_locked
        self._panel.redraw()

    def _draw(self, width: int, height: int) -> Drawing:
        room = max(1, height - _MESSAGE_LINES - 1)
        first = max(0, self._index - room + 1)
        lines = [self._row(name, width) for name in _SETTINGS[first : first + room]]
        message = self._message or line((_explanation(_SETTINGS[self._index]), QUIET))
        keys = "↑↓ choose · type to edit · del default · enter apply · esc cancel"
        return Drawing(
            [*lines, line(), *wrapped(message, width, _MESSAGE_LINES)],
            line((f"rule of {fit(self.run.name, max(1, width - 12))}", "bold")),
            "esc close" if self.is_locked else keys,
        )

    def _row(self, name: str, width: int) -> Text:
        text, is_chosen = self._texts[name], name == _SETTINGS[self._index]
        is_edited, room = text != self._before[name], max(2, width - _NAME_WIDTH - 5)
        shown = printable(text)
        return line(
            ("> " if is_chosen else "  ", f"bold {ACCENT}"),
            (f"{name}{'*' if is_edited else ''}".ljust(_NAME_WIDTH), "bold" if is_chosen else ""),
            (shown if len(shown) <= room else f"…{shown[-room:]}", GOOD if is_edited else ""),
            ("_" if is_chosen and not self.is_locked else "", f"bold {ACCENT}"),
            ("" if text else f"({Rule().text(name) or 'not set'})", QUIET),
        )


def _explanation(setting: str) -> str:
    example = f" For example: {_EXAMPLES[setting]}" if setting in _EXAMPLES else ""
    return f"{Rule.model_fields[setting].description}{example}"
