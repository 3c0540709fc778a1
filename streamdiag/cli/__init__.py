"""The `streamdiag` command. Command modules import what is heavy inside their functions."""

import gc
import os
import sys
import warnings
from collections.abc import Callable

import typer

from streamdiag.cli import clients, files, notify, rm, runs, visual
from streamdiag.model.errors import StreamdiagError
from streamdiag.model.spec import INTERFACE
from streamdiag.model.text import printable

app = typer.Typer(
    help="Live MCMC diagnostics that stop your samplers when the draws are good enough.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


_PANELS: dict[str, list[Callable[..., None]]] = {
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
app.add_typer(visual.lineup, name="lineup", rich_help_panel="Any sampler's output")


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
        gc.freeze()  # spares the interpreter a last sweep of numba's objects
