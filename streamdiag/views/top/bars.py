"""The header, the footer of keys, and the question before a stop."""

from collections.abc import Sequence

from rich.text import Text

from streamdiag.model.status import RunOverview
from streamdiag.views.top.cells import ACCENT, BAD, GOOD, QUIET, Cell, Lines, fit, line, wrapped
from streamdiag.views.top.view import Key


def header(crumbs: Sequence[str], trouble: str, width: int) -> Text:
    right = line((f" ! {trouble} ", f"bold reverse {BAD}") if trouble else ("● connected ", GOOD))
    right.truncate(width, overflow="ellipsis")
    left = line((" streamdiag", f"bold {ACCENT}"))
    room = (width - right.cell_len - left.cell_len - 1) // max(len(crumbs), 1) - 3
    for crumb in crumbs if room > 3 else ():
        left += line((" / ", QUIET), (fit(crumb, room), "bold"))
    left.truncate(width - right.cell_len, pad=True)
    return left + right


def footer(keys: Sequence[Key], typed: str | None, width: int) -> Text:
    """Where the keys do not fit, those before stop, back, help and quit go; help lists them."""
    shown = [key for key in keys if key.cap]
    prompt = line() if typed is None else line(" filter: ", fit(typed, width // 2), "▏ ")
    while True:
        for gap in ("   ", "  "):
            cells: list[Cell] = []
            for key in shown:
                cells += [gap if cells else " ", (key.cap, f"bold {ACCENT}"), f" {key.label}"]
            text = prompt + line(*cells)
            if text.cell_len <= width or len(shown) < 2:
                return text
        del shown[max(len(shown) - 5, 0)]


def stop_question(run: RunOverview, width: int) -> Lines:
    consequence = "Its samplers are told to stop. The draws are kept, but the run cannot resume."
    return [
        line((f"Stop {fit(run.name, width - 6)}?", f"bold {BAD}")),
        *wrapped(line(consequence), width, 2),
        line(),
        line(
            ("y", f"bold {ACCENT}"), " stop the run   ", ("n", f"bold {ACCENT}"), " keep it running"
        ),
    ]
