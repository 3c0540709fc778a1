"""The `streamdiag` command. Command modules import what is heavy inside their functions."""

import sys

import typer

from streamdiag.errors import StreamdiagError
from streamdiag.text import printable

app = typer.Typer(
    help="Live MCMC diagnostics that stop your samplers when the draws are good enough.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


@app.callback()
def _group() -> None:
    """Keep every command a subcommand."""


def main() -> None:
    try:
        app(prog_name="streamdiag")
    except (StreamdiagError, OSError) as error:
        lines = map(printable, str(error).split("\n"))
        sys.exit("Error: " + "\n".join(lines))
