"""Runs one page's examples for test_pages.py, which gives them as JSON, and then its log's path.

The examples of a page share their variables, as in one Python or R session.
"""

import functools
import inspect
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from given import GIVEN
from support import eventually

# Runs example.R for each line of its input, and deletes it to say that it is done.
R_LOOP = """local({
  input <- file("stdin", "r")
  while (length(readLines(input, 1))) {
    source("example.R", print.eval = TRUE)
    unlink("example.R")
  }
})"""


@functools.cache
def r_session(*command):
    Path("loop.R").write_text(R_LOOP)
    return subprocess.Popen([*command, "loop.R"], stdin=subprocess.PIPE, bufsize=0)


def run_in_r(session, code):
    (file := Path("example.R")).write_text(code)
    session.stdin.write(b"\n")
    eventually(lambda: not file.exists() or session.poll() is not None, timeout=600)
    assert not file.exists(), "R has failed."


def in_kind(text):
    """The words, without the numbers, marks and spacing that differ from run to run."""
    text = re.sub(r"\d{8}-\d{6}-[0-9a-f]{6}|\b[kMG]B\b", "_", text)  # ids and units of size
    return " ".join(re.sub(r"(?<![\w\[])-?\d[\d,.]*(e[-+]\d+)?\*?", "0", text).split())


def run(example, place, variables):
    code = example["code"]
    if example["language"] == "sh":
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", code], check=True)
    elif example["language"] == "r":
        run_in_r(r_session(*variables["RSCRIPT"]), variables.pop("R_SETUP", "") + code)
    elif "__main__" in code:  # worker processes must be able to import it
        Path("example.py").write_text(code)
        subprocess.run([sys.executable, "example.py"], check=True)
    else:
        exec(compile("\n" * example["line"] + code, place, "exec"), variables)


def main(page, examples, log):
    variables = {"__name__": "example"}
    for section, group in itertools.groupby(examples, lambda example: example["section"]):
        setup = GIVEN.get(f"{page}#{section}", dict)()
        has_check = inspect.isgenerator(setup)
        variables |= (next(setup) if has_check else setup) or {}
        log.read()
        all_printed = ""
        for example in group:
            run(example, page, variables)
            all_printed += (printed := log.read())
            for line in example["output"]:
                if line.strip() != "..." and in_kind(line) not in in_kind(printed):
                    sys.exit(f"{page}:{example['line']} did not print: {line}")
        if has_check:
            try:
                setup.send(all_printed)
            except StopIteration:
                continue


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    with Path(sys.argv[2]).open() as printed:
        try:
            main(**json.loads(sys.argv[1]), log=printed)
        except pytest.skip.Exception as skip:  # a sampler or a program is not installed
            print(skip.msg.removesuffix(" is missing"))
            sys.exit(77)
