"""The `streamdiag` command. Command modules import what is heavy inside their functions."""

import gc
import os
import sys
import warnings
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand, TyperGroup, TyperOption

from streamdiag.cli import clients, files, notify, rm, runs, visual
from streamdiag.cli.options import Command
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.spec import INTERFACE
from streamdiag.model.text import printable


def _tidy_help(command: TyperCommand | TyperGroup, context: Any) -> None:
    """Typer shows Python's types: `<bool>` after a flag, and `<list[str]>` after an argument."""
    for parameter in command.get_params(context):
        if isinstance(parameter, TyperArgument):
            parameter.display_type_rich = lambda ctx: None  # type: ignore[method-assign]
        elif isinstance(parameter, TyperOption) and parameter.is_flag:
            parameter.metavar = ""


class _Command(TyperCommand):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy_help(self, ctx)
        super().format_help(ctx, formatter)


class _Group(TyperGroup):
    def format_help(self, ctx: Any, formatter: Any) -> None:
        _tidy_help(self, ctx)
        super().format_help(ctx, formatter)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        print(f"streamdiag {version('streamdiag')}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Options that come before any command."""


app = typer.Typer(
    cls=_Group,
    callback=_options,
    help="Live MCMC diagnostics that stop your samplers when the draws are good enough.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


_PANELS: dict[str, list[Command]] = {
    "Live runs": [
        *(runs.demo, runs.status, visual.top, runs.events, runs.wait),
        *(notify.notify, runs.set_rule, runs.stop, rm.rm),
    ],
    "Any sampler's output": [files.summary, files.watch, clients.pipe, files.export, visual.report],
    "The monitor": [runs.serve, clients.connection, runs.deliver],
}
for _panel, _commands in _PANELS.items():
    for _command in _commands:
        app.command("set" if _command is runs.set_rule else None, rich_help_panel=_panel)(_command)
app.add_typer(visual.lineup, name="lineup", cls=_Group, rich_help_panel="Any sampler's output")
for _info in (*app.registered_commands, *visual.lineup.registered_commands):
    _info.cls = _Command


def main() -> None:
    # The R package runs these commands for its users, who should get advice in R's terms.
    INTERFACE.set("r" if os.environ.get("STREAMDIAG_INTERFACE") == "r" else "command")
    warnings.showwarning = lambda text, *_, **__: print(
        f"Warning: {printable(str(text))}", file=sys.stderr
    )
    try:
        app(prog_name="streamdiag")
    except (StreamdiagError, OSError) as error:
        lines = map(printable, str(error).split("\n"))
        sys.exit("Error: " + "\n".join(lines))
    finally:
        gc.freeze()  # so that exit does not wait for a garbage collection of numba's objects
