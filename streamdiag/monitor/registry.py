"""Every run in a home: found by name or id, loaded on first use, let go when done with.

Workers read and make the folders. A request that needs one meanwhile gets `NotYet`, and is handled
again, in its order, once the work is done.
"""

import contextlib
import resource
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any

from streamdiag.model.record import MOST_LIVE_RUNS
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import RunOverview
from streamdiag.model.text import listing, plural, size
from streamdiag.monitor.run import ServedRun, Service
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.sockets import Listener
from streamdiag.monitor.status import overview, state_of
from streamdiag.monitor.workers import Callback, Workers
from streamdiag.store.folder import RunFolder
from streamdiag.store.home import Home
from streamdiag.store.index import Entry, RunIndex, Scan, unreadable
from streamdiag.wire.messages import Refusal, Start, run_deleted

Retry = Callable[[BaseException | None], object]  # is given the error, if the work failed

_SAVE_SECONDS, _SAVE_INDEX_SECONDS = 5.0, 60.0
_KEEP_UNUSED = 3.0  # seconds after the last request
_KEEP_FOREIGN = 1.0  # seconds after loading; another host's run changes under us
_LISTING_SECONDS = 0.02  # of the socket loop's time
_SPARE_FILES = 64  # for the monitor's own sockets, its workers and observers
_MOST_UNASKED = 32  # runs loaded at a time only to learn whether they are abandoned
_MUCH_SPACE = 5 * 10**9  # bytes
_UNDER_WAY = ("warmup", "sampling", "idle")
_SCAN = "/scan"  # no run has this id


class NotYet(Exception):
    """The request must wait for a worker. Add to `waiting` what is to be called then."""

    def __init__(self, waiting: list[Retry]) -> None:
        self.waiting = waiting


