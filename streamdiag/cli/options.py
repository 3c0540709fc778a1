"""What commands share: the monitor option, the rule's flags, and exit codes."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from streamdiag.model.errors import InputError
from streamdiag.model.rule import PER_PATTERN, Rule, as_seconds, parse_setting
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
    typer.Option(help="A monitor's connection file. Default: STREAMDIAG_MONITOR, else your own."),
]
RunArgument = Annotated[str, typer.Argument(help="A run's name (the newest of that name) or id.")]

_LISTS = ("only", "ignore", "quantiles", *PER_PATTERN)
_FLAG_TYPES: dict[str, Any] = dict.fromkeys(_LISTS, list[str]) | {"max_time": str}
_METAVARS = dict.fromkeys(PER_PATTERN, "[PATTERN=]VALUE") | {"quantiles": "P,P"}


def with_rule(
    command: Callable[..., None], names: Collection[str] = tuple(Rule.model_fields)
) -> Callable[..., None]:
    """Replace a command's `rule` or `settings` parameter with a flag for each setting of `Rule`.

    `names` narrows the flags to some settings. `settings` gets only those that were given.
    """
    parameters = inspect.signature(command).parameters

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        flags = {name: given.pop(name) for name in names}
        settings = {name: _setting(name, x) for name, x in flags.items() if x is not None}
        if "rule" in parameters:
            command(rule=Rule(**settings), **given)
        else:
            command(settings=settings, **given)

    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                (_FLAG_TYPES.get(name) or field.annotation or str) | None,
                typer.Option(
                    help=field.description,
                    metavar=_METAVARS.get(name),
                    rich_help_panel="Stop rule",
                    show_default=str(field.default) if field.default else False,
                ),
            ],
        )
        for name, field in Rule.model_fields.items()
        if name in names
    ]
    taken = [p for p in parameters.values() if p.name not in ("rule", "settings")] + flags
    wrapper.__signature__ = inspect.Signature(taken)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in taken}
    return wrapper


def _setting(name: str, given: Any) -> Any:
    """As `Rule` takes it. In `--ess 1000 --ess tau=4000`, the bare value is for all the rest."""
    if name in PER_PATTERN and not any("=" in text for text in given):
        return given[-1]
    return parse_setting(name, ", ".join(given)) if name in ("quantiles", *PER_PATTERN) else given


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
