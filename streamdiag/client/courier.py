"""The one background thread of a process: it delivers while samplers compute, and at exit."""

import os
import sys
import threading
import time
from pathlib import Path

from streamdiag.client.link import Link, Ticket
from streamdiag.client.writer import Writer
from streamdiag.model.errors import StreamdiagError

_ROUND_SECONDS = 0.1
_BACKLOG_ROUND_SECONDS = 0.005


class _Courier:
    def __init__(self) -> None:
        self._links: dict[tuple[str, Path | None], Link] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def attach(self, ticket: Ticket, writer: Writer) -> Link:
        with self._lock:
            key = ticket.run, ticket.locator.file  # the file decides what its holder may do
            link = self._links.get(key) or self._links.setdefault(key, Link(ticket))
            with link.lock:
                link.writers[writer.token] = writer
            if self._thread is None:
                # Not a daemon: the interpreter waits for it, even where atexit does not run.
                self._thread = threading.Thread(target=self._work, name="streamdiag", daemon=False)
                self._thread.start()
        return link

    def forget_parent(self) -> None:
        """After a fork, the parent still delivers what it holds; the child starts clean."""
        for link in self._links.values():
            for writer in link.writers.values():
                writer.restart()
        self._links, self._lock, self._thread = {}, threading.Lock(), None

    def _work(self) -> None:
        while links := self._active_links():
            if _process_is_ending():
                self._flush_at_exit(links)
                continue
            for link in links:
                link.tend()
                link.seek_monitor()
            backlog = any(link.delivery.backlogged for link in links)
            time.sleep(_BACKLOG_ROUND_SECONDS if backlog else _ROUND_SECONDS)

    def _active_links(self) -> list[Link]:
        with self._lock:
            for key, link in list(self._links.items()):
                with link.lock:
                    writers = link.writers.items()
                    link.writers = {k: w for k, w in writers if w.pending or not w.closed}
                    if not link.writers:
                        link.delivery.close()
                        del self._links[key]
            if not self._links:
                self._thread = None
            return list(self._links.values())

    def _flush_at_exit(self, links: list[Link]) -> None:
        """Chains left open stay open, so that a sampler can rejoin from its checkpoint."""
        for link in links:
            try:
                link.flush([w for w in link.writers.values() if not (w.closed or w.told)])
            except StreamdiagError as error:
                print(f"streamdiag: {error}", file=sys.stderr)
            with link.lock:
                for writer in link.writers.values():
                    writer.restart()
                link.writers.clear()


def _process_is_ending() -> bool:
    """Whether every thread that could still push has ended."""
    me = threading.current_thread()
    return not any(t.is_alive() and not t.daemon and t is not me for t in threading.enumerate())


courier = _Courier()
os.register_at_fork(after_in_child=courier.forget_parent)
