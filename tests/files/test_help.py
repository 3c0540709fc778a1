"""The help of every command."""

import re

import pytest
import typer
from typer.testing import CliRunner

from streamdiag.cli import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize(
    "command", ["", *COMMANDS, *(f"lineup {name}" for name in COMMANDS["lineup"].commands)]
)
def test_help_shows_no_python_type(command):
    shown = CliRunner().invoke(app, [*command.split(), "--help"]).output
    assert "Usage" in shown
    assert re.findall(r"<\w.*>", shown) == []
