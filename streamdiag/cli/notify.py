"""The `notify` command. No message of it quotes a URL, since most hold a password or a token."""

import logging
import os
import signal
import socket
import time
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from streamdiag.cli.options import MonitorOption, NextRun, exit_cleanly_on, seconds_in
from streamdiag.model.errors import InputError, StreamdiagError

_VARIABLE = "STREAMDIAG_NOTIFY"


def notify(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RUN] URL",
            help="A run (default: all, new ones too), and Apprise URLs such as ntfys://TOPIC.",
        ),
    ] = None,
    commands: Annotated[
        list[str] | None,
        Option(
            "--exec", metavar="COMMAND", help="Run this for each event, with its JSON as input."
        ),
    ] = None,
    urls_from: Annotated[
        Path | None,
        Option(metavar="FILE", help="A file with a URL on each line. This keeps them out of `ps`."),
    ] = None,
    next_run: NextRun = False,
    retry_for: Annotated[
        str, Option(metavar="TIME", help="How long to keep trying a service that fails.")
    ] = "24h",
    test: Annotated[bool, Option("--test", help="Only send a test message, and exit.")] = False,
    monitor: MonitorOption = None,
) -> None:
    """Send findings, trouble and verdicts by mail, to a chat or a phone, or to a command.

    With no URL, --urls-from or --exec, the URLs are those in STREAMDIAG_NOTIFY.
    """
    # When this process began: a script that was launched with it may have started its run since.
    began = time.time() - time.thread_time()
    from streamdiag.client.observer import Observer
    from streamdiag.views import notify as sending
    from streamdiag.views.notices import AllRuns, Notice, follow_run, log

    given = arguments or []
    run = given.pop(0) if given and "://" not in given[0] else None
    retry_seconds = seconds_in("--retry-for", retry_for)
    if next_run and run is None:
        raise InputError("--next needs the name of the run to wait for.")
    urls = _urls(given, urls_from, has_command=bool(commands))
    destinations: list[sending.Destination] = [sending.Service(*each) for each in urls.items()]
    destinations += map(sending.Command, commands or ())
    log.addHandler(handler := logging.StreamHandler())
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    log.setLevel(logging.INFO)
    if test:
        trial = [sending.trial_notice(socket.gethostname())]
        causes = [(each.label, sending.attempt(each, trial)) for each in destinations]
        _fail_with([f"{label} did not get the test: {cause}." for label, cause in causes if cause])
        return

    observer, senders = (
        Observer(monitor),
        [sending.Sender(each, retry_seconds) for each in destinations],
    )

    def report(notices: list[Notice]) -> None:
        for sender in senders:
            sender.add(notices)

    exit_cleanly_on(signal.SIGTERM)
    try:
        if run is None:
            AllRuns(observer, began, report).follow()
        follow_run(observer, run, report, after=began if next_run else None)
        for sender in senders:
            sender.finish()
    except InputError:
        if run and set(run) & set(":@/"):
            raise InputError("The first argument is neither a run nor a URL with ://.") from None
        raise
    finally:
        _fail_with(sending.unsent(senders))


def _urls(given: list[str], file: Path | None, *, has_command: bool) -> dict[str, str]:
    """Each URL, with words that say where it was given."""
    urls = {url: f"URL {place}" for place, url in enumerate(given, 1)}
    if file:
        try:
            lines = [line.strip() for line in file.read_text("utf-8-sig").splitlines()]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", "it is not UTF-8 text")
            raise InputError(f"Cannot read the file of --urls-from: {cause}.") from None
        found = {x: f"line {n} of {file}" for n, x in enumerate(lines, 1) if x and x[0] != "#"}
        if not found:
            raise InputError(f"{file} holds no URL. Write one on each line.")
        urls |= found
    if not (urls or has_command):
        words = os.environ.get(_VARIABLE, "").split()
        urls = {url: f"URL {place} of {_VARIABLE}" for place, url in enumerate(words, 1)}
    if not (urls or has_command):
        raise InputError(
            "There is nowhere to send to. Give a URL such as ntfys://TOPIC, --urls-from FILE or "
            f"--exec COMMAND, or set {_VARIABLE}."
        )
    return urls


def _fail_with(sentences: list[str]) -> None:
    if sentences:
        raise StreamdiagError("\n".join(sentences))
