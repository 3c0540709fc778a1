"""A run's event log, `events.jsonl`. It is also the record of closed chains and of the verdict."""

import logging
import threading
import time
from collections.abc import Iterable

from pydantic import ValidationError

from streamdiag.model.events import Event, VerdictReached, event_reader, identity
from streamdiag.model.verdict import Verdict
from streamdiag.store.folder import RunFolder, sync, write_at

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, folder: RunFolder) -> None:
        self._path = folder.path / "events.jsonl"
        content = self._path.read_bytes() if self._path.exists() else b""
        self._size = content.rfind(b"\n") + 1  # what follows was cut short by a crash
        try:
            lines = content[: self._size].splitlines()
            self.events: list[Event] = [event_reader().validate_json(line) for line in lines]
        except ValidationError:
            raise folder.damage("events.jsonl has a line that is no event") from None
        self._known = set(map(identity, self.events))
        self._written = len(self.events)
        self._lock = threading.Lock()

    @property
    def verdict(self) -> Verdict | None:
        verdicts = (event.verdict for event in self.events if isinstance(event, VerdictReached))
        return next(verdicts, None)

    @property
    def behind(self) -> bool:
        """Whether a full disk has kept events from the file."""
        return self._written < len(self.events)

    def add(self, events: Iterable[Event], *, durable: bool = False) -> None:
        """Log and publish the events that are new. A rebuilt run raises its old ones again."""
        with self._lock:
            published = list(self.events)
            for event in events:
                if (key := identity(event)) not in self._known:
                    self._known.add(key)
                    stamp = {"seq": len(published), "time": time.time()}
                    published.append(event.model_copy(update=stamp))
                    log.info("%s: %s", self._path.parent.name, event.message)
            lines = "".join(event.model_dump_json() + "\n" for event in published[self._written :])
            try:
                if data := lines.encode():
                    write_at(self._path, self._size, data)
                    self._size, self._written = self._size + len(data), len(published)
                if durable:
                    sync(self._path)
            except OSError as error:
                log.debug("Cannot write %s yet: %s", self._path, error)
            self.events = published
