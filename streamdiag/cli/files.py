"""Commands on a sampler's files."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from streamdiag.cli.options import MonitorOption, finish, with_rule
from streamdiag.model.errors import InputError
from streamdiag.model.rule import Rule
from streamdiag.model.text import printable

Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="A run, or a sampler's files.")
]
Format = Annotated[
    str | None,
    typer.Option(
        help="The files' format, if it is not recognised: stan, coda, queso, beast, revbayes, "
        "mrbayes, cobaya, getdist, csv, npy or netcdf."
    ),
]
Chains = Annotated[int | None, typer.Option(min=1, help="How many chains there are.")]
BurnIn = Annotated[
    str,
    typer.Option(
        metavar="auto|N",
        help="Draws to drop from each chain. auto drops only a clear transient, "
        "and takes a run's range from its verdict.",
    ),
]


def summary(
    sources: Sources,
    all: Annotated[bool, typer.Option("--all", help="Add the classical tests.")] = False,
    burn_in: BurnIn = "auto",
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    rows: Annotated[int, typer.Option(min=0, help="Most parameters to print; 0 for all.")] = 40,
    rhat: Annotated[float | None, typer.Option(help="Largest R-hat; by default 1.01.")] = None,
    ess: Annotated[float | None, typer.Option(help="Least ESS; by default 400.")] = None,
    only: Annotated[list[str] | None, typer.Option(help="Keep parameters like this.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(help="Drop parameters like this.")] = None,
    geweke_fractions: Annotated[
        tuple[float, float],
        typer.Option(metavar="FIRST LAST", help="The shares of a chain that Geweke compares."),
    ] = (0.1, 0.5),
    geweke_series: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add this parameter's Geweke z against the start point."),
    ] = None,
    format: Format = None,
    chains: Chains = None,
    monitor: MonitorOption = None,
) -> None:
    """Exact diagnostics of finished draws, and a judgement."""
    from streamdiag.analysis.sources import load
    from streamdiag.analysis.summary import summary as summarise

    given = {"rhat": rhat, "ess": ess, "only": only, "ignore": ignore}
    settings = {key: value for key, value in given.items() if value is not None}
    rule = Rule().changed(**settings) if settings else None
    draws = load(sources, format=format, chains=chains, monitor=monitor)
    result = summarise(
        draws,
        burn_in=burn_in,
        all=all,
        rule=rule,
        geweke_fractions=geweke_fractions,
    )
    result.rows, result.series = rows, geweke_series or ()
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        from rich.console import Console

        Console().print(result)


def export(
    sources: Sources,
    out: Annotated[
        Path,
        typer.Option(
            help="FILE.nc for NetCDF, FILE.csv for CSV, or a folder for mended Stan files."
        ),
    ],
    burn_in: Annotated[
        int | None, typer.Option(min=0, help="Draws to drop; by default a verdict's, or none.")
    ] = None,
    draws: Annotated[
        int | None, typer.Option(min=1, help="Where to cut each chain, burn-in included.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what is at --out.")] = False,
    format: Format = None,
    chains: Chains = None,
    monitor: MonitorOption = None,
) -> None:
    """Write draws for ArviZ, posterior or cmdstanpy."""
    from streamdiag.analysis.export import export as write

    for sentence in write(
        sources,
        out,
        burn_in=burn_in,
        draws=draws,
        force=force,
        format=format,
        chains=chains,
        monitor=monitor,
    ):
        print(printable(sentence))


@with_rule
def watch(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE",
            help="A growing file for each chain; after --, a command that writes them.",
        ),
    ],
    rule: Rule,
    pid: Annotated[
        list[int] | None, typer.Option(help="A process to signal at the verdict; may be repeated.")
    ] = None,
    signal: Annotated[str, typer.Option(help="The signal to send.")] = "TERM",
    name: Annotated[str | None, typer.Option(help="The run's name; by default the files'.")] = None,
    format: Format = None,
    monitor: MonitorOption = None,
) -> None:
    """Follow growing files, and stop their samplers at the verdict.

    Give the samplers by --pid, or launch one: streamdiag watch FILE... -- COMMAND
    """
    from streamdiag.adapters.processes import Samplers, signal_named
    from streamdiag.adapters.watch import watch as follow

    # The parser drops the "--", and leaves the command at the end of the files.
    command = sys.argv[sys.argv.index("--") + 1 :] if "--" in sys.argv else []
    paths = [Path(file) for file in files[: len(files) - len(command)]]
    if not paths:
        raise InputError("Name the files before the '--': streamdiag watch FILE... -- COMMAND")
    verdict = follow(
        paths,
        Samplers(pid or (), command),
        rule,
        stop_with=signal_named(signal),
        name=name,
        format=format,
        monitor=monitor,
        say=lambda sentence: print(printable(sentence), file=sys.stderr),
    )
    finish(verdict)