class Registry:
    def __init__(
        self, home: Home, settings: Settings, workers: Workers, listeners: Sequence[Listener]
    ) -> None:
        self.root = home.private("runs")
        self.loaded: dict[str, ServedRun] = {}
        self._host, self._settings, self._workers = home.host, settings, workers
        self._service = Service(workers, listeners, settings.silent_after)
        self._index = RunIndex(self.root, home.host_folder / "runs.jsonl", self._describe)
        self._jobs: dict[str, list[Retry]] = {}  # who waits for each
        # By the key of a start: the run that it copies, and the removals that wait for that.
        self._copying: dict[str, tuple[str, list[Retry]]] = {}
        self._failed_copies: dict[str, BaseException] = {}  # by that key, until its client asks
        self._scanned_from: float | None = None  # when the last finished scan began
        self._saved: dict[str, object] = {}  # how each loaded run stood when it was last saved
        self._save_at: dict[str, float] = {}  # each has its own time, so that they take turns
        self._listed: dict[str, tuple[float, int, RunOverview]] = {}  # when, and at which event
        self._deadlines: dict[str, float] = {}  # when the clock ends a run that is at rest
        self._maybe_abandoned: set[str] = set()  # unfinished runs that no sampler is back at
        self._began = self._index_saved_at = time.monotonic()
        # A live run holds its lock, and has a sampler's socket.
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        self._most_locks = max(1, (files - _SPARE_FILES) // 2) if files > 0 else 1 << 20
        self._scan().append(lambda _: workers.load_kernels())  # which would slow the scan
        workers.open(partial(RunFolder.delete_leftovers, self.root), lambda _: None)

    @property
    def busy(self) -> bool:
        return bool(self._jobs or self._maybe_abandoned) or any(
            run.busy for run in self.loaded.values()
        )

    def is_copying(self, key: str) -> bool:
        return key in self._copying

    def start(
        self, request: Start, since: float, check_space: Callable[[int], None]
    ) -> ServedRun | None:
        """None while a continued run's draws are being copied; ask again after that."""
        if self._scanned_from is None:
            raise NotYet(self._scan())
        if self.is_copying(request.key):
            return None
        if error := self._failed_copies.pop(request.key, None):
            raise error
        if run_id := self._index.by_key.get(request.key):
            return self.get(run_id, writing=False)
        self._check_live_runs()
        if request.continue_from:
            earlier = self.get(self.find(request.continue_from, since), writing=False)
            self._continue(request, earlier, check_space)
            return None
        check_space(0)
        create = partial(
            self._create, request.spec.as_requested(), request.key, self._index.next_order()
        )
        raise NotYet(
            self._job(_start_job(request.key), self._workers.open, create, self._on_loaded)
        )

    def find(self, name: str, since: float) -> str:
        """A run's id, from the folders as they were at `since` or later.

        What is received is only ever compared with the folders that exist.
        """
        if name in self._index.entries:
            return name
        if (self._scanned_from or 0) < since and not self._index.is_complete():
            raise NotYet(self._scan())
        if run_id := self._index.newest(name):
            return run_id
        newest_first = sorted(self._index.entries.values(), key=lambda entry: -entry.order)
        names = list(dict.fromkeys(entry.label.name for entry in newest_first if entry.label))
        choices = f"The latest are {listing(names)}." if names else "This monitor has none yet."
        raise Refusal("unknown_run", f"There is no run {name!r}. {choices}")

    def get(self, run_id: str, *, writing: bool, ending: bool = False) -> ServedRun:
        """`ending` is for a request that must work even when the monitor has no room."""
        if run_id in self._jobs:
            raise NotYet(self._jobs[run_id])
        run = self.loaded.get(run_id)
        if run and (run.owned or run.verdict or not writing):
            return run
        if run and run.locked_out and time.monotonic() - run.loaded_at < _KEEP_FOREIGN:
            raise Refusal(
                "busy", f"The monitor on {run.label.host} has this run. Send the request there."
            )
        label, has_room = self._index.entries[run_id].label, ending or self._make_room()
        if writing and not has_room:
            raise Refusal("busy", "The monitor is at its limit of open files. Raise its ulimit -n.")
        is_ours = bool(label and label.host == self._host)
        load = partial(
            self._load,
            RunFolder(self.root / run_id),
            adopt=has_room and (writing or is_ours or bool(self._settings.bind)),
            # Its samplers would have called by now, and that would have loaded it.
            unheard_since=self._began if is_ours and not writing else None,
            spec=run.spec if run and run.resting and run.journal.is_current() else None,
        )
        done = partial(self._on_loaded, writing=writing)
        waiting = self._job(run_id, self._workers.open, load, done)
        if not waiting:
            waiting.append(partial(self._note_unreadable, run_id))
        raise NotYet(waiting)

    def overviews(self, name: str | None, since: float) -> Callable[[], list[RunOverview]]:
        """A function that any thread may call for the runs as they are now, newest first."""
        if (self._scanned_from or 0) < since:
            raise NotYet(self._scan())
        entries = {i: e for i, e in self._index.entries.items() if name in (None, e.overview.name)}
        shown = self._loaded_overviews(self.loaded.keys() & entries.keys())
        idle = {"state": "idle", "reason": "Unfinished, and no sampler is connected."}
        for run_id, entry in entries.items():
            is_unconfirmed = entry.overview.state in _UNDER_WAY and run_id not in shown
            if is_unconfirmed and entry.label and entry.label.host == self._host:
                self._maybe_abandoned.add(run_id)
                unknown = {"draws_per_second": None, "seconds_left": None}
                shown[run_id] = entry.overview.model_copy(update=idle | unknown)
        return lambda: [
            shown.get(run_id) or entries[run_id].overview
            for run_id in sorted(entries, key=lambda run_id: -entries[run_id].order)
        ]

    def space_notice(self) -> str | None:
        """A line for the user who starts a run, once the stored ones take much space."""
        entries = self._index.entries
        unsaved = (
            run.bytes_on_disk - entries[run_id].overview.bytes_on_disk
            for run_id, run in self.loaded.items()
        )
        if (total := self._index.bytes_on_disk + sum(unsaved)) <= _MUCH_SPACE:
            return None
        return (
            f"{plural(len(entries), 'run')} in {self.root} take {size(total)}. "
            "`streamdiag status` lists them, and `streamdiag rm` deletes those that you name."
        )

    def remove(self, run_id: str, *, force: bool, done: Retry) -> None:
        """Delete a run. A damaged one can always go, and with `force` any that is not another's."""
        if run_id in self._jobs:
            raise NotYet(self._jobs[run_id])
        for earlier, waiting_for_copy in self._copying.values():
            if earlier == run_id:
                raise NotYet(waiting_for_copy)
        is_damaged = self._index.entries[run_id].overview.state == "damaged"
        run = self.loaded.get(run_id) if force or is_damaged else self.get(run_id, writing=False)
        if run and not (force or run.verdict or run.abandoned or run.may_never_end):
            raise Refusal(
                "invalid",
                f"Run {run.spec.name!r} has no verdict yet. Stop it first, or use `rm --force`.",
            )
        if run:
            run.end("stopped")
            run.announce()
        self._unload(run_id)
        discard = RunFolder(self.root / run_id).discard

        def on_discarded(delete: Callable[[], None]) -> None:
            self.forget(run_id)
            self._workers.open(delete, lambda job: done(job.exception()))

        waiting = self._job(run_id, self._workers.save, discard, on_discarded)
        waiting.append(lambda error: error and done(error))

    def forget(self, run_id: str) -> None:
        """Its folder has gone."""
        self._unload(run_id)
        self._index.put(run_id, None)

    def tick(self, now: float) -> None:
        """Act on the passing of time."""
        for run_id, run in list(self.loaded.items()):
            if is_due := now >= self._save_at.get(run_id, 0.0):
                self._save_at[run_id] = now + _SAVE_SECONDS
            if is_due and not run.folder.path.exists():
                self.forget(run_id)
                continue
            run.tick(now)
            if run.may_rest(now):
                self._rest(run)
            elif self._may_unload(run, now):
                self._save(run)
                self._unload(run_id)
            elif is_due or run.samplers.changed:
                self._save(run)
        for run_id in [run_id for run_id, at in self._deadlines.items() if now >= at]:
            del self._deadlines[run_id]
            self._load_unasked(run_id, writing=True)  # to end it
        if self._maybe_abandoned:
            unheard = sum(run.live and not run.samplers.seen for run in self.loaded.values())
            for _ in range(
                min(len(self._maybe_abandoned), _MOST_UNASKED - unheard - len(self._jobs))
            ):
                self._load_unasked(self._maybe_abandoned.pop(), writing=False)
        if now - self._index_saved_at >= _SAVE_INDEX_SECONDS:
            self._save_index()

    def close(self) -> None:
        for run in self.loaded.values():
            run.sync_at_exit()
            self._save(run)
        self._save_index()
        self._workers.finish_saving()

    def _job[T](
        self,
        key: str,
        submit: Callable[[Callable[[], T], Callback[T]], None],
        work: Callable[[], T],
        apply: Callable[[T], None],
    ) -> list[Retry]:
        """Start this work unless it is under way, and return the list of those who wait for it."""

        def done(outcome: Future[T]) -> None:
            waiting = self._jobs.pop(key)
            if not (error := outcome.exception()):
                apply(outcome.result())
            for retry in waiting:
                retry(error)

        if key not in self._jobs:
            self._jobs[key] = []
            submit(work, done)
        return self._jobs[key]

    def _scan(self) -> list[Retry]:
        if _SCAN in self._jobs:
            return self._jobs[_SCAN]
        began = time.monotonic()

        def apply(scan: Scan) -> None:
            self._index.apply(scan)
            self._scanned_from = began
            for run_id in self.loaded.keys() - self._index.entries.keys():
                self._unload(run_id)

        work = partial(self._index.scan, dict(self._index.entries), list(self.loaded))
        return self._job(_SCAN, self._workers.save, work, apply)  # after the saves so far

    def _loaded_overviews(self, ids: set[str]) -> dict[str, RunOverview]:
        """Of very many, the stalest are brought up to date, and any that has had an event."""
        began, listed = time.thread_time(), self._listed
        for run_id in sorted(ids, key=lambda run_id: listed.get(run_id, (0.0,))[0]):
            events = len((run := self.loaded[run_id]).journal.events)
            is_changed = run_id not in listed or listed[run_id][1] != events
            if is_changed or time.thread_time() - began < _LISTING_SECONDS:
                listed[run_id] = time.monotonic(), events, overview(run)
        return {run_id: listed[run_id][2] for run_id in ids}

    def _describe(self, folder: RunFolder) -> RunOverview:
        return overview(ServedRun(folder, self._service, adopt=False))

    def _load(self, folder: RunFolder, **options: Any) -> ServedRun:
        if not folder.path.exists():
            raise run_deleted(folder.id)
        return ServedRun(folder, self._service, **options)

    def _create(self, spec: RunSpec, key: str, order: float) -> ServedRun:
        folder = RunFolder.create(self.root, spec, key, self._host, order)
        return ServedRun(folder, self._service, adopt=True, spec=spec)

    def _continue(
        self, request: Start, earlier: ServedRun, check_space: Callable[[int], None]
    ) -> None:
        """Begin to make a run from a copy of an earlier one's draws."""
        is_over = earlier.decided or earlier.ending or not earlier.has_unfinished_chain
        if state_of(earlier) in ("warmup", "sampling") and not is_over:
            raise Refusal(
                "invalid",
                f"Run {earlier.spec.name!r} is still being sampled. Change its rule with "
                f"`streamdiag set {earlier.folder.id}`, or stop it and then go on from it.",
            )
        key, held, order = request.key, earlier.states.common, self._index.next_order()
        check_space(held * earlier.spec.chains * earlier.files.row_bytes)

        def create() -> ServedRun:
            spec = request.spec.as_requested().continuing(earlier.spec, earlier.folder.id, held)
            return self._create(spec, key, order)

        def done(error: BaseException | None) -> None:
            if error:
                self._failed_copies[key] = error
            for retry in self._copying.pop(key)[1]:
                retry(None)

        self._job(_start_job(key), self._workers.sync, create, self._on_loaded).append(done)
        self._copying[key] = earlier.folder.id, []

    def _on_loaded(self, run: ServedRun, *, writing: bool = False) -> None:
        self._unload(run.folder.id)
        self.loaded[run.folder.id] = run
        self._deadlines.pop(run.folder.id, None)
        run.asked_at = run.loaded_at = time.monotonic()
        if not writing and run.was_at_rest():
            self._rest(run)
        elif run.folder.id not in self._index.entries:
            self._save(run)

    def _note_unreadable(self, run_id: str, error: BaseException | None) -> None:
        if isinstance(error, Refusal) and error.code == "unknown_run":
            self.forget(run_id)
        elif isinstance(error, Refusal) and (entry := self._index.entries.get(run_id)):
            self._index.put(run_id, unreadable(run_id, entry.label, error, entry))

    def _load_unasked(self, run_id: str, *, writing: bool) -> None:
        if run_id in self._index.entries:
            with contextlib.suppress(NotYet, Refusal):
                self.get(run_id, writing=writing, ending=writing)

    def _check_live_runs(self) -> None:
        """Refuse another run if as many as the limit have samplers."""
        if len(self.loaded) < (most := min(MOST_LIVE_RUNS, self._most_locks)):
            return
        runs = [run for run in self.loaded.values() if run.live and run.samplers.heard]
        if len(runs) < most:
            return
        for run in runs:
            run.samplers.tell(run.orders())  # which shows who has gone
        if sum(bool(run.samplers.heard) for run in runs) >= most:
            message = (
                f"This monitor has {most:,} runs with samplers, which is its limit. "
                "Stop some, or use another monitor."
            )
            if most < MOST_LIVE_RUNS:
                message += " Its limit of open files sets that: see ulimit -n."
            raise Refusal("invalid", message)

    def _make_room(self) -> bool:
        """Whether another run's lock can be held. Runs whose samplers have gone give way."""
        if len(self.loaded) + len(self._jobs) < self._most_locks:
            return True
        live = [run for run in self.loaded.values() if run.live]
        excess = len(live) + len(self._jobs) + 1 - self._most_locks
        for run in sorted(live, key=lambda run: run.asked_at):
            if excess > 0 and run.give_way():
                self._rest(run)
                excess -= 1
        return excess <= 0

    def _rest(self, run: ServedRun) -> None:
        run.rest()
        self._save(run)
        if (deadline := run.deadline) is not None:
            self._deadlines[run.folder.id] = deadline

    def _may_unload(self, run: ServedRun, now: float) -> bool:
        if run.busy or run.live or run.write_error or (run.verdict and run.folder.unsynced):
            return False
        if run.verdict or (run.resting and run.journal.is_current()):
            return now - run.asked_at > _KEEP_UNUSED
        return run.resting or now - run.loaded_at > _KEEP_FOREIGN

    def _save(self, run: ServedRun) -> None:
        """Save what lists the run and what a restart needs, if the run has changed."""
        run_id, events = run.folder.id, len(run.journal.events)
        snapshot = run.bytes_on_disk, events, run.figures.draws, run.resting, run.samplers.seen
        if self._saved.get(run_id) == snapshot and not run.samplers.changed:
            return
        self._saved[run_id], samplers = snapshot, run.samplers.saved()
        entry = Entry(label=run.label, overview=overview(run))
        before = self._index.entries.get(run_id)
        if before and not run.owned and _main_facts(before.overview) == _main_facts(entry.overview):
            return
        self._index.put(run_id, entry)
        if run.owned or run.verdict or run.resting:
            self._workers.save(partial(run.folder.save_cache, "overview", entry.overview))
        if run.live:
            self._workers.save(partial(run.folder.save_cache, "samplers", samplers))
        if run.live and run.changing is None:  # or these figures would outlast their rule
            self._workers.save(partial(run.figures.save, run.folder, finished=False))

    def _save_index(self) -> None:
        self._index_saved_at = time.monotonic()
        if self._index.unsaved:
            self._index.unsaved = False
            self._workers.save(partial(self._index.save, list(self._index.entries.values())))

    def _unload(self, run_id: str) -> None:
        for known in (self._saved, self._save_at, self._listed):
            known.pop(run_id, None)
        if run := self.loaded.pop(run_id, None):
            run.unload()


def _start_job(key: str) -> str:
    return f"/{key}/"  # no run has this id


def _main_facts(run: RunOverview) -> tuple[object, ...]:
    return run.state, run.draws, run.bytes_on_disk, run.reason
