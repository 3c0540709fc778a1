"""A run's progress while its sampler works: a bar in a terminal, and lines in a log."""

import contextlib
import threading
import time
from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from streamdiag.client.locator import MonitorArgument
from streamdiag.client.observer import Observer
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.finding import Finding
from streamdiag.model.status import (
    RunStatus,
)
from streamdiag.model.text import (
    listing,
    plural,
    printable,
)
from streamdiag.views.run_text import (
    MOST_CAUSES,
    console,
    finding_text,
    headline,
    is_past_warmup,
    marked_list,
    outside_the_draws,
)

_REDRAW_SECONDS, _LOG_POLL_SECONDS = 0.5, 3.0
_FIRST_LINE_SECONDS, _LONGEST_LINE_SECONDS = 1.0, 300.0


@contextlib.contextmanager
def showing_progress(
    run_id: str, monitor: MonitorArgument = None, *, in_logs: bool = True
) -> Iterator[None]:
    """Draw on standard error while the block runs; into a log, a line at growing intervals."""
    observer, screen = Observer(monitor, timeout=2, start=False), console(stderr=True)
    done = threading.Event()
    interactive = screen.is_terminal or screen.is_jupyter
    live = Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False)

    def draw() -> None:
        pause = _FIRST_LINE_SECONDS
        next_line = time.monotonic() + pause
        logged: set[str] = set()
        while not done.wait(_REDRAW_SECONDS if interactive else min(pause, _LOG_POLL_SECONDS)):
            with contextlib.suppress(StreamdiagError):
                status = observer.status(run_id)
                if done.is_set():
                    return
                if interactive:
                    live.update(progress_view(status), refresh=True)
                    continue
                new = [finding for finding in status.findings if finding.kind not in logged]
                if (new or time.monotonic() >= next_line) and not status.verdict:
                    screen.print(progress_line(status, new), soft_wrap=True)
                    logged |= {finding.kind for finding in new}
                    pause = min(1.5 * pause, _LONGEST_LINE_SECONDS)
                    next_line = time.monotonic() + pause

    with live if interactive else contextlib.nullcontext():
        if interactive or in_logs:
            threading.Thread(target=draw, name="streamdiag progress", daemon=True).start()
        try:
            yield
        finally:
            done.set()


def findings_so_far(run_id: str, monitor: MonitorArgument = None) -> list[str]:
    """A line for each finding; none if the monitor is away."""
    with contextlib.suppress(StreamdiagError):
        status = Observer(monitor, timeout=1, start=False).status(run_id)
        return [printable(str(finding)) for finding in status.findings]
    return []


def progress_view(status: RunStatus) -> RenderableType:
    """For a terminal. The bar shows the forecast, so a run that makes no progress has none."""
    parts: list[RenderableType] = [headline(status, _divergences(status))]
    if status.progressing:
        parts += [ProgressBar(total=1, completed=status.progress, width=60), Text()]
    if status.findings:
        parts.append(marked_list(map(finding_text, status.findings[:MOST_CAUSES])))
    return Group(*parts, *map(Text, _next_reason(status)))


def progress_line(status: RunStatus, new: Sequence[Finding]) -> Text:
    """For a log. A finding is given in full when it is `new`, and then by its kind."""
    old = [finding.kind.replace("_", " ") for finding in status.findings if finding not in new]
    sentences = [*map(str, new), *([f"Findings: {listing(old)}."] if old else [])]
    text = headline(status, _divergences(status))
    return text.append(printable(" ".join([".", *sentences, *_next_reason(status)])))


def _divergences(status: RunStatus) -> str:
    """Those of warm-up until it is over. If a finding counts them, its count is used."""
    is_over = any(map(is_past_warmup, status.chains))
    counts = [c.divergences if is_over else c.warmup_divergences for c in status.chains]
    known = [count for count in counts if count is not None]
    count = next((f.value for f in status.findings if f.kind == "divergences"), None) or sum(known)
    return plural(int(count), "divergence") + ("" if is_over else " in warm-up") if known else ""


def _next_reason(status: RunStatus) -> list[str]:
    """What else blocks the stop. Beside a finding, only a fault outside the draws is given."""
    if status.findings or status.state == "warmup":
        return [printable(blocker.message) for blocker in outside_the_draws(status.blockers)[:1]]
    return [printable(status.reason)]
