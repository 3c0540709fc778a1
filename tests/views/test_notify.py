"""`notify`, against a web hook and a mail server on loopback."""

import email
import email.policy
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import COMMAND, ar, cli, eventually, monitor_pid, need_module, push_all

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.events import Trouble
from streamdiag.views import notify as told
from streamdiag.views.notices import Notice, follow_run

need_module("apprise")
AB = ["a", "b"]
HOST = socket.gethostname()
ODD_NAME = "<b>x</b> @all *y* [a](b) $(touch owned)\r\nBcc: z"


@pytest.fixture
def hook():
    """Starts web hooks. One answers 500 while `refuses(payload)`, and keeps the rest in `got`."""
    servers = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            payload = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            self.server.times.append(time.monotonic())
            if not (refused := self.server.refuses(payload)):
                self.server.got.append(payload)
            self.send_response(500 if refused else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    def start(refuses=lambda _: False):
        server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        server.got, server.times, server.refuses = [], [], refuses
        server.address = f"127.0.0.1:{server.server_port}"
        server.url = f"json://{server.address}/s3cret"
        server.titles = lambda: [payload["title"] for payload in server.got]
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        servers.append(server)
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def mail():
    class Inbox(list):
        async def handle_DATA(self, server, session, envelope):
            message = email.message_from_bytes(envelope.content, policy=email.policy.default)
            self.append((envelope.rcpt_tos, message))
            return "250 OK"

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    inbox = Inbox()
    server = need_module("aiosmtpd.controller").Controller(inbox, "127.0.0.1", port)
    server.start()
    inbox.url = f"mailto://127.0.0.1:{port}?from=me@example.org&to=you@example.org"
    yield inbox
    server.stop()


@pytest.fixture
def notify(tmp_path, spawn):
    """Starts the command, and returns once it has logged `ready`."""
    started = []

    def start(*arguments, ready="Following"):
        log = tmp_path / f"notify-{len(started)}.log"
        with log.open("w") as file:
            command = [*COMMAND, "notify", *arguments]
            started.append(process := spawn(command, stderr=file, cwd=tmp_path))
        process.log = log.read_text
        eventually(lambda: ready in process.log() or process.poll() is not None)
        return process

    yield start
    for process in started:
        assert "Traceback" not in process.log()
        assert "s3cret" not in process.log()


def finished(name, **options):
    push_all(run := sd.start(name, AB, **options), ar())
    assert run.wait(60).status == "converged"
    return run


def troubled(name):
    values = ar(draws=2100)
    values[2, :, 0] += 30
    run = sd.start(name, AB, rule=sd.Rule(give_up=False))
    run.extend(values)
    run.flush()
    eventually(lambda: any(event.type == "trouble" for event in run.events()))
    return run


def notice(name="fit", kind="silent", message="Chain 0 is silent."):
    return Notice("id", name, "host", Trouble(kind=kind, draws=1, message=message, time=1e9))


def test_a_line_break_in_a_message_stays_spelt_out():
    assert notice(message="a\n  converged").text == r"a\n  converged"


def test_a_verdict_already_reached_is_sent_everywhere_and_the_name_stays_text(hook, mail, tmp_path):
    run, web = finished(ODD_NAME), hook()
    urls = web.url, mail.url, f"{mail.url}&format=html", f"mmost://{web.address}/token"
    done = cli("notify", ODD_NAME, *urls, "--exec", "cat >> events", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    spelt = ODD_NAME.replace("\r\n", r"\r\n")

    (event,) = map(json.loads, (tmp_path / "events").read_text().splitlines())
    assert (event["run"], event["name"], event["host"]) == (run.id, ODD_NAME, HOST)
    assert sd.Verdict(**event["verdict"]) == run.wait()
    assert [path.name for path in tmp_path.iterdir()] == ["events"]

    chat, plain = sorted(web.got, key=lambda payload: "title" in payload)
    assert (plain["title"], plain["type"]) == (f"{spelt} on {HOST}: converged", "success")
    assert str(run.wait()) in plain["message"]
    assert not [mark for mark in ("@all", "<b>", " *y*", "](") if mark in chat["text"]]
    assert spelt.replace("\\", "") in chat["text"].replace("\u200b", "").replace("\\", "")

    assert len(mail) == 2
    for recipients, message in mail:
        assert (recipients, message["Bcc"]) == (["you@example.org"], None)
        assert message["Subject"] == plain["title"]
    (page,) = filter(None, (message.get_body(["html"]) for _, message in mail))
    assert "&lt;b&gt;x" in page.get_content()
    assert "<b>" not in page.get_content()


def test_one_run_gives_its_standing_finding_then_its_verdict(hook, notify):
    run, web = troubled("modes"), hook()
    process = notify("modes", web.url)
    eventually(lambda: web.got)
    assert "Chain 2 sits apart from chains 0, 1 and 3 in a" in web.got[0]["message"]
    run.stop()
    run.close()
    assert process.wait(30) == 0
    assert web.titles() == [f"modes on {HOST}: {kind}" for kind in ("separate modes", "stopped")]


def test_all_runs_are_followed_through_a_restart_and_nothing_is_sent_twice(home, hook, notify):
    finished("old")
    earlier, web = troubled("earlier"), hook()
    process = notify(web.url)
    process.send_signal(signal.SIGSTOP)  # so that it never sees this one live
    finished("short")
    process.send_signal(signal.SIGCONT)
    later = troubled("later")
    eventually(lambda: len(web.got) == 2)
    os.kill(monitor_pid(home), signal.SIGKILL)
    for run in (earlier, later):
        run.stop()
        run.close()
    dies = "run = sd.start('dead', ['a']); run.push([[1.0]] * 4); run.flush(); os._exit(1)"
    subprocess.run([sys.executable, "-c", f"import os, streamdiag as sd; {dies}"])
    eventually(lambda: f"dead on {HOST}: abandoned" in web.titles(), 60)
    finished("last")
    eventually(lambda: f"last on {HOST}: converged" in web.titles())
    titles = sorted(title.replace(f" on {HOST}", "") for title in web.titles())
    assert [title for title in titles if title != "dead: silent"] == [
        "dead: abandoned",
        "earlier: stopped",
        "last: converged",
        "later: separate modes",
        "later: stopped",
        "short: converged",
    ]
    process.terminate()
    assert process.wait(10) in (1, 143)


def test_a_run_that_is_not_kept_gives_its_verdict_and_a_deleted_one_says_so(home, hook, notify):
    web, values = hook(), ar()
    runs = [sd.start("passing", AB, keep=False), sd.start("removed", AB)]
    for run in runs:
        run.extend(values[:, :100])
        run.flush()
    notify(web.url)
    Observer().remove(runs[1].id, force=True)
    eventually(lambda: web.got)
    with runs[0] as run:
        run.extend(values[:, 100:])
        run.wait(60)
        run.draws()
    assert Observer().runs() == []
    eventually(lambda: len(web.got) == 2)
    assert web.titles() == [f"removed on {HOST}: deleted", f"passing on {HOST}: converged"]


def test_a_run_that_does_not_stop_itself_says_when_it_passes(hook, notify):
    with sd.start("open", AB, rule=sd.Rule(auto_stop=False)) as run:
        notify("open", (web := hook()).url)
        run.extend(ar())
        assert eventually(web.titles) == [f"open on {HOST}: converged"]


def test_next_passes_over_an_earlier_run_of_the_name(hook, notify):
    finished("reused")
    web = hook()
    process = notify("reused", web.url, "--next", ready="Waiting")
    run = sd.start("reused", AB)
    run.stop()
    assert process.wait(30) == 0
    assert web.titles() == [f"reused on {HOST}: stopped"]


def test_a_monitor_that_is_away_is_waited_for(home, serve):
    monitor, got = serve(), []
    run = sd.start("away", AB, monitor=home / "monitor.json")
    observer = Observer(home / "monitor.json", timeout=0.2)
    monitor.kill(signal.SIGTERM)
    follower = threading.Thread(target=follow_run, args=[observer, "away", got.extend], daemon=True)
    follower.start()
    time.sleep(0.5)
    monitor.start()
    run.stop()
    follower.join(30)
    assert [each.kind for each in got] == ["stopped"]


def test_a_failing_service_is_retried_and_holds_up_no_other(hook, notify):
    finished("retried")
    sound = hook()
    failing = hook(lambda _: len(failing.times) <= 2 or not sound.got)
    process = notify("retried", failing.url, sound.url)
    assert process.wait(30) == 0
    assert failing.titles() == sound.titles() == [f"retried on {HOST}: converged"]
    first, second, third = failing.times[:3]
    assert second - first >= 1
    assert third - second >= 2
    assert "error=500" in process.log()


def test_what_could_not_be_sent_is_an_error(hook):
    finished("lost")
    done = cli("notify", "lost", hook(lambda _: True).url, "--exec", "exit 3", "--retry-for", "0s")
    assert done.returncode == 1
    for words in ("JSON (URL 1) did not get 1 event", "it exited with 3", "The command did not"):
        assert words in done.stderr


def test_a_refused_message_lets_later_ones_pass_and_many_of_a_kind_make_one(hook, monkeypatch):
    monkeypatch.setattr(told, "_FIRST_RETRY", 0.001)
    web = hook(lambda payload: "refused" in payload["title"] and not web.got)
    sender = told.Sender(told.Service(web.url, "URL 1"), 60)
    sender.add([notice("refused"), *[notice(kind="stuck")] * 1000])
    sender.finish()
    assert web.titles() == ["fit on host: stuck", "refused on host: silent"]
    assert "And 990 more" in web.got[0]["message"]
    assert sender.unsent == 0


def test_a_failure_never_quotes_the_url(hook):
    web = hook(lambda _: True)
    cause = told.Service(f"ntfy://{web.address}/s3cret?mode=private", "URL 1").send([notice()])
    assert "500" in cause
    assert "s3cret" not in cause


def test_urls_come_from_a_file_or_the_environment(hook, tmp_path):
    web, file = hook(), tmp_path / "urls"
    file.write_bytes(f"\ufeff# the team\r\n\r\n {web.url} \r\n".encode())
    assert cli("notify", "--test", "--urls-from", file).returncode == 0
    assert cli("notify", "--test", env=os.environ | {"STREAMDIAG_NOTIFY": web.url}).returncode == 0
    assert web.titles() == [f"streamdiag on {HOST}: test"] * 2
    assert cli("notify", "--test", hook(lambda _: True).url).returncode == 1


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nosuch://me:s3cret@127.0.0.1"], "URL 1 (nosuch://...) names no service"),
        (["run", "json:/me:s3cret@127.0.0.1"], "URL 1 names no service"),
        (["json:/me:s3cret@127.0.0.1", "--exec", "true"], "neither a run nor a URL"),
        (["--urls-from", "json://me:s3cret@127.0.0.1"], "Cannot read the file"),
        (["s3cret"], "nowhere to send to"),
        (["nothing", "--exec", "true"], "There is no run 'nothing'"),
        (["--exec", "no-such-program s3cret"], "cannot find the program"),
        (["--exec", "echo 's3cret"], "Check its quotes"),
    ],
)
def test_a_mistake_is_refused_at_once_without_its_secret(arguments, words):
    done = cli("notify", *arguments, timeout=60)
    assert done.returncode == 1
    assert words in done.stderr
    assert "s3cret" not in done.stdout + done.stderr


def test_only_urls_need_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "apprise", None)
    with pytest.raises(sd.InputError, match=r'pip install "\.\[notify\]"'):
        told.Service("json://127.0.0.1", "URL 1")
    assert told.Command("cat > /dev/null").send([notice()]) is None


def test_more_live_runs_than_threads_are_all_reported(home, hook, notify):
    runs = [sd.start(f"job {number}", AB) for number in range(40)]
    for run in runs[4:]:  # the first four still wait for their samplers
        run.extend(ar(draws=10))
        run.flush()
    process = notify((web := hook()).url)
    for run in runs:
        Observer().stop(run.id)
    eventually(lambda: process.log().count(": stopped") >= len(runs))
    stopped = [title for title in web.titles() if title.endswith("stopped")]
    assert sorted(stopped) == sorted(f"{run.name} on {HOST}: stopped" for run in runs)
    process.send_signal(signal.SIGINT)
    process.wait(10)
    for run in runs:
        run.close()
