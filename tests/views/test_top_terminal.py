"""`top` as its own process, in a real terminal."""

import contextlib
import os
import re
import shlex
import signal
import subprocess

import psutil
import pytest
from support import COMMAND, ar, eventually, monitor_pid, need_program

import streamdiag as sd
from streamdiag.client.observer import Observer


@pytest.fixture
def terminal(tmp_path_factory):
    program = [
        need_program("tmux"),
        "-u",
        "-f",
        os.devnull,
        "-S",
        tmp_path_factory.mktemp("t") / "s",
    ]

    def tmux(*arguments):
        return subprocess.run([*program, *arguments], capture_output=True, text=True).stdout

    class Terminal:
        def start(self, *arguments, size=(80, 24), environment=()):
            command = shlex.join(["env", *environment, *COMMAND, "top", *arguments])
            shape = ("-x", str(size[0]), "-y", str(size[1]))
            tmux("new-session", "-d", *shape, f"{command}; echo exit $?; sleep 60")

        def paste(self, text, *flags):
            tmux("set-buffer", text)
            tmux("paste-buffer", *flags)

        def shows(self, pattern, *keys):
            if keys:
                tmux("send-keys", *keys)
            eventually(lambda: re.search(pattern, tmux("capture-pane", "-p")), 60)
            return tmux("capture-pane", "-p", "-e")

    yield Terminal()
    tmux("kill-server")


@pytest.mark.parametrize("size", [(80, 24), (160, 48)])
def test_a_live_demo_is_watched_left_alone_and_stopped(terminal, size):
    name = f"demo{size[0]}"
    command = [*COMMAND, "demo", "--name", name, "--pace", "0.005", "--ess", "1e6"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as demo:
        try:
            eventually(lambda: name in [run.name for run in Observer().runs()])
            terminal.start(size=size)
            terminal.shows(rf"─╮\n.*\n│ {name} +● (warmup|sampling)")
            terminal.shows(r"(?s)3 ● sampling.*1 of 25", "Enter")
            terminal.shows(rf"(?s){name} / intercept.*chain 3", "/interc", "Enter", "Enter")
            if size[0] == 80:
                terminal.shows("exit 0", "q")
                assert Observer().status(name).state == "sampling"
            else:
                terminal.shows("exit 0", "x", "y", "q")
                assert Observer().wait(name, 30).status == "stopped"
        finally:
            with contextlib.suppress(sd.InputError):
                Observer().stop(name)
            demo.wait(30)


def test_a_quick_filter_stops_nothing_and_a_quick_stop_does(terminal):
    with sd.start("quick", names=["a", "xy"], chains=2, rule=sd.Rule(auto_stop=False)) as run:
        run.extend(ar(chains=2, draws=100, parameters=2))
        terminal.start()
        terminal.shows("quick +● sampling")
        # From the list of runs, the run, a parameter, help and the dialog.
        for before in ([], [], ["Enter"], ["?"], ["x"]):
            terminal.shows("(?s)1 of 1 .*filter: xy ", *before, "/xy")
            terminal.shows("(?s)1 of 2 .*x stop", "Escape")
        terminal.paste("/xy")  # as keys, for a terminal that does not mark a paste
        terminal.shows("filter: xy ")
        terminal.paste("xy\nxy", "-p")
        terminal.shows(r"filter: xyxy\\rxy ")
        terminal.shows("(?s)1 of 2 .*x stop", "Escape")
        terminal.paste("/xy", "-p")
        terminal.shows("2 of 2", "Down")
        assert Observer().status(run.id, fresh=True).state == "sampling"
        terminal.shows("■ stopped", "xy")
        assert run.wait(30).status == "stopped"


def test_the_wheel_moves_and_no_screen_paints_a_background(terminal):
    with sd.start("plain", names=list("abcdefghij"), chains=2) as run:
        run.extend(ar(chains=2, draws=100, parameters=10))
        terminal.start(run.id, environment=["COLORTERM=truecolor"])
        screens = terminal.shows("(?s)1 of 10.*x stop")
        screens += terminal.shows("2 of 10", "-l", "\x1b[<65;9;18M")
        screens += terminal.shows("filter: a", "/a")
        screens += terminal.shows("y stop the run n keep", "Enter", "x")
        screens += terminal.shows("(?s)Everywhere.*scroll", "n", "?")
    styles = re.findall(r"\x1b\[([\d;]*)m", screens)
    codes = {int(code or 0) for style in styles for code in style.split(";")}
    # Neither a background, black, white nor a fixed colour: light and dark terminals both work.
    assert codes <= {0, 1, 2, 7, *range(31, 37), 39, 49, *range(90, 97)}


def test_no_colour_hostile_names_and_a_monitor_that_hangs_or_restarts(terminal, home):
    names = ["[red]a\x1b[2J", "<script>x</script>"]
    with sd.start("\x1b[31m[b]", names=names, chains=2) as run:
        run.extend(ar(chains=2, draws=100))
    run.wait(60)
    terminal.start(run.id, environment=["NO_COLOR=1"])
    screen = terminal.shows("(?s)✗ ended.*1 of 2")
    for shown in (r"\x1b[31m[b]", r"[red]a\x1b[2J", "<script>x</script>"):
        assert shown in screen
    screen += terminal.shows("chain 1", "Enter")
    codes = {code for style in re.findall(r"\x1b\[([\d;]*)m", screen) for code in style.split(";")}
    assert "7" in codes
    assert codes <= {"", "0", "1", "2", "7", "39", "49"}  # bold, dim, reverse and the defaults

    monitor = psutil.Process(monitor_pid(home))
    monitor.suspend()
    try:
        terminal.shows("(?s)no answer from the monitor.*chain 1")
        terminal.shows("(?s)no answer from the monitor.*Everywhere", "?")
    finally:
        monitor.resume()
    terminal.shows("(?s)● connected.*chain 1", "Left")
    monitor.send_signal(signal.SIGKILL)
    terminal.shows("(?s)no answer from the monitor.*chain 1")
    assert monitor_pid(home) == monitor.pid  # top started no other
    Observer().runs()
    terminal.shows("● connected")
    terminal.shows(r"(?s)/ <script>x</script>.*chain 1", "Left", "/scr", "Enter", "Enter")
    terminal.shows("exit 0", "C-c")
