"""Sends notices to services and commands.

Each destination has its own thread and queue, so one that fails holds up nothing else.
"""

import json
import math
import re
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol
from urllib.parse import unquote

from streamdiag.model.errors import InputError, needing
from streamdiag.model.events import LaterEvent
from streamdiag.model.text import date, duration, plural, printable
from streamdiag.views.notices import Notice, log

_FIRST_RETRY, _LONGEST_RETRY = 1.0, 300.0
_TRIES_IN_ORDER = 5  # then later messages go first, in case the service refuses only this one
_COMMAND_TRIES = 3
_MOST_LINES = 10  # events spelt out in one message

# These show text as it is. Any other service may be a chat that acts on marks in it.
_VERBATIM = ("NotifyEmail", "NotifyJSON", "NotifyXML", "NotifyForm")
# These draw Markdown even in what Apprise sends them as plain text.
_ALWAYS_MARKDOWN = ("NotifyDiscord", "NotifyGuilded", "NotifyMattermost", "NotifyZulip")
_MARKDOWN_MARKS = re.compile(r"[\\`*_~|\[\]]")
_MENTION_OR_LINK = re.compile(r"[@<](?=\S)|\](?=\()")


class Destination(Protocol):
    label: str  # holds no secret
    most_tries: float
    merges: bool  # whether one message can carry a run's events of one kind

    def send(self, notices: Sequence[Notice]) -> str | None:
        """Try once, and return the cause of a failure."""


class Service:
    """A mail account, a chat or a web hook, given by one of Apprise's URLs."""

    most_tries = math.inf
    merges = True

    def __init__(self, url: str, place: str) -> None:
        """`place` says where the URL was given, since no message may quote it."""
        with needing("notify"):
            from apprise import Apprise, AppriseAsset

        asset = AppriseAsset(app_id="streamdiag", app_desc="streamdiag", async_mode=False)
        if (service := Apprise.instantiate(url, asset=asset)) is None:
            scheme = re.match(r"[A-Za-z][A-Za-z0-9]{0,19}://", url)
            raise InputError(
                f"{place}{f' ({scheme[0]}...)' if scheme else ''} names no service that Apprise "
                "knows, or lacks a part. Give one such as ntfys://TOPIC, "
                "mailtos://USER:PASSWORD@HOST or jsons://HOST/PATH."
            )
        self.label = f"{service.service_name} ({place})"
        self._apprise, plugin = Apprise(service, asset=asset), type(service).__name__
        self._is_verbatim = plugin in _VERBATIM
        self._needs_escapes = (
            plugin in _ALWAYS_MARKDOWN and service.resolve_format("text") == "text"
        )
        parts = re.findall(r"[^/:@?&=,]{4,}", url.partition("://")[2])
        self._secrets = sorted({*parts, *map(unquote, parts)}, key=len, reverse=True)

    def send(self, notices: Sequence[Notice]) -> str | None:
        first, lines = notices[0], [notice.text for notice in notices[:_MOST_LINES]]
        if (more := len(notices) - len(lines)) > 0:
            lines.append(f"And {more:,} more of this kind.")
        about = f"Run {first.name} ({first.run}) on {first.host}, " if first.run else ""
        lines += ["", printable(f"{about}{date(first.event.time)}.")]
        title, body = self._escaped(first.title), self._escaped("\n".join(lines))
        with self._apprise.notify(body, title, _severity(first), body_format="text") as result:
            causes = [entry.message for entry in result.logs()]
            return None if result else self._without_secrets(causes[0] if causes else "no answer")

    def _escaped(self, text: str) -> str:
        """Apprise escapes HTML and Markdown, but leaves mentions. A zero-width space ends those."""
        if self._is_verbatim:
            return text
        text = _MENTION_OR_LINK.sub("\\g<0>\u200b", text)
        return _MARKDOWN_MARKS.sub(r"\\\g<0>", text) if self._needs_escapes else text

    def _without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return printable(text.rstrip("."))


