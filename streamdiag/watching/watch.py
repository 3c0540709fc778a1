"""Watch a sampler's files until the verdict, then stop the sampler."""

import re
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from types import FrameType

from streamdiag.client.observer import Observer
from streamdiag.errors import InputError, StreamdiagError
from streamdiag.readers.files import check_distinct, whole_file_kind
from streamdiag.readers.follower import Follower, Replaced
from streamdiag.readers.formats import WRITTEN_WHOLE, checked_format
from streamdiag.watching.chain_file import ChainFile
from streamdiag.watching.feed import Say, feed_run
from streamdiag.watching.samplers import Samplers
from streamdiag.wire.rule import Rule
from streamdiag.wire.verdict import Verdict

_GRACE = 5.0  # seconds


def watch(
    paths: Sequence[Path],
    samplers: Samplers,
    rule: Rule,
    *,
    stop_with: signal.Signals = signal.SIGTERM,
    name: str | None = None,
    format: str | None = None,
    monitor: str | Path | None = None,
    say: Say = print,
) -> Verdict:
    format = checked_format(format)
    _check_followable(paths, format)
    name = name or re.sub(r"[^\w.-]+|[-_.]?\d+$", "", paths[0].stem).strip(".-")[:60] or "watch"
    followers = [Follower(path, format, skip_present=bool(samplers.command)) for path in paths]
    if samplers.command:
        Observer(monitor).runs()  # with no monitor to be had, nothing should be launched
        samplers.launch()
        _pass_on_interrupts(samplers)
    is_from_start = bool(samplers.command)
    try:
        while True:
            try:
                files = [ChainFile(each, is_from_start=is_from_start) for each in followers]
                verdict = feed_run(files, samplers, name, rule, monitor, say)
                break
            except Replaced as replaced:
                say(f"{replaced} is a new file, so all are judged afresh.")
                followers, is_from_start = [follower.afresh() for follower in followers], False
    except (StreamdiagError, OSError):
        # A fault of ours, or one bad line, must not cost a long run.
        if samplers.child and samplers.command_runs():
            say(f"The command is left running; to end it: kill -- -{samplers.child.pid}")
        raise
    _stop(samplers, followers, stop_with, say)
    for note in dict.fromkeys(note for follower in followers for note in follower.notes()):
        say(note)
    if verdict.draws and all(each.format == "stan" for each in followers):
        _offer_mending(followers, verdict, name, say)
    return verdict


def _check_followable(paths: Sequence[Path], format: str | None) -> None:
    check_distinct(paths)
    for path in paths:
        if whole_file_kind(path, format) or format in WRITTEN_WHOLE:
            raise InputError(
                f"{path} is in a format that is written whole, so it cannot be followed. "
                "Use summary on it, or push the draws from the sampler."
            )


def _pass_on_interrupts(samplers: Samplers) -> None:
    """The command has its own session, so it would not otherwise hear Ctrl-C or a hang-up."""

    def pass_on(number: int, frame: FrameType | None) -> None:
        samplers.send_to_command(number)
        raise KeyboardInterrupt

    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, pass_on)


def _stop(
    samplers: Samplers, followers: Sequence[Follower], stop_with: signal.Signals, say: Say
) -> None:
    if all(follower.finished for follower in followers):
        samplers.wait(1.0)  # they may be closing their other files
    if samplers.send(stop_with):
        has_ended = samplers.wait(_GRACE)
        say(f"Sent {stop_with.name} to the sampler{'' if has_ended else ', which still runs'}.")
    elif remark := samplers.exit_remark():
        say(f"The command ended{remark}.")


def _offer_mending(followers: Sequence[Follower], verdict: Verdict, name: str, say: Say) -> None:
    if all(follower.finished for follower in followers):
        return
    # Starting with ./ keeps a name that begins with a dash from being read as an option.
    files = [re.sub(r"^(?=-)", "./", str(follower.path)) for follower in followers]
    burn_in = ["--burn-in", str(verdict.burn_in)] if verdict.burn_in else []
    folder = re.sub(r"\W+", "-", f"mended-{name}")
    words = ["streamdiag", "export", *files, *burn_in, "--draws", str(verdict.draws)]
    say("For copies that cmdstanpy and stansummary load, run:")
    say("  " + shlex.join([*words, "--out", folder]))
