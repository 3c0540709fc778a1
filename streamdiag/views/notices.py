"""Follows runs from the user's own process, and picks out the events that `notify` sends."""

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, NoReturn, get_args

from streamdiag.client.observer import Observer, Unreachable
from streamdiag.model.errors import InputError, MonitorError
from streamdiag.model.events import Event, LaterEvent, Trouble, VerdictReached, identities
from streamdiag.model.status import RunOverview, RunStatus
from streamdiag.model.text import printable
from streamdiag.model.verdict import Status
from streamdiag.views.run_draws import local_folder
from streamdiag.wire import messages as m

log = logging.getLogger(__name__)

_SENT = ("trouble", "abandoned", "converged", "convergence_lost", "verdict")
_FINISHED = get_args(Status)
_SAMPLING = ("warmup", "sampling")
_UNREADABLE = ("damaged", "newer")

_LEAST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0  # seconds between two listings of all runs
_PAUSE_FACTOR = 100  # the pause is this many times the processor time that a listing took
# A run in one of these states gets a thread while there are fewer than this. Waiting runs get
# fewer, since a job array can have many.
_MOST_THREADS = {"waiting": 8, "warmup": 32, "sampling": 32}


class Notice(NamedTuple):
    """An event, and the run that it is about."""

    run: str
    name: str
    host: str
    event: Event

    @property
    def kind(self) -> str:
        """A verdict's status, a trouble's kind, or else the event's type."""
        if isinstance(self.event, VerdictReached):
            return self.event.verdict.status
        return self.event.kind if isinstance(self.event, Trouble) else self.event.type

    @property
    def title(self) -> str:
        return printable(f"{self.name} on {self.host}: {self.kind.replace('_', ' ')}")

    @property
    def text(self) -> str:
        event = self.event
        lines = event.verdict.lines() if isinstance(event, VerdictReached) else [event.message]
        return "\n".join(map(printable, lines))


Report = Callable[[list[Notice]], None]


class _Outage:
    """Swallows the error of a monitor that is away, and logs its going and its return once each.

    A refusal of the first request is raised, since that is a mistake of the user's.
    """

    def __init__(self) -> None:
        self.is_on = self._has_answered = False

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if isinstance(error, (MonitorError, OSError) if self._has_answered else Unreachable):
            if not self.is_on:
                log.warning("%s Trying again until it answers.", printable(str(error)))
            self.is_on = True
            time.sleep(_LEAST_PAUSE)
            return True
        if self.is_on and not error:
            log.info("The monitor answers again.")
        self.is_on, self._has_answered = False, True
        return False


class _FollowedRun:
    """Reads one run's events, and remembers how far. Only one thread at a time may call it."""

    def __init__(
        self,
        observer: Observer,
        run: RunOverview,
        report: Report,
        is_news: Callable[[Event], bool] = lambda _: True,
    ) -> None:
        """`is_news` picks among the events that the first reading finds."""
        self.run = run
        self.is_over = False
        self.must_rewind = False  # after an outage: a power cut can cost a log its last events
        self.is_named = False  # by the user; if not, its deletion is sent only if it had draws
        self.read_at: tuple[object, ...] | None = None  # its `_listed_state` at the last read
        self._observer, self._report, self._is_news = observer, report, is_news
        self._count = 0
        self._seen: set[str] = set()

    def read(self, *, wait: bool) -> None:
        """Report the new events; with `wait`, the monitor holds the request for a moment."""
        if self.must_rewind:
            self._count, self.must_rewind = 0, False
        try:
            events = self._events(wait)
        except InputError:  # the monitor knows no such run
            self.note_deleted()
            return
        self.is_over = any(isinstance(event, VerdictReached) for event in events)
        news = []
        for event in (event for event in events if event.type in _SENT):
            keys = identities(event) or {f"{event.seq} {event.time}"}
            if self._is_news(event) and not keys <= self._seen:
                news.append(event)
            self._seen |= keys
        self._count, self._is_news = self._count + len(events), lambda _: True
        self._report_events(
            [event for event in news if not (self.is_over and event.type == "converged")]
        )

    def note_deleted(self) -> None:
        if not self.is_over and (self.is_named or self.run.state in (*_SAMPLING, *_FINISHED)):
            message = "The run was deleted before its verdict could be read."
            self._report_events([LaterEvent(type="deleted", time=time.time(), message=message)])
        self.is_over = True

    def _events(self, wait: bool) -> list[Event]:
        request = m.GetEvents(run=self.run.id, since=self._count, wait=wait)
        events = self._observer.ask(request, m.Answer).events or []
        if events and not isinstance(events[-1], VerdictReached):  # a reply holds only so many
            with contextlib.suppress(InputError):
                return [*events, *self._observer.events(self.run.id, since=events[-1].seq + 1)]
        return events

    def _report_events(self, events: list[Event]) -> None:
        if events:
            host = self._host()
            self._report([Notice(self.run.id, self.run.name, host, event) for event in events])

    def _host(self) -> str:
        """Hosts that share a home see each other's runs, and only a run's folder says whose."""
        if folder := local_folder(self._observer, self.run.id):
            with contextlib.suppress(m.Refusal):
                return folder.label().host
        monitor = self._observer.locator.info
        return monitor.host or monitor.address


