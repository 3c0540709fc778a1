"""Commands that show a run: the terminal monitor, the report and lineup tests."""

import json
import signal
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from streamdiag.cli.options import (
    EXIT_CODES,
    AsJson,
    BurnIn,
    KeepWaiting,
    MonitorOption,
    Reading,
    Sources,
    Until,
    exit_cleanly_on,
    finish_abandoned,
    with_reading,
)
from streamdiag.model.errors import AbandonedError, InputError
from streamdiag.model.text import printable

Out = Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")]
Panels = Annotated[
    int, typer.Option("--panels", "-m", min=2, max=200, metavar="N", help="Panels in a lineup.")
]
Alpha = Annotated[float, typer.Option(metavar="LEVEL", help="The significance level of the test.")]

lineup = typer.Typer(
    help="Test a trace by eye: can people find it among well-mixed ones?", no_args_is_help=True
)


def top(
    run: Annotated[
        str | None, typer.Argument(metavar="RUN", help="Open this run, not the list of runs.")
    ] = None,
    monitor: MonitorOption = None,
) -> None:
    """Show runs live, in the whole terminal. Quitting leaves them running."""
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise InputError("top needs a terminal. Over ssh, pass -t; in a script, use `status`.")
    from streamdiag.views.top.app import Top

    app = Top(run, monitor)
    app.run()
    raise typer.Exit(app.return_code or 0)


@with_reading
def report(
    sources: Sources,
    reading: Reading,
    out: Out,
    parameters: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN",
            help="Plot these parameters, not the worst: names or globs, with commas between.",
        ),
    ] = None,
    burn_in: BurnIn = "auto",
    draws: Until = None,
    follow: Annotated[
        bool,
        typer.Option(
            "--follow",
            "-f",
            help="Rewrite the page as a run goes, and exit with its verdict's code, as wait does.",
        ),
    ] = False,
    keep_waiting: KeepWaiting = False,
    monitor: MonitorOption = None,
) -> None:
    """Write the verdict, each finding beside its plot, and the tables, as one HTML file."""
    from rich.console import Console
    from rich.progress import track

    from streamdiag.analysis.sources import load, names_a_run
    from streamdiag.client.observer import Observer
    from streamdiag.views.pages import page_path
    from streamdiag.views.report import NO_VERDICT, findings, write_report
    from streamdiag.views.run_draws import monitored_warmup

    path, console = page_path(out), Console(stderr=True)

    def write(sources: list[str]) -> str:
        source, status = load(sources, monitor=monitor, **reading), None
        if names_a_run(sources) and not reading["format"]:
            status = (observer := Observer(monitor)).status(sources[0])
            source = replace(source, warmup=monitored_warmup(observer, status.id, source.names))
        result = write_report(
            source,
            path,
            parameters=parameters,
            burn_in=burn_in,
            until=draws,
            status=status,
            chains=len(source.values),
            progress=lambda places: track(
                places, "Plotting", console=console, transient=True, disable=not console.is_terminal
            ),
        )
        sentences = [*map(str, findings(result, status)), result.judgement.sentence]
        if verdict := result.source.verdict:
            sentences.insert(0, f"The run's verdict was {verdict.headline}.")
        elif status:
            sentences.insert(0, NO_VERDICT)
        return "\n".join(map(printable, [*sentences, *result.remarks, f"Wrote {path}"]))

    if not follow:
        print(write(sources))
    elif not names_a_run(sources):
        raise InputError(
            "--follow takes a run's name, not files. To follow a sampler's files, give them to "
            "`streamdiag watch`, and follow the run that it starts."
        )
    elif draws or burn_in != "auto" or any(value is not None for value in reading.values()):
        raise InputError("--follow shows the run's own range of draws. Drop the other options.")
    else:
        _follow(sources[0], path, parameters or [], keep_waiting, monitor, write)


