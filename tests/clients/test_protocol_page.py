"""docs/protocol.md against the monitor that it describes."""

import re
import subprocess
import sys
from typing import get_args

import pytest
from support import ROOT, cli

import streamdiag as sd
from streamdiag.model import record as model
from streamdiag.model import spec
from streamdiag.wire import connection, messages

PAGE = (ROOT / "docs/protocol.md").read_text()


def test_the_page_s_own_client_reaches_the_verdict_of_replay():
    (code,) = re.findall(r"```python\n(.*?)```", PAGE, re.S)
    command = [sys.executable, "-c", code, cli("connection").stdout.strip()]
    printed = subprocess.run(command, capture_output=True, text=True, timeout=60).stdout
    expected = sd.replay(sd.open("by-hand").draws(all=True))
    assert printed == f"converged {expected.burn_in} {expected.draws}\n"


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("columns of a run", model.MOST_COLUMNS),
        ("chains of a run", model.MOST_CHAINS),
        ("chains times columns", model.MOST_SERIES),
        ("runs with samplers on a monitor", model.MOST_LIVE_RUNS),
        ("a name or pattern", model.LONGEST_NAME),
        ("in `ignore`", model.MOST_PATTERNS),
        ("bytes in a frame", model.LARGEST_FRAME),
        ("in `error`", messages.LONGEST_ERROR),
        ("one `read`", messages.MOST_READ_VALUES),
    ],
)
def test_the_stated_limits_are_the_real_ones(words, limit):
    assert f"{words} | {limit:,} |" in PAGE


def test_every_message_field_and_code_is_named():
    kinds = [*get_args(messages.Request), *get_args(messages.Reply)]
    records = [*kinds, spec.RunSpec, sd.Rule, sd.Verdict, sd.Blocker, connection.ConnectionInfo]
    words = {field for record in records for field in record.model_fields}
    words |= {kind.model_fields["type"].default for kind in kinds} | set(get_args(messages.Code))
    assert words - set(re.findall(r"`(\w+)`", PAGE)) == set()