def _severity(notice: Notice) -> str:
    if notice.kind in ("converged", "test"):
        return "success"
    return "failure" if notice.kind in ("failed", "abandoned", "chain_failed") else "warning"


class Command:
    """A shell command, which gets each event on its standard input and nowhere else."""

    label = "The command"
    most_tries: float = _COMMAND_TRIES  # a try that fails may have done part of its work
    merges = False

    def __init__(self, command: str) -> None:
        if not command.strip() or _shell("-n", "-c", command):
            raise InputError("--exec is not a shell command. Check its quotes and brackets.")
        program = re.match(r"\s*([\w./-]+)(\s|$)", command)
        if program and _shell("-c", 'command -v -- "$0"', program[1]):
            raise InputError(f"--exec cannot find the program {program[1]!r}. Give its full path.")
        self._command = command

    def send(self, notices: Sequence[Notice]) -> str | None:
        ((run, name, host, event),) = notices
        fields = {"run": run, "name": name, "host": host} | event.model_dump(mode="json")
        done = subprocess.run(self._command, shell=True, input=f"{json.dumps(fields)}\n".encode())
        return f"it exited with {done.returncode}" if done.returncode else None


def _shell(*arguments: str) -> int:
    return subprocess.run(["/bin/sh", *arguments], capture_output=True).returncode


def attempt(destination: Destination, notices: Sequence[Notice]) -> str | None:
    """Send once and log a success, or return the cause of the failure."""
    try:
        failure = destination.send(notices)
    except Exception as error:  # its text may quote the URL
        failure = type(error).__name__
    if not failure:
        log.info("%s got: %s", destination.label, notices[0].title)
    return failure


def trial_notice(host: str) -> Notice:
    event = LaterEvent(type="test", time=time.time(), message="Notifications reach you here.")
    return Notice("", "streamdiag", host, event)


@dataclass
class _Message:
    notices: list[Notice]
    deadline: float
    tries: int = 0


class Sender:
    """Sends notices to one destination in order, and tries again at growing intervals."""

    def __init__(self, destination: Destination, retry_for: float) -> None:
        self.destination = destination
        self.unsent = 0  # notices that are waiting, or were given up
        self._retry_for = retry_for
        self._queue: deque[_Message] = deque()  # the first is being sent
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def add(self, notices: Iterable[Notice]) -> None:
        """A thousand chains that fall silent together make one message."""
        with self._changed:
            merged: dict[tuple[str, str], _Message] = {}
            for notice in notices:
                self.unsent += 1
                if self.destination.merges and (same := merged.get((notice.run, notice.kind))):
                    same.notices.append(notice)
                else:
                    message = _Message([notice], time.monotonic() + self._retry_for)
                    merged[notice.run, notice.kind] = message
                    self._queue.append(message)
            self._changed.notify_all()

    def finish(self) -> None:
        """Block until every notice is sent or given up."""
        with self._changed:
            self._changed.wait_for(lambda: not self._queue)

    def _work(self) -> None:
        pause = _FIRST_RETRY
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                message = self._queue[0]
            failure = attempt(self.destination, message.notices)
            message.tries += 1
            left = message.deadline - time.monotonic()
            again = bool(failure) and left > 0 and message.tries < self.destination.most_tries
            if failure:
                plan = f"Trying again in {duration(min(pause, left))}" if again else "Giving up"
                about = self.destination.label, message.notices[0].title
                log.warning("%s did not get: %s (%s). %s.", *about, failure, plan)
            with self._changed:
                if not again:
                    self._queue.popleft()
                    self.unsent -= 0 if failure else len(message.notices)
                    self._changed.notify_all()
                elif message.tries >= _TRIES_IN_ORDER:
                    self._queue.rotate(-1)
            if again:
                time.sleep(min(pause, left))
            pause = min(2 * pause, _LONGEST_RETRY) if again else _FIRST_RETRY


def unsent(senders: Sequence[Sender]) -> list[str]:
    """A sentence for each destination that has missed something."""
    missed = [sender for sender in senders if sender.unsent]
    return [f"{s.destination.label} did not get {plural(s.unsent, 'event')}." for s in missed]
