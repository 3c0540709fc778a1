"""Commands on a sampler's files."""

import functools
import inspect
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer

from streamdiag.cli.options import EXIT_CODES, MonitorOption, finish, with_rule
from streamdiag.model.errors import InputError
from streamdiag.model.rule import Rule
from streamdiag.model.spec import INTERFACE
from streamdiag.model.text import printable

Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="A run, or a sampler's files.")
]
BurnIn = Annotated[
    str,
    typer.Option(
        metavar="auto|N",
        help="Draws to drop from each chain. auto drops only a clear transient, "
        "and takes a run's range from its verdict.",
    ),
]
Until = Annotated[
    str | None,
    typer.Option(
        "--draws",
        metavar="N|all",
        help="Where to cut each chain, burn-in included; by default at a run's verdict.",
    ),
]
Reading = dict[str, Any]  # the fields of `ReadOptions`

_COLUMN = "NAME|N|none"
_READING_FLAGS: dict[str, tuple[type, str, str]] = {
    "chains": (int, "N", "How many chains there are."),
    "walkers": (int, "N", "How many walkers take turns in the rows; 1 for a single chain."),
    "chain_column": (str, _COLUMN, "The column that labels the chains."),
    "counter": (str, _COLUMN, "The column that counts iterations."),
    "weights": (str, _COLUMN, "The column that says how often each row repeats."),
    "delimiter": (str, "CHAR|tab|space", "What parts the cells."),
    "decimal": (str, ".|,", "The decimal mark."),
    "format": (str, "NAME", "The format, if it is not recognised, such as stan, coda or getdist."),
}
_SUMMARY_SETTINGS = ("rhat", "ess", "within", "mcse", "quantiles", "only", "ignore")
# As for `wait`, where 7 says that the draws ended without passing.
_JUDGEMENT_CODES = EXIT_CODES | {"not_converged": EXIT_CODES["ended"], "doubtful": 9}


def with_reading(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `reading` parameter with the flags that say how to read a table."""
    own = dict(inspect.signature(command).parameters)
    del own["reading"]
    names = [name for name in _READING_FLAGS if name not in own]

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        command(reading={name: given.pop(name) for name in names}, **given)

    for name in names:
        kind, metavar, help = _READING_FLAGS[name]
        least = 1 if kind is int else None
        flag = typer.Option(
            metavar=metavar, help=help, min=least, rich_help_panel="Reading a table"
        )
        own[name] = inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, flag],
        )
    wrapper.__signature__ = inspect.Signature(list(own.values()))  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: parameter.annotation for name, parameter in own.items()}
    return wrapper


@functools.partial(with_rule, names=_SUMMARY_SETTINGS)
@with_reading
def summary(
    sources: Sources,
    reading: Reading,
    settings: dict[str, Any],
    all: Annotated[
        bool, typer.Option("--all", help="Add classical and multivariate figures.")
    ] = False,
    burn_in: BurnIn = "auto",
    until: Until = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")] = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Exit with 0 converged, 3 suspect, 7 not converged, 9 doubtful."
        ),
    ] = False,
    rows: Annotated[int, typer.Option(min=0, help="Most parameters to print; 0 for all.")] = 40,
    max_treedepth: Annotated[
        int | None,
        typer.Option(min=1, help="The sampler's limit, if it is not 10 and the files do not say."),
    ] = None,
    geweke_fractions: Annotated[
        tuple[float, float],
        typer.Option(metavar="FIRST LAST", help="The shares of a chain that Geweke compares."),
    ] = (0.1, 0.5),
    geweke_series: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Add this parameter's Geweke z against the start point."),
    ] = None,
    monitor: MonitorOption = None,
    # R hands over its draws as an array, and their names as a list in JSON.
    names: Annotated[typer.FileBinaryRead | None, typer.Option(hidden=True)] = None,
) -> None:
    """Exact diagnostics of finished draws, and a judgement."""
    from streamdiag.analysis.sources import advised_in_keywords, load
    from streamdiag.analysis.summary import summary as summarise

    read = functools.partial(load, sources, monitor=monitor, **reading)
    draws = advised_in_keywords(read) if INTERFACE.get() == "r" else read()
    own = draws.rule or Rule()
    is_precise = own.within or own.mcse or settings.keys() & {"within", "mcse"}
    unjudged = () if is_precise else settings.pop("quantiles", ())
    rule = own.changed(**settings) if settings else None
    result = summarise(
        draws,
        json.load(names) if names else None,
        burn_in=burn_in,
        until=until,
        all=all,
        rule=rule,
        quantiles=unjudged,
        max_treedepth=max_treedepth,
        geweke_fractions=geweke_fractions,
    )
    result.rows, result.series = rows, geweke_series or ()
    if as_json:
        print(json.dumps(result.to_dict()))
    else:
        from rich.console import Console

        Console().print(result)
    if check:
        raise typer.Exit(_JUDGEMENT_CODES[result.judgement.status])


@with_reading
def export(
    sources: Sources,
    reading: Reading,
    out: Annotated[
        Path,
        typer.Option(
            help="FILE.nc for NetCDF, FILE.csv for CSV, or a folder for mended Stan files."
        ),
    ],
    burn_in: Annotated[
        int | None, typer.Option(min=0, help="Draws to drop; by default a verdict's, or none.")
    ] = None,
    until: Until = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what is at --out.")] = False,
    monitor: MonitorOption = None,
) -> None:
    """Write draws for ArviZ, posterior or cmdstanpy."""
    from streamdiag.analysis.export import export as write

    for sentence in write(
        sources,
        out,
        burn_in=burn_in,
        draws=until,
        force=force,
        monitor=monitor,
        **reading,
    ):
        print(printable(sentence))


@with_rule
@with_reading
def watch(
    files: Annotated[
        list[str],
        typer.Argument(
            metavar="FILE",
            help="A growing file for each chain, or a quoted glob or a folder with --chains; "
            "after --, a command that writes them.",
        ),
    ],
    rule: Rule,
    reading: Reading,
    pid: Annotated[
        list[int] | None, typer.Option(help="A process to signal at the verdict; may be repeated.")
    ] = None,
    signal: Annotated[str, typer.Option(help="The signal to send.")] = "TERM",
    name: Annotated[str | None, typer.Option(help="The run's name; by default the files'.")] = None,
    sequential: Annotated[
        bool, typer.Option("--sequential", help="The chains run one after another.")
    ] = False,
    continue_from: Annotated[
        str | None,
        typer.Option(metavar="RUN", help="Begin with this run's draws; the files go on."),
    ] = None,
    monitor: MonitorOption = None,
) -> None:
    """Follow growing files, and stop their samplers at the verdict.

    Give the samplers by --pid, or launch one: streamdiag watch FILE... -- COMMAND
    """
    from streamdiag.adapters.processes import Samplers, signal_named
    from streamdiag.adapters.watch import watch as follow
    from streamdiag.formats.options import ReadOptions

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
        sequential=sequential,
        options=ReadOptions(**reading),
        continue_from=continue_from,
        monitor=monitor,
        say=lambda sentence: print(printable(sentence), file=sys.stderr),
    )
    finish(verdict)
