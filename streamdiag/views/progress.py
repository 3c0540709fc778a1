"""Live progress of a run, for a program that waits on it."""

import contextlib
import threading
from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.status import RunStatus
from streamdiag.model.text import printable
from streamdiag.views.status import console, headline

_REDRAW_SECONDS = 0.5
_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 1.0, 300.0


@contextlib.contextmanager
def showing_progress(run_id: str, monitor: MonitorArgument = None) -> Iterator[None]:
    """Draw on standard error while the block runs; into a log, a line at growing intervals."""
    observer, screen = Observer(monitor, timeout=2, start=False), console(stderr=True)
    done = threading.Event()
    interactive = screen.is_terminal or screen.is_jupyter
    live = Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False)

    def draw() -> None:
        pause = _REDRAW_SECONDS if interactive else _FIRST_LINE_SECONDS
        while not done.wait(pause):
            with contextlib.suppress(StreamdiagError):
                status = observer.status(run_id)
                if done.is_set():
                    return
                if interactive:
                    live.update(_view(status), refresh=True)
                else:
                    screen.print(headline(status).append(f". {_reason(status)}"), soft_wrap=True)
                    pause = min(1.5 * pause, _LONGEST_LINE_SECONDS)

    with live if interactive else contextlib.nullcontext():
        threading.Thread(target=draw, name="streamdiag progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def _view(status: RunStatus) -> RenderableType:
    bar = ProgressBar(total=1, completed=status.progress, width=60)
    return Group(headline(status), bar, Text(), Text(_reason(status)))


def _reason(status: RunStatus) -> str:
    if status.state == "warmup":
        return f"Warming up: {min(chain.warmup for chain in status.chains):,} draws a chain."
    return printable(status.reason)
