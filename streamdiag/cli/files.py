"""Commands on a sampler's files."""

import functools
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

import typer

from streamdiag.cli.options import (
    EXIT_CODES,
    AsJson,
    BurnIn,
    Clear,
    ContinueFrom,
    MonitorOption,
    Reading,
    Sequential,
    Sources,
    Until,
    finish,
    settings_in,
    with_reading,
    with_rule,
)
from streamdiag.model.draws import Draws
from streamdiag.model.errors import InputError
from streamdiag.model.names import matches
from streamdiag.model.rule import PER_PATTERN, Rule
from streamdiag.model.spec import INTERFACE, DrawSpec
from streamdiag.model.text import printable

_SUMMARY_SETTINGS = ("rhat", "ess", "within", "mcse", "quantiles", "only", "ignore")
# As for `wait`, where 7 says that the draws ended without passing.
_JUDGEMENT_CODES = EXIT_CODES | {"not_converged": EXIT_CODES["ended"], "doubtful": 9}


@functools.partial(with_rule, names=_SUMMARY_SETTINGS, panel="What is judged")
@with_reading
def summary(
    sources: Sources,
    reading: Reading,
    settings: dict[str, Any],
    all: Annotated[
        bool, typer.Option("--all", help="Add coda's classical tests, and multivariate figures.")
    ] = False,
    burn_in: BurnIn = "auto",
    until: Until = None,
    as_json: AsJson = False,
    check: Annotated[
        bool,
        typer.Option(
            "--check", help="Exit with 0 converged, 3 suspect, 7 not converged, 9 doubtful."
        ),
    ] = False,
    rows: Annotated[
        int, typer.Option(min=0, metavar="N", help="Most parameters to print; 0 for all.")
    ] = 40,
    max_treedepth: Annotated[
        int | None,
        typer.Option(
            min=1,
            metavar="N",
            help="The sampler's limit on tree depth, if not 10 and not in the files.",
        ),
    ] = None,
    geweke_fractions: Annotated[
        tuple[float, float],
        typer.Option(metavar="FIRST LAST", help="The shares of a chain that Geweke compares."),
    ] = (0.1, 0.5),
    geweke_series: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="Add this parameter's Geweke z at each of several burn-ins."
        ),
    ] = None,
    clear: Clear = None,
    monitor: MonitorOption = None,
    # R hands over its draws as an array, and their names as a list in JSON.
    names: Annotated[typer.FileBinaryRead | None, typer.Option(hidden=True)] = None,
) -> None:
    """Print the diagnostics of finished draws, and say whether they have converged.

    A run is judged by its own rule. --ignore and --ess tau=4000 add to that rule's patterns.
    """
    from streamdiag.analysis.sources import advised_in_keywords, load
    from streamdiag.analysis.summary import summary as summarise

    read = functools.partial(load, sources, monitor=monitor, **reading)
    draws = advised_in_keywords(read) if INTERFACE.get() == "r" else read()
    rule, unjudged = _summary_rule(draws, settings, settings_in(clear))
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


def _summary_rule(
    draws: Draws, settings: dict[str, Any], clear: list[str]
) -> tuple[Rule | None, Sequence[float]]:
    """The rule as `set` would change it, if at all, and the quantiles that are only printed."""
    own = draws.rule or Rule()
    edits = {name: value for name, value in settings.items() if name != "quantiles"}
    # Unlike `set`, `--only mu` shows mu alone, whatever else the run judged.
    clear = [*clear, "only"] if "only" in settings else clear
    rule = own.edited(edits, [*clear, "quantiles"])
    if draws.rule and edits.keys() & {"only", "ignore"}:
        rule = _without_unjudged_targets(rule, draws.names, edits)
    quantiles = settings.get("quantiles", () if "quantiles" in clear else own.quantiles)
    if rule.within or rule.mcse:
        return rule.changed(quantiles=quantiles) if settings or clear else None, ()
    return rule if edits or clear else None, quantiles


def _without_unjudged_targets(rule: Rule, names: Sequence[str], given: dict[str, Any]) -> Rule:
    """Drop a run's own targets for parameters that are now left out, which would be an error."""
    choice = Rule(only=rule.only, ignore=rule.ignore)
    spec = DrawSpec.checked(names, choice, None, warn=False, chains=1)
    judged = spec.named(spec.watched)
    for setting in PER_PATTERN:
        if isinstance(targets := getattr(rule, setting), dict):
            reached = zip(targets.items(), matches(list(targets), judged), strict=True)
            asked = given.get(setting, ())
            kept = {pattern: x for (pattern, x), found in reached if found or pattern in asked}
            rule = rule.changed(**{setting: kept or Rule.model_fields[setting].default})
    return rule


@with_reading
def export(
    sources: Sources,
    reading: Reading,
    out: Annotated[
        Path,
        typer.Option(
            metavar="PATH",
            help="FILE.nc for NetCDF, FILE.csv for CSV, or a folder for mended Stan files.",
        ),
    ],
    burn_in: Annotated[
        int | None,
        typer.Option(
            min=0,
            metavar="N",
            help="Draws to drop from each chain. Default: a run's burn-in, else 0.",
        ),
    ] = None,
    until: Until = None,
    force: Annotated[bool, typer.Option("--force", help="Replace what is at --out.")] = False,
    monitor: MonitorOption = None,
) -> None:
    """Write draws for ArviZ, posterior or cmdstanpy."""
    from streamdiag.analysis.export import export as write

    sentences = write(
        sources, out, burn_in=burn_in, draws=until, force=force, monitor=monitor, **reading
    )
    for sentence in sentences:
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
        list[int] | None,
        typer.Option(
            "--pid", metavar="PID", help="A process to signal at the verdict. May be repeated."
        ),
    ] = None,
    signal: Annotated[
        str, typer.Option(metavar="NAME", help="The signal that ends the samplers.")
    ] = "TERM",
    name: Annotated[
        str | None,
        typer.Option(
            "--name", metavar="NAME", help="The run's name. Default: from the files' names."
        ),
    ] = None,
    sequential: Sequential = False,
    continue_from: ContinueFrom = None,
    monitor: MonitorOption = None,
) -> None:
    """Follow growing files, and stop their samplers at the verdict.

    Give the samplers by --pid, or launch one: streamdiag watch FILE... -- COMMAND

    It exits with the same codes as `wait`.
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
