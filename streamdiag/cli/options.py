"""What commands share: arguments, the flags of the rule and of reading a table, and exit codes."""

import contextlib
import functools
import inspect
import re
import signal
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from streamdiag.model.errors import AbandonedError, InputError
from streamdiag.model.rule import PER_PATTERN, Rule, as_seconds, parse_setting
from streamdiag.model.text import printable
from streamdiag.model.verdict import Verdict

# 1 is any error, and 2 a wrong command line.
EXIT_CODES = {
    "converged": 0,
    "suspect": 3,
    "out_of_budget": 4,
    "failed": 5,
    "stopped": 6,
    "ended": 7,
}
ABANDONED = 8
TIMED_OUT = 124

MonitorOption = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        help="A monitor's connection file. Default: STREAMDIAG_MONITOR, else your local monitor.",
    ),
]
RunArgument = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's name (the newest of that name) or id.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print every figure as JSON.")]
Sequential = Annotated[bool, typer.Option("--sequential", help="The chains run one after another.")]
ContinueFrom = Annotated[
    str | None,
    typer.Option(metavar="RUN", help="Begin with an earlier run's draws, and add the new ones."),
]
KeepWaiting = Annotated[
    bool, typer.Option("--keep-waiting", help="If all samplers have gone, wait for one to rejoin.")
]
NextRun = Annotated[
    bool, typer.Option("--next", help="RUN is the name of a run that has not begun yet.")
]
Clear = Annotated[
    list[str] | None,
    typer.Option(metavar="SETTING", help="First put this setting of the rule back to its default."),
]
Sources = Annotated[
    list[str], typer.Argument(metavar="SOURCE", help="A run's name or id, or a sampler's files.")
]
BurnIn = Annotated[
    str,
    typer.Option(
        metavar="auto|N",
        help="Draws to drop from the start of each chain. auto drops only a clear approach from a "
        "distant start, or a run's own burn-in.",
    ),
]
Until = Annotated[
    str | None,
    typer.Option(
        "--draws",
        metavar="N|all",
        help="Where each chain ends, counting its burn-in. Default: a run's verdict, else all.",
    ),
]
Reading = dict[str, Any]  # the fields of `ReadOptions`

Command = Callable[..., None]

_COLUMN = "NAME|N|none"
_READING_FLAGS: dict[str, tuple[type, str, str]] = {
    "chains": (int, "N", "How many chains there are."),
    "walkers": (int, "N", "How many walkers take turns in the rows; 1 for a single chain."),
    "chain_column": (str, _COLUMN, "The column that labels the chains."),
    "counter": (str, _COLUMN, "The column that counts iterations."),
    "weights": (str, _COLUMN, "The column that says how often each row repeats."),
    "delimiter": (str, "CHAR|tab|space", "The character between cells."),
    "decimal": (str, ".|,", "The decimal mark."),
    "format": (str, "NAME", "The format, such as stan or coda, if it is not recognised."),
}
# The type and metavar of each setting whose flag takes text. Others have the setting's own type.
_TEXT_FLAGS: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(PER_PATTERN, (list[str], "[PATTERN=]VALUE")),
    **dict.fromkeys(("only", "ignore"), (list[str], "PATTERN")),
    "quantiles": (list[str], "P,P"),
    "max_time": (str, "TIME"),
}


def with_reading(command: Command) -> Command:
    """Replace a command's `reading` parameter with the flags that say how to read a table."""
    flags = {}
    for name, (kind, metavar, help) in _READING_FLAGS.items():
        if name not in inspect.signature(command).parameters:
            least, panel = 1 if kind is int else None, "Reading a table"
            option = typer.Option(metavar=metavar, help=help, min=least, rich_help_panel=panel)
            flags[name] = Annotated[kind | None, option]
    return _with_flags(command, "reading", flags, dict)


def with_rule(
    command: Command,
    names: Collection[str] = tuple(Rule.model_fields),
    *,
    panel: str = "Stop rule",
    show_defaults: bool = True,
) -> Command:
    """Replace a command's `rule` or `settings` parameter with a flag for each setting of `Rule`.

    `names` narrows the flags to some settings. `settings` gets only those that were given.
    """

    def settings(given: dict[str, Any]) -> dict[str, Any]:
        return {name: _setting(name, value) for name, value in given.items() if value is not None}

    flags = {name: _rule_flag(name, panel, show_defaults) for name in names}
    if "rule" in inspect.signature(command).parameters:
        return _with_flags(command, "rule", flags, lambda given: Rule(**settings(given)))
    return _with_flags(command, "settings", flags, settings)


def _with_flags(
    command: Command,
    replaced: str,
    flags: Mapping[str, Any],
    combine: Callable[[dict[str, Any]], object],
) -> Command:
    """Show Typer these annotated `flags` in place of one parameter, which gets them combined."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        combined = combine({name: given.pop(name) for name in flags})
        command(**given, **{replaced: combined})

    parameters = [p for p in inspect.signature(command).parameters.values() if p.name != replaced]
    parameters += [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in flags.items()
    ]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _rule_flag(name: str, panel: str, show_default: bool) -> Any:
    field = Rule.model_fields[name]
    number = "N" if field.annotation in (int, int | None) else "VALUE"
    kind, metavar = _TEXT_FLAGS.get(name, (field.annotation, number))
    help = re.sub(r"\b(min_draws|within|mcse)\b", r"--\1", field.description or "").replace(
        "_", "-"
    )
    if metavar == "PATTERN":
        help += " May be repeated."
    if show_default and field.default:
        help += " On by default." if field.default is True else f" Default: {field.default:g}."
    option = typer.Option(help=help, metavar=metavar, rich_help_panel=panel)
    return Annotated[kind | None, option]


def _setting(name: str, given: Any) -> Any:
    """As `Rule` takes it. In `--ess 1000 --ess tau=4000`, the bare value is for all the rest."""
    if name in PER_PATTERN and not any("=" in text for text in given):
        return given[-1]
    return parse_setting(name, ", ".join(given)) if name in ("quantiles", *PER_PATTERN) else given


def settings_in(clear: list[str] | None) -> list[str]:
    """The settings that `--clear` names, each spelt as a flag or as in Python."""
    return [name.strip("- ").replace("-", "_") for text in clear or () for name in text.split(",")]


def seconds_in(flag: str, given: str) -> float:
    """A time with its unit. A bare 7, meant as days, must not be taken for seconds."""
    with contextlib.suppress(ValueError):
        if isinstance(seconds := as_seconds(given), float):
            return seconds
    raise InputError(f"{flag} is {given!r:.80}. Give a time with its unit: 30s, 90m, 12h or 7d.")


def finish(verdict: Verdict) -> NoReturn:
    """Print a verdict and exit with its code."""
    print(verdict)
    raise typer.Exit(EXIT_CODES[verdict.status])


def finish_abandoned(error: AbandonedError) -> NoReturn:
    print(f"abandoned: {printable(str(error))}")
    raise typer.Exit(ABANDONED) from None


def exit_cleanly_on(*signals: signal.Signals) -> None:
    """Make these signals raise `SystemExit`, so that `finally` blocks run. nohup is respected."""
    for number in signals:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda caught, _: sys.exit(128 + caught))