def follow_run(observer: Observer, run: str, report: Report, *, after: float | None = None) -> None:
    """Report the trouble that still holds, then whatever comes, up to the verdict.

    With a time `after`, the run is the first of this name to start after it.
    """
    if after is not None:
        log.info("Waiting for a new run %s.", printable(run))
    outage, followed = _Outage(), None
    while not followed:
        with outage:
            if after is not None:
                run, after = observer.next_run(run, since=time.time() - after), None
            status = observer.status(run)
            past = list(observer.events(status.id))[: status.event_count]
            outdated = {event.seq for event in past} - _still_true(past, status)
            followed = _FollowedRun(observer, status, report, partial(_is_none_of, outdated))
    log.info("Following run %s (%s).", printable(status.name), status.id)
    followed.is_named = True
    while not followed.is_over:
        with outage:
            followed.read(wait=True)
        followed.must_rewind = outage.is_on


def _is_none_of(numbers: set[int], event: Event) -> bool:
    return event.seq not in numbers


def _still_true(events: Sequence[Event], status: RunStatus) -> set[int]:
    """The `seq` of the verdict, and of the latest event of each trouble that still holds."""
    holding = {"verdict", *(finding.kind for finding in status.findings)}
    for blocker in () if status.verdict else status.blockers:
        holding.add("cannot_judge" if blocker.condition == "monitor" else blocker.condition)
    if next((e.type for e in reversed(events) if e.type.startswith("converge")), "") == "converged":
        holding.add("converged")
    latest = {
        (kind, getattr(event, "chain", None), getattr(event, "parameter", None)): event.seq
        for event in events
        if (kind := getattr(event, "kind", event.type)) in holding
    }
    return set(latest.values())


class AllRuns:
    """Reports what happens in any run from the time `since`, until the process ends.

    A listing finds the runs. Those that are sampling get a thread that awaits their events, since
    with `keep=False` a run is deleted right after its verdict. Any other is read only when its
    line in the listing changes, so the monitor can leave it unloaded.
    """

    def __init__(self, observer: Observer, since: float, report: Report) -> None:
        self._observer, self._since, self._report = observer, since, report
        self._followed: dict[str, _FollowedRun] = {}
        self._over: set[str] = set()
        self._threads: dict[str, threading.Thread] = {}

    def follow(self) -> NoReturn:
        outage, is_first = _Outage(), True
        while True:
            with outage:
                began = time.thread_time()
                runs = self._observer.runs()
                if is_first:
                    self._skip_earlier_events(runs)
                    log.info("Following all runs.")
                    is_first = False
                self._update(runs)
                pause = _PAUSE_FACTOR * (time.thread_time() - began)
                del runs  # a long listing is not kept in memory through the pause
                time.sleep(min(max(pause, _LEAST_PAUSE), _LONGEST_PAUSE))
            if outage.is_on:
                for followed in self._followed.values():
                    followed.must_rewind = True

    def _skip_earlier_events(self, runs: Sequence[RunOverview]) -> None:
        """Of the runs in the first listing, only events after `since` are reported."""
        for run in runs:
            as_of = run.started + run.seconds  # by the monitor's clock, which may be behind ours
            if run.state in _FINISHED and as_of < self._since:
                self._over.add(run.id)
                continue
            is_news = partial(_is_after, min(as_of, self._since))
            followed = _FollowedRun(self._observer, run, self._report, is_news)
            followed.read_at = _listed_state(run) if as_of < self._since else None
            self._followed[run.id] = followed

    def _update(self, runs: Sequence[RunOverview]) -> None:
        self._threads = {i: thread for i, thread in self._threads.items() if thread.is_alive()}
        listed = {run.id for run in runs}
        for run_id in self._followed.keys() - listed - self._threads.keys():
            self._followed.pop(run_id).note_deleted()
        for run in reversed(runs):
            if run.id not in self._over:
                self._follow_or_read(run)

    def _follow_or_read(self, run: RunOverview) -> None:
        """Give the run a thread if one is free, or else read it now if it may have changed."""
        new = _FollowedRun(self._observer, run, self._report)
        followed = self._followed.setdefault(run.id, new)
        followed.run = run
        if run.id in self._threads or run.state in _UNREADABLE:
            return
        if followed.is_over:
            del self._followed[run.id]
            self._over.add(run.id)
        elif len(self._threads) < _MOST_THREADS.get(run.state, 0):
            self._threads[run.id] = threading.Thread(
                target=_read_while_running, args=[followed], daemon=True
            )
            self._threads[run.id].start()
        elif run.state in (*_SAMPLING, *_FINISHED) or followed.read_at != _listed_state(run):
            try:
                followed.read(wait=False)
                followed.read_at = _listed_state(run)
            except Unreachable:
                raise
            except MonitorError as error:  # one run's damage must not hide the others
                log.warning("%s", printable(str(error)))


def _read_while_running(followed: _FollowedRun) -> None:
    with contextlib.suppress(MonitorError, OSError):  # the next listing takes the run up again
        while not followed.is_over and followed.run.state in _MOST_THREADS:
            followed.read(wait=True)
    followed.read_at = None


def _is_after(moment: float, event: Event) -> bool:
    return event.time > moment


def _listed_state(run: RunOverview) -> tuple[object, ...]:
    """The parts of a listing that change when a run has a new event."""
    return run.state, run.bytes_on_disk, run.reason
