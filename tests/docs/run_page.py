"""Runs one page's examples for test_pages.py, which gives them as JSON, and then its log's path.

The Python examples of a page share their variables, as in a notebook.
"""

import inspect
import itertools
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from given import GIVEN


def in_kind(text):
    """The words, without the numbers, marks and spacing that differ from run to run."""
    text = re.sub(r"\d{8}-\d{6}-[0-9a-f]{6}|\b[kMG]B\b", "_", text)  # ids and units of size
    return " ".join(re.sub(r"(?<![\w\[])-?\d[\d,.]*(e[-+]\d+)?\*?", "0", text).split())


def run(example, place, variables):
    code = example["code"]
    if example["language"] == "sh":
        subprocess.run(["bash", "-e", "-o", "pipefail", "-c", code], check=True)
    elif example["language"] == "r":
        Path("example.R").write_text(variables.get("R_SETUP", "") + code)
        subprocess.run([*variables.get("RSCRIPT", ["Rscript"]), "example.R"], check=True)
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
