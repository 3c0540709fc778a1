"""The processes that write the watched files. No others are ever signalled."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Iterator, Sequence

import psutil

from streamdiag.model.errors import InputError


def signal_named(name: str) -> signal.Signals:
    try:
        if name.isdecimal():
            return signal.Signals(int(name))
        return signal.Signals["SIG" + name.upper().removeprefix("SIG")]
    except KeyError, ValueError:
        raise InputError(f"There is no signal {name!r}. Give one such as TERM or INT.") from None


class Samplers:
    """The processes given by --pid, and the command that `watch` launches with its children."""

    def __init__(self, pids: Sequence[int], command: Sequence[str]) -> None:
        # psutil remembers when each began, so a pid that is reused is not taken for a sampler.
        self._given = [_process(pid) for pid in dict.fromkeys(pids)]
        self.command = list(command)
        self.child: subprocess.Popen[bytes] | None = None
        self._members: list[psutil.Process] = []

    def launch(self) -> None:
        try:
            # In its own process group, so that a signal reaches the chains a script starts.
            self.child = subprocess.Popen(self.command, start_new_session=True)
        except OSError as error:
            raise InputError(
                f"Cannot run {self.command[0]!r}: {error.strerror}. Check the command after '--'."
            ) from None

    @property
    def are_given(self) -> bool:
        return bool(self._given or self.command)

    def began(self) -> float:
        """When the first of the given processes started, in seconds since 1970; 0 for none."""
        return min((process.create_time() for process in self._given), default=0)

    def ended(self) -> bool:
        """Whether there were processes, and all have gone."""
        if not (self._given or self.child):
            return False
        return not (any(map(_is_alive, self._given)) or self.command_runs())

    def command_runs(self) -> bool:
        if self.child is None:
            return False
        if self.child.poll() is None or any(map(_is_alive, self._members)):
            return True
        self._members = list(_group(self.child.pid))  # a script may leave its chains running
        return bool(self._members)

    def exit_remark(self) -> str:
        """How the command failed, if it did."""
        code = self.child.poll() if self.child else None
        return f" with exit code {code}" if code else ""

    def send(self, number: int) -> bool:
        """Signal those that still run, and say whether there were any."""
        alive = list(filter(_is_alive, self._given))
        for process in alive:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return self.send_to_command(number) or bool(alive)

    def send_to_command(self, number: int) -> bool:
        if self.child is None or not self.command_runs():
            return False
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, number)
        return True

    def wait(self, seconds: float) -> bool:
        """Give them time to end, and say whether none is left."""
        deadline = time.monotonic() + seconds
        while (self._given or self.child) and not self.ended():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.02)
        return True


def _process(pid: int) -> psutil.Process:
    if pid <= 1 or pid == os.getpid():
        raise InputError(f"--pid {pid} cannot be a sampler. Give the sampler's own process id.")
    try:
        os.kill(pid, 0)
        return psutil.Process(pid)
    except PermissionError:
        raise InputError(
            f"Process {pid} belongs to another user. Run watch as that user."
        ) from None
    except ProcessLookupError, OverflowError, psutil.NoSuchProcess:
        raise InputError(
            f"There is no process {pid}. Check --pid; for a run that has ended, use summary."
        ) from None


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def _group(leader: int) -> Iterator[psutil.Process]:
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getpgid(process.pid) == leader and _is_alive(process):
                yield process
