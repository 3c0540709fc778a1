"""The one background thread of a process, which owns the sockets, the clock and each `Delivery`.

Signals are handled in the main thread only, so Ctrl-C never lands in this one. Other threads
reach it through queues whose `put` and `get` are single steps.
"""

import _thread
import atexit
import contextlib
import multiprocessing
import os
import secrets
import shlex
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import Any, cast

import zmq
import zmq.utils.garbage  # its exit hook frees what is being sent, so it must be registered first
from pydantic import ValidationError

from streamdiag.client.buffer import ChainBuffer, RunRef, live_buffers
from streamdiag.client.delivery import Delivery
from streamdiag.client.locator import MonitorArgument, Socket, Stopwatch
from streamdiag.client.observer import Observer
from streamdiag.model.errors import InputError, MonitorError, StreamdiagError, UndeliveredError
from streamdiag.model.text import printable
from streamdiag.store.outbox import saved_batches
from streamdiag.wire import messages as m

SEND_SECONDS = 0.25  # before a partial batch is sent
_POLL_MILLISECONDS = 50
_YIELD_SECONDS = 0.02  # the longest that `push` waits for this thread
_BEHIND_BYTES = 8 << 20  # unless this much is waiting, as when the disk is slow
_CLOSE_SECONDS = 20.0  # without progress
_CLOSE_AGAIN_SECONDS = 1.0  # once that long a wait has failed, or was interrupted
_TERMINATE_SECONDS = 5.0
_Key = tuple[str, Path | None]  # a run's id, and the file that decides what its holder may do
_READABLE = int(zmq.POLLIN)  # an enum's & is slow


class _Connection:
    """A run's `Delivery`, with its socket."""

    def __init__(self, run: RunRef) -> None:
        self.run, self.delivery = run, Delivery(run.id)
        self.socket: Socket | None = None
        self.gave_up_at = -1  # the delivery's progress when a wait last failed
        self._shared: object = None
        self._address: str | None = None
        self._identity = secrets.token_hex(16).encode()  # lets the monitor tell if we are there

    def receive(self, now: float) -> None:
        """Take the replies that have come."""
        while self.socket and cast(int, self.socket.get(zmq.EVENTS)) & _READABLE:
            with contextlib.suppress(MonitorError):  # it then counts as lost
                reply = m.decode_reply(self.socket.recv())
                if isinstance(reply, m.Ack):
                    self.run.obey(reply)
                elif isinstance(reply, m.Failure) and reply.code == "unknown_run":
                    self.run.stop = True
                self.share_orders()
                self.delivery.receive(reply, now)

    def share_orders(self, *, even_unchanged: bool = False) -> None:
        """Buffers that were unpickled, or opened anew, each have their own `RunRef`."""
        run = self.run
        orders = run.stop, run.limit, run.revision, run.notice, time.time() > run.deadline
        if even_unchanged or orders != self._shared:
            self._shared = orders
            for buffer in self.delivery.buffers.values():
                if buffer.run is not run:
                    buffer.run.adopt(run)
                buffer.recheck()

    def send(self, now: float) -> None:
        """Send what is due, without waiting."""
        if self.delivery.expired(now):
            self.close()
        if self.socket and self._address != self.run.locator.info.address:
            self.close()
            self.delivery.begin_again(now)
        for frames in self.delivery.outgoing(now):
            with contextlib.suppress(zmq.ZMQError):  # it then counts as lost
                if self.socket is None:
                    self.socket = self.run.locator.socket()
                    self.socket.routing_id = self._identity
                    self._address = self.run.locator.info.address
                    self.socket.connect(self._address)
                self.socket.send_multipart(frames, zmq.NOBLOCK, copy=False)

    def close(self) -> None:
        """Drop the socket and whatever it has queued."""
        if self.socket:
            self.socket.close()
        self.socket = None

    def save(self, buffers: Sequence[ChainBuffer]) -> None:
        """Leave the unsent draws on disk, and raise the error that says where."""
        self.gave_up_at = self.delivery.progress
        for buffer in buffers:
            if buffer.closed:
                buffer.undeliverable = True
        outbox, cause = self.delivery.outbox, self.delivery.obstacle.rstrip(".")
        try:
            folder = outbox.save()
        except OSError as error:
            first = outbox.in_memory[0].header.start if outbox.in_memory else None
            draws = "some draws" if first is None else f"draws from {first} on"
            raise UndeliveredError(
                f"{buffers[0].label}: {draws} are lost: {cause}, and they cannot be kept on disk "
                f"({error.strerror})."
            ) from None
        command = ["streamdiag", "deliver", str(folder)]
        if self.run.locator.file:
            command += ["--monitor", str(self.run.locator.file)]
        losses = "".join(f" {buffer.loss}" for buffer in buffers if buffer.loss)
        raise UndeliveredError(
            f"Some draws are not delivered: {cause}.{losses} The unsent draws are kept in "
            f"{folder}. Once the monitor is back, run: {shlex.join(command)}"
        )


