"""What commands share: the monitor option, the rule's flags, and exit codes."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from streamdiag.model.errors import InputError
from streamdiag.model.rule import Rule, as_seconds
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

_FLAG_TYPES: dict[str, Any] = {"only": list[str], "ignore": list[str], "max_time": str}


def with_rule(command: Callable[..., None]) -> Callable[..., None]:
    """Replace a command's `rule` parameter with a flag for each setting of `Rule`."""

    @functools.wraps(command)
    def wrapper(**given: Any) -> None:
        settings = {name: given.pop(name) for name in Rule.model_fields}
        command(rule=Rule(**{k: x for k, x in settings.items() if x is not None}), **given)

    flags = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[
                (_FLAG_TYPES.get(name) or field.annotation or str) | None,
                typer.Option(
                    help=field.description,
                    rich_help_panel="Stop rule",
                    show_default=str(field.default) if field.default else False,
                ),
            ],
        )
        for name, field in Rule.model_fields.items()
    ]
    own = [p for p in inspect.signature(command).parameters.values() if p.name != "rule"]
    parameters = [*own, *flags]
    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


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
