"""Commands that show a run: the terminal monitor, the report and lineup tests."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from streamdiag.cli.files import BurnIn, Reading, Sources, with_reading
from streamdiag.cli.options import MonitorOption
from streamdiag.model.errors import InputError
from streamdiag.model.text import printable

Out = Annotated[Path, typer.Option(metavar="FILE.html", help="The page to write.")]
Panels = Annotated[int, typer.Option("--panels", "-m", min=2, max=200, help="Panels in a lineup.")]
Alpha = Annotated[float, typer.Option(help="The level of the test.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")]

lineup = typer.Typer(help="Test whether a trace looks converged.", no_args_is_help=True)


def top(
    run: Annotated[str | None, typer.Argument(help="Open this run, not the list of runs.")] = None,
    monitor: MonitorOption = None,
) -> None:
    """Watch runs live. Leaving never affects them."""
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
    draws: Annotated[
        str | None,
        typer.Option(
            metavar="N|all", help="Where to cut each chain; by default at a run's verdict."
        ),
    ] = None,
    monitor: MonitorOption = None,
) -> None:
    """Write the verdict, findings, tables and plots as one HTML file."""
    from rich.console import Console
    from rich.progress import track

    from streamdiag.analysis.sources import load
    from streamdiag.views.pages import page_path
    from streamdiag.views.report import findings, write_report

    path, console = page_path(out), Console(stderr=True)
    result = write_report(
        load(sources, monitor=monitor, **reading),
        path,
        parameters=parameters,
        burn_in=burn_in,
        until=draws,
        progress=lambda places: track(
            places, "Plotting", console=console, transient=True, disable=not console.is_terminal
        ),
    )
    if verdict := result.source.verdict:
        print(f"The run's verdict was {verdict.headline}.")
    sentences = [*map(str, findings(result)), result.judgement.sentence, *result.remarks]
    print("\n".join(map(printable, [*sentences, f"Wrote {path}"])))


@lineup.command()
@with_reading
def make(
    sources: Sources,
    reading: Reading,
    parameter: Annotated[str, typer.Option(metavar="NAME", help="The parameter to show.")],
    out: Out,
    panels: Panels = 20,
    seed: Annotated[
        int | None, typer.Option(help="Repeat a lineup. Whoever knows it can find the answer.")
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
    kept_in = write_page(hide(draws.values[:, start:stop, column], panels, seed), parameter, out)
    for note in draws.notes:
        print(printable(note))
    print(printable(f"Wrote {out}, from draws {start:,} to {stop:,}{why}."))
    print(printable(f"The answer is in {kept_in}: keep that from the judges."))
    print("Score their picks with: streamdiag lineup score PAGE PICK...")


@lineup.command()
def score(
    page: Annotated[Path, typer.Argument(help="The page that the judges saw.")],
    picks: Annotated[
        list[str], typer.Argument(metavar="PICK...", help="A panel number from each judge.")
    ],
    answers: Annotated[
        Path | None, typer.Option(help="The answer file, if it is not beside the page.")
    ] = None,
    alpha: Alpha = 0.05,
    as_json: AsJson = False,
) -> None:
    """The p-value of judges' picks, the smallest level reachable, and the estimated power."""
    from streamdiag.lineup import score as judged
    from streamdiag.lineup.page import look_up
    from streamdiag.lineup.scoring import score_lines

    words = " ".join(picks).replace(",", " ").split()
    if wrong := [word for word in words if not word.isdecimal()]:
        raise InputError(f"{wrong[0]!r} is not a pick. Give panel numbers, as in: 7 7 12")
    answer = look_up(page, answers)
    result = judged(list(map(int, words)), answer.panel, answer.panels, alpha)
    lines = score_lines(result, answer.panel, alpha)
    print(json.dumps({"answer": answer.panel, **result._asdict()}) if as_json else "\n".join(lines))


@lineup.command()
def abilities(
    table: Annotated[Path, typer.Argument(help="A CSV with the columns judge and correct.")],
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