class _Sender:
    """Its thread runs only while there is a run to send to or to hear from."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start with nothing, as a forked child must."""
        self._connections: dict[_Key, _Connection] = {}
        self._calls: SimpleQueue[tuple[Callable[[], Any], SimpleQueue[Any]]] = SimpleQueue()
        self._running = threading.Lock()  # held by the thread, and by no other
        self._wake_pipe: tuple[int, int] | None = None
        self._yield_at = self._take_at = 0.0

    def notify(self, buffer: ChainBuffer, urgent: bool) -> None:
        """Hear of a buffer's draws. A busy sampler holds the GIL, so now and then it must yield."""
        if not buffer.registered:
            buffer.run.locator.check_reachable()
            guard_worker()
            self._call(partial(self._take, [buffer]), timeout=0)
        if urgent or time.monotonic() > self._yield_at:
            self._yield_at = time.monotonic() + SEND_SECONDS
            behind = buffer.waiting_bytes > _BEHIND_BYTES
            self._call(partial(self._take, [buffer]), None if behind else _YIELD_SECONDS)

    def flush(self, buffers: Sequence[ChainBuffer], patience: float | None = None) -> None:
        """Return once the monitor has stored all that these buffers, of one run, were given."""
        buffers = [buffer for buffer in buffers if not buffer.undeliverable]
        if waiting := [buffer for buffer in buffers if buffer.pending]:
            waiting[0].run.locator.check_reachable()
            connection = self._call(partial(self._take, waiting))
            wanted = [(buffer, buffer.batched) for buffer in waiting]
            stalled, progress = Stopwatch(), connection.delivery.progress
            while wanted := [(buffer, n) for buffer, n in wanted if buffer.settled < n]:
                if progress != connection.delivery.progress:
                    stalled, progress = Stopwatch(), connection.delivery.progress
                waited, failed_before = stalled.seconds, connection.gave_up_at == progress
                if waited > (_CLOSE_AGAIN_SECONDS if failed_before else patience or _CLOSE_SECONDS):
                    self._call(partial(connection.save, waiting))
                time.sleep(min(0.02, 0.0002 + waited / 10))
        for buffer in buffers:
            if error := buffer.error():
                raise error

    def flush_all(self, patience: float | None = None) -> None:
        """Before the process ends. Open chains stay open, so that a sampler can rejoin them."""
        runs: dict[_Key, list[ChainBuffer]] = {}
        for buffer in live_buffers():
            if not buffer.error_shown:
                runs.setdefault(_key(buffer.run), []).append(buffer)
        for buffers in runs.values():
            try:
                self.flush(buffers, patience)
            except StreamdiagError as error:
                print(f"streamdiag: {error}", file=sys.stderr, flush=True)

    def finish(self) -> None:
        """At exit. Ctrl-C shortens the wait, after which the draws are left on disk."""
        error = fatal_error()
        for patience in (None, _CLOSE_AGAIN_SECONDS, _CLOSE_AGAIN_SECONDS):
            with contextlib.suppress(KeyboardInterrupt):
                for buffer in live_buffers() if isinstance(error, Exception) else ():
                    if buffer.used and not (buffer.run.stop or buffer.copied):
                        buffer.report(error=error_text(error))
                self.flush_all(patience)
                if self._connections:  # no socket may be in use while the interpreter shuts down
                    self._call(self._forget_all)
                return

    def _call(self, action: Callable[[], Any], timeout: float | None = None) -> Any:
        """Have the thread do this and then send. Gives None if `timeout` passes first."""
        answer: SimpleQueue[Any] = SimpleQueue()
        self._calls.put((action, answer))
        while True:
            if not self._running.locked():
                _thread.start_new_thread(self._work, ())  # Thread.start is not safe to interrupt
            elif self._wake_pipe:
                with contextlib.suppress(BlockingIOError):
                    os.write(self._wake_pipe[1], b"\0")
            try:
                result = answer.get(timeout=1 if timeout is None else timeout)
            except Empty:
                if timeout is None:
                    continue
                return None
            if isinstance(result, Exception):
                raise result
            return result

    def _work(self) -> None:
        while not self._calls.empty() and self._running.acquire(blocking=False):
            try:
                self._wake_pipe = self._wake_pipe or _pipe()
                while self._connections or not self._calls.empty():
                    self._poll_and_send(self._wake_pipe[0])
            finally:
                self._running.release()

    def _poll_and_send(self, wake: int) -> None:
        """Wait a moment for a reply or a call, deal with all that is due, and send."""
        sockets = [(c.socket, _READABLE) for c in self._connections.values() if c.socket]
        timeout = _POLL_MILLISECONDS if self._calls.empty() else 0
        ready: dict[Any, int] = dict(zmq.zmq_poll([(wake, _READABLE), *sockets], timeout))
        if wake in ready:
            os.read(wake, 4096)
        now = time.monotonic()
        if periodic := now >= self._take_at:
            self._take_at = now + SEND_SECONDS
        for connection in self._connections.values():
            connection.share_orders(even_unchanged=periodic)
            if connection.socket in ready:
                connection.receive(now)
            if periodic:
                connection.delivery.take_all()
        answers = self._run_calls()
        try:
            for key, connection in list(self._connections.items()):
                if connection.delivery.buffers:
                    connection.send(now)
                else:
                    self._connections.pop(key).close()
        finally:
            for answer, result in answers:
                answer.put(result)
        if periodic:
            self._find_monitors()

    def _run_calls(self) -> list[tuple[SimpleQueue[Any], Any]]:
        """An error goes to its caller at once. Results are returned, to be given after sending."""
        answers = []
        for _ in range(self._calls.qsize()):
            action, answer = self._calls.get()
            try:
                answers.append((answer, action()))
            except Exception as error:
                answer.put(error)
        return answers

    def _find_monitors(self) -> None:
        """Look once for each monitor that does not answer, however many runs it has."""
        silent = [c.run.locator for c in self._connections.values() if c.delivery.unanswered]
        for locator in silent:
            locator.refresh()
        for locator in {(each.file, each.info.address): each for each in reversed(silent)}.values():
            with contextlib.suppress(OSError, StreamdiagError):
                locator.revive()

    def _take(self, buffers: Sequence[ChainBuffer]) -> _Connection:
        if (key := _key(buffers[0].run)) not in self._connections:
            self._connections[key] = _Connection(buffers[0].run)
        for buffer in buffers:
            self._connections[key].delivery.take(buffer)
        return self._connections[key]

    def _forget_all(self) -> None:
        while self._connections:
            _, connection = self._connections.popitem()
            connection.close()
            for buffer in connection.delivery.buffers.values():
                if buffer.pending:
                    buffer.undeliverable = True