def _follow(
    run: str,
    path: Path,
    patterns: list[str],
    keep_waiting: bool,
    monitor: Path | None,
    write: Callable[[list[str]], str],
) -> NoReturn:
    from streamdiag.client.observer import Observer
    from streamdiag.views.follow import Follower

    exit_cleanly_on(signal.SIGTERM, signal.SIGHUP)  # so that the last page does not reload
    with Follower(Observer(monitor), run, path, patterns) as follower:
        print(printable(f"Following {run} in {path}. Ctrl-C leaves the run going."), flush=True)
        try:
            verdict = follower.until_verdict(keep_waiting=keep_waiting)
        except AbandonedError as error:
            finish_abandoned(error)
        said = follower.finish(lambda: write([follower.run]))
    print(said)
    raise typer.Exit(EXIT_CODES[verdict.status])


@lineup.command()
@with_reading
def make(
    sources: Sources,
    reading: Reading,
    parameter: Annotated[str, typer.Option(metavar="NAME", help="The parameter to show.")],
    out: Out,
    panels: Panels = 20,
    seed: Annotated[
        int | None,
        typer.Option(metavar="N", help="Repeat a lineup. Whoever knows it can find the answer."),
    ] = None,
    burn_in: BurnIn = "auto",
    monitor: MonitorOption = None,
) -> None:
    """Hide a parameter's real trace among well-mixed ones, on a page for judges."""
    from streamdiag.analysis.judgement import KeptDraws
    from streamdiag.analysis.sources import load
    from streamdiag.lineup import make as hide
    from streamdiag.lineup.page import write_page
    from streamdiag.model.names import column_named

    draws = load(sources, monitor=monitor, **reading)
    column = column_named(draws.names, parameter)
    kept = KeptDraws(draws, burn_in)
    start, stop = kept.burn_in, kept.source.values.shape[1]
    why = f" ({kept.reason})" if kept.reason else ""
    answer_file = write_page(
        hide(draws.values[:, start:stop, column], panels, seed), parameter, out
    )
    for note in draws.notes:
        print(printable(note))
    print(printable(f"Wrote {out}, from draws {start:,} to {stop:,}{why}."))
    print(printable(f"The answer is in {answer_file}: keep that from the judges."))
    print("Score the lines that they send with: streamdiag lineup score PAGE LINE...")


@lineup.command()
def score(
    page: Annotated[Path, typer.Argument(metavar="PAGE", help="The page that the judges saw.")],
    picks: Annotated[
        list[str],
        typer.Argument(
            metavar="PICK", help="For each judge, the line that the page gave, or a panel number."
        ),
    ],
    answers: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The answer file, if it is not beside the page."),
    ] = None,
    alpha: Alpha = 0.05,
    as_json: AsJson = False,
) -> None:
    """Print the p-value of judges' picks, the smallest level reachable, and the power."""
    from streamdiag.lineup import score as judged
    from streamdiag.lineup.page import look_up, read_picks
    from streamdiag.lineup.scoring import score_lines

    answer = look_up(page, answers)
    result = judged(read_picks(" ".join(picks), answer), answer.panel, answer.panels, alpha)
    lines = score_lines(result, answer.panel, alpha)
    print(json.dumps({"answer": answer.panel, **result._asdict()}) if as_json else "\n".join(lines))


@lineup.command()
def abilities(
    table: Annotated[
        Path, typer.Argument(metavar="TABLE", help="A CSV with the columns judge and correct.")
    ],
    panels: Panels = 20,
    alpha: Alpha = 0.05,
    as_json: AsJson = False,
) -> None:
    """Estimate each judge's ability from repeated evaluations, and their power together."""
    from streamdiag.lineup import fit_abilities, power, read_evaluations
    from streamdiag.lineup.scoring import ability_lines

    fit = fit_abilities(*read_evaluations(table))
    figures = {**fit._asdict(), "power": power(fit.by_judge, panels, alpha)}
    print(json.dumps(figures) if as_json else "\n".join(ability_lines(fit, panels, alpha)))
