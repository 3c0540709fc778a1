"""Every run in a home: found by name or id, loaded on first use, let go when done with."""

import contextlib

from streamdiag.model.record import MOST_LIVE_RUNS
from streamdiag.model.status import RunOverview
from streamdiag.model.text import listing
from streamdiag.monitor.run import ServedRun
from streamdiag.monitor.settings import Settings
from streamdiag.monitor.status import overview
from streamdiag.monitor.workers import Workers
from streamdiag.store.folder import Label, RunFolder
from streamdiag.store.home import Home
from streamdiag.wire.messages import Refusal, Start

_KEEP_FINISHED = 3.0  # seconds after the last request
_KEEP_FOREIGN = 1.0  # seconds after loading; another host's run changes under us
_KEEP_ABANDONED = 3600.0


class Registry:
    def __init__(self, home: Home, settings: Settings, workers: Workers) -> None:
        self.root = home.private("runs")
        self.loaded: dict[str, ServedRun] = {}
        self._host = home.host
        self._settings, self._workers = settings, workers
        self._labels: dict[str, Label | Refusal] = {}

    def start(self, request: Start) -> ServedRun:
        for run_id, label in self._scan().items():
            if isinstance(label, Label) and label.key == request.key:
                return self.get(run_id, writing=True)
        if sum(run.live for run in self.loaded.values()) >= MOST_LIVE_RUNS:
            raise Refusal(
                "invalid",
                f"This monitor has {MOST_LIVE_RUNS:,} unfinished runs, which is its limit. "
                "Stop some, or use another monitor.",
            )
        folder = RunFolder.create(self.root, request.spec, request.key, self._host)
        return self.get(folder.id, writing=True)

    def get(self, name: str, *, writing: bool) -> ServedRun:
        run = self.loaded.get(name) or self.loaded.get((folder := self.find(name)).id)
        if run is None or (writing and not (run.owned or run.verdict)):
            folder = run.folder if run else folder
            adopt = writing or bool(self._settings.bind) or folder.label().host == self._host
            run = ServedRun(folder, self._workers, self._settings.silent_after, adopt)
            self.loaded[folder.id] = run
        if writing and not (run.owned or run.verdict):
            raise Refusal(
                "busy", f"The monitor on {run.label.host} has this run. Send the request there."
            )
        return run

    def find(self, name: str) -> RunFolder:
        """What is received is only ever compared with the folders that exist."""
        labels = self._scan()
        if name in labels:
            return RunFolder(self.root / name)
        whole = [
            (x.started, run_id, x.name) for run_id, x in labels.items() if isinstance(x, Label)
        ]
        newest_first = sorted(whole, reverse=True)
        for _, run_id, known in newest_first:
            if known == name:
                return RunFolder(self.root / run_id)
        names = list(dict.fromkeys(known for *_, known in newest_first))
        choices = f"The latest are {listing(names)}." if names else "This monitor has none yet."
        raise Refusal("unknown_run", f"There is no run {name!r}. {choices}")

    def overviews(self) -> list[RunOverview]:
        found = [self._overview(run_id, label) for run_id, label in self._scan().items()]
        return sorted(found, key=lambda run: run.started, reverse=True)

    def release_idle(self, now: float) -> None:
        for run in list(self.loaded.values()):
            if run.busy or run.write_error or run.folder.unsynced:
                continue
            if run.verdict or run.live:
                expired = now - run.asked_at > (_KEEP_ABANDONED if run.live else _KEEP_FINISHED)
            else:
                expired = now - run.loaded_at > _KEEP_FOREIGN
            if expired:
                self.save(run)
                self.release(run.folder.id)

    def save(self, run: ServedRun) -> None:
        if run.owned:
            run.folder.save_cache("overview", overview(run))
        if run.live:
            run.figures.save(run.folder, finished=False)

    def release(self, run_id: str) -> None:
        if run := self.loaded.pop(run_id, None):
            run.unload()

    def _overview(self, run_id: str, label: Label | Refusal) -> RunOverview:
        if run := self.loaded.get(run_id):
            return overview(run)
        if isinstance(label, Refusal):
            return RunOverview(id=run_id, name=run_id, state="damaged", reason=str(label))
        saved = RunFolder(self.root / run_id).load_record("overview", RunOverview)
        if saved is None:
            try:
                return overview(self.get(run_id, writing=False))
            except (Refusal, OSError) as error:
                return RunOverview(id=run_id, name=label.name, state="damaged", reason=str(error))
        if saved.state not in ("waiting", "warmup", "sampling") or label.host != self._host:
            return saved
        idle = {"state": "idle", "reason": "Unfinished, and no sampler is connected."}
        return saved.model_copy(update={**idle, "draws_per_second": None, "seconds_left": None})

    def _scan(self) -> dict[str, Label | Refusal]:
        labels: dict[str, Label | Refusal] = {}
        with contextlib.suppress(FileNotFoundError):
            for path in self.root.iterdir():
                if isinstance(known := self._labels.get(path.name), Label):
                    labels[path.name] = known
                elif not path.name.startswith(".") and path.is_dir():
                    try:
                        labels[path.name] = RunFolder(path).label()
                    except Refusal as damage:
                        labels[path.name] = damage
        self._labels = labels
        return labels