def fatal_error() -> BaseException | None:
    """At exit, the exception that ends this program. At a prompt, none does."""
    return None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)


def error_text(error: object) -> str:
    """An exception or a message, on one line that the monitor accepts."""
    if isinstance(error, BaseException):
        error = "".join(traceback.format_exception_only(error))
    return printable(" ".join(str(error).split()))[: m.LONGEST_ERROR] or "no cause was given"


def _key(run: RunRef) -> _Key:
    return run.id, run.locator.file


def _pipe() -> tuple[int, int]:
    read, write = os.pipe()
    os.set_blocking(write, False)
    return read, write


sender = _Sender()
atexit.register(sender.finish)
os.register_at_fork(after_in_child=sender.reset)


def guard_worker() -> None:
    """Deliver as a `multiprocessing` worker ends: it skips `atexit`, and a pool terminates it."""
    if multiprocessing.parent_process():
        _guard(os.getpid(), threading.current_thread() is threading.main_thread())


@cache
def _guard(pid: int, in_main_thread: bool) -> None:
    from multiprocessing.util import Finalize  # a worker has loaded it already

    Finalize(None, sender.finish, exitpriority=0)
    if not in_main_thread:  # which alone may set a handler
        return
    previous, handled = signal.getsignal(signal.SIGTERM), threading.Event()

    def on_terminate(number: int, frame: Any) -> None:
        handled.set()
        sender.flush_all(_TERMINATE_SECONDS)
        if callable(previous):
            previous(number, frame)
        else:
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)

    def watch(signals: int) -> None:
        """A handler cannot run while the main thread is in compiled code, so end without it."""
        while os.read(signals, 1)[0] != signal.SIGTERM or handled.wait(0.5):
            pass
        if signal.getsignal(signal.SIGTERM) is on_terminate:
            sender.flush_all(_TERMINATE_SECONDS)
            os._exit(128 + signal.SIGTERM)

    if previous not in (signal.SIG_IGN, None):
        signal.signal(signal.SIGTERM, on_terminate)
    if previous == signal.SIG_DFL:
        read, write = _pipe()
        if (taken := signal.set_wakeup_fd(write, warn_on_full_buffer=False)) != -1:
            signal.set_wakeup_fd(taken)  # an event loop's
            return
        os.register_at_fork(after_in_child=partial(signal.set_wakeup_fd, -1))
        _thread.start_new_thread(watch, (read,))


def deliver(folder: Path, monitor: MonitorArgument = None) -> int:
    """Send the draws that a sampler left on disk, delete their files, and return their count."""
    if not (files := list(folder.glob("*.batches"))):
        raise InputError(f"{folder} has no unsent draws. Give the folder that close() named.")
    observer, draws = Observer(monitor), 0
    try:
        for header, payload in saved_batches(folder):
            observer.exchange(header, m.Ack, payload=payload)
            draws += header.chains * header.rows
    except ValidationError:
        raise InputError(f"The files in {folder} are damaged; they are left as they are.") from None
    if len(files) == len(list(folder.iterdir())):
        shutil.rmtree(folder)
    return draws
