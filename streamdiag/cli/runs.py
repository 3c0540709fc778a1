"""Commands for monitors and their runs."""

import functools
import json
import time
import warnings
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from streamdiag.cli.options import (
    EXIT_CODES,
    TIMED_OUT,
    AsJson,
    Clear,
    KeepWaiting,
    MonitorOption,
    NextRun,
    RunArgument,
    finish,
    finish_abandoned,
    settings_in,
    with_rule,
)
from streamdiag.model.errors import AbandonedError
from streamdiag.model.rule import Rule
from streamdiag.model.text import plural, printable
from streamdiag.monitor.settings import Settings


@with_rule
def demo(
    rule: Rule,
    data: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="The UCI credit default data as a CSV, in place of simulated rows."
        ),
    ] = None,
    seed: Annotated[int, Option(min=0, metavar="N", help="Seeds the data and the chains.")] = 1,
    pace: Annotated[
        float,
        Option(min=0, metavar="SECONDS", help="Pause after each draw, to give time to watch."),
    ] = 0,
    name: Annotated[str, Option("--name", metavar="NAME", help="The run's name.")] = "demo",
    monitor: MonitorOption = None,
) -> None:
    """Sample a logistic regression in four processes until the monitor stops them."""
    from streamdiag.demo import run_demo

    raise typer.Exit(EXIT_CODES[run_demo(name, data, rule, seed, pace, monitor).status])


def serve(
    bind: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Also listen here, encrypted, such as tcp://0.0.0.0:5557."),
    ] = None,
    advertise: Annotated[
        str | None, Option(metavar="HOST", help="The host name to put in the connection files.")
    ] = None,
    silent_after: Annotated[
        float,
        Option(
            min=0, metavar="SECONDS", help="Call a chain silent after this long without a draw."
        ),
    ] = Settings.silent_after,
    keep_free: Annotated[
        int,
        Option(min=0, metavar="MB", help="Stop recording when the disk has fewer megabytes free."),
    ] = Settings.keep_free_mb,
) -> None:
    """Run a monitor in the foreground."""
    from streamdiag.monitor import launch
    from streamdiag.store.home import Home

    settings = Settings(bind, advertise, silent_after=silent_after, keep_free_mb=keep_free)
    launch.serve(Home.in_use(), settings)


def status(
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="A run's name or id. Default: all.")
    ] = None,
    as_json: AsJson = False,
    everything: Annotated[
        bool, Option("--all", help="List every run, not only the latest and the live ones.")
    ] = False,
    rows: Annotated[
        int, Option(min=0, metavar="N", help="How many parameters to show, worst first.")
    ] = 10,
    match: Annotated[
        str, Option(metavar="TEXT", help="Show only parameters whose name contains this.")
    ] = "",
    window: Annotated[
        int, Option(metavar="N", help="Compute autocorrelation from the last N draws.")
    ] = 1024,
    lags: Annotated[
        int, Option(metavar="N", help="Largest lag of autocorrelation in the JSON.")
    ] = 100,
    monitor: MonitorOption = None,
) -> None:
    """Show all runs, or one run's figures beside their targets and what blocks its stop."""
    from streamdiag.client.observer import Observer
    from streamdiag.views.run_text import console
    from streamdiag.views.status import run_view, runs_view

    observer = Observer(monitor)
    if run is None:
        runs = observer.runs()
        if as_json:
            print(json.dumps([each.model_dump(mode="json") for each in runs]))
        else:
            console().print(runs_view(runs, everything=everything), crop=False)
        return
    found = observer.status(run, fresh=True)
    query = {"limit": rows, "match": match, "window": window, "lags": lags, "by_chain": as_json}
    table = observer.parameters(found.id, **query)
    if as_json:
        parameters = table.model_dump(mode="json")["rows"]
        print(json.dumps(found.model_dump(mode="json") | {"parameters": parameters}))
    else:
        console().print(run_view(found, table))


def events(
    run: RunArgument,
    follow: Annotated[bool, Option("--follow", "-f", help="Go on until the verdict.")] = False,
    monitor: MonitorOption = None,
) -> None:
    """Print a run's events as JSON lines."""
    from streamdiag.client.observer import Observer

    observer = Observer(monitor)
    for event in observer.events(observer.open(run).run, follow=follow):
        print(json.dumps(event.model_dump(mode="json")), flush=True)


def wait(
    run: RunArgument,
    timeout: Annotated[
        float | None, Option(min=0, metavar="SECONDS", help="Exit with 124 after this long.")
    ] = None,
    next_run: NextRun = False,
    keep_waiting: KeepWaiting = False,
    monitor: MonitorOption = None,
) -> None:
    """Wait for a run's verdict, and print it.

    Exits with 0 converged, 3 suspect, 4 out_of_budget, 5 failed, 6 stopped, 7 ended or 8 abandoned.
    """
    from streamdiag.client.observer import Observer
    from streamdiag.views.progress import findings_so_far, showing_progress

    observer, began, run_id = Observer(monitor), time.monotonic(), None
    try:
        if next_run:
            # A script that was launched with this process may have started its run already.
            run_id = observer.next_run(run, timeout, since=time.thread_time())
            timeout = timeout and max(0.0, timeout - (time.monotonic() - began))
        else:
            run_id = observer.open(run).run
        with showing_progress(run_id, monitor, in_logs=False):
            verdict = observer.wait(run_id, timeout, keep_waiting=keep_waiting)
    except TimeoutError as error:
        findings = findings_so_far(run_id, monitor) if run_id else []
        typer.echo("\n  ".join([str(error), *findings]), err=True)
        raise typer.Exit(TIMED_OUT) from None
    except AbandonedError as error:
        finish_abandoned(error)
    finish(verdict)


@functools.partial(with_rule, show_defaults=False)
def set_rule(
    run: RunArgument,
    settings: dict[str, Any],
    clear: Clear = None,
    monitor: MonitorOption = None,
) -> None:
    """Change a live run's rule or budget.

    Settings that you leave out stay as they are. With none, it prints the rule.

    --ignore, --only and --ess tau=4000 add to the patterns that the run has.

    To replace those, clear the setting too: --clear ignore --ignore y_rep.
    """
    from streamdiag.client.observer import Observer

    observer = Observer(monitor)
    run_id = observer.open(run).run
    if settings or clear:
        reply = observer.set_rule(run_id, settings, settings_in(clear))
        print(printable(reply.message))
        for warning in reply.warnings:
            warnings.warn(warning, stacklevel=1)
    print(f"Rule: {observer.status(run_id).rule.description}.")


def stop(run: RunArgument, monitor: MonitorOption = None) -> None:
    """Stop a run's samplers, and keep its draws."""
    from streamdiag.client.observer import Observer

    observer = Observer(monitor)
    print(observer.stop(observer.open(run).run))


def deliver(
    folder: Annotated[
        Path,
        typer.Argument(
            metavar="FOLDER", help="The folder that the sampler's error or warning named."
        ),
    ],
    monitor: MonitorOption = None,
) -> None:
    """Send the draws that a sampler left on disk while its monitor was away."""
    from streamdiag.client.sender import deliver

    print(f"Delivered {plural(deliver(folder, monitor), 'draw')}.")
