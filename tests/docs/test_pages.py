"""Every example in the manual is run as it is printed, and every link leads somewhere.

A page's examples run in order, against a wheel built from the checkout, in an empty folder and
home. Their network has only loopback. `given.py` sets up what each section assumes.

A comment directly above a block, which readers do not see, changes what is done with it:

    <!-- not run: REASON -->           the block cannot run here
    <!-- run by PATH::TEST -->         another test or script runs it
    <!-- not run "TEXT": REASON -->    either of those, for just the lines that have TEXT
    <!-- run by PATH::TEST "TEXT" -->
    <!-- slow: REASON -->              it is run only if STREAMDIAG_TEST_SLOW is set
    <!-- output -->                    the example before this `text` block prints each of its lines

A `console` block has commands after `$ `, and their output. Output is compared without its numbers,
and a line of `...` stands for what is left out.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import unquote

import pytest
from markdown_it import MarkdownIt
from platformdirs import user_cache_dir
from support import ROOT, RUNS_SLOW, missing, need_module, need_program

PAGES = [
    str(path.relative_to(ROOT))
    for pattern in ("README.md", "docs/*.md", "clients/**/README.md")
    for path in sorted(ROOT.glob(pattern))
]
LANGUAGES = ("python", "sh", "console", "r")
NOT_RUN = re.compile(r'(?:not run|slow)(?: "(?P<text>[^"]+)")?: \S.*', re.S)
RUN_BY = re.compile(r'run by (?P<path>[^\s:]+)(?:::(?P<test>\w+))?(?:\s+"(?P<text>[^"]+)")?')
# Ending the first process of a PID namespace ends whatever an example has left running.
ISOLATED = "--map-root-user --net --uts --pid --fork --kill-child --mount-proc"
LOOPBACK = 'ip link set lo up && hostname localhost && "$@"; exit $?'


def tokens_of(text):
    return MarkdownIt().enable("table").parse(text)


def anchor(heading):
    """As GitHub makes it."""
    words = "".join(child.content for child in heading.children)
    return re.sub(r"[^\w\- ]", "", words.lower()).replace(" ", "-")


def without_marked_lines(code, marks):
    lines = code.splitlines(keepends=True)
    for mark in marks:
        found = NOT_RUN.fullmatch(mark) or RUN_BY.fullmatch(mark)
        assert found, f"unknown mark: {mark}"
        if found.re is RUN_BY:
            path, test = ROOT / found["path"], found["test"]
            assert path.is_file(), f"no such file: {mark}"
            assert not test or f"def {test}(" in path.read_text(), f"no such test: {mark}"
        if mark.startswith("slow") and RUNS_SLOW:
            continue
        text = found["text"] or ""
        assert any(text in line for line in lines), f"no line matches: {mark}"
        lines = ["\n" if text in line else line for line in lines]
    return "".join(lines)


def examples_in(text):
    """What there is to run: each block's section, line, language, code and lines of output."""
    examples, marks, section, tokens = [], [], "", tokens_of(text)
    for index, token in enumerate(tokens):
        if token.type == "html_block" and token.content.startswith("<!--"):
            marks += re.findall(r"<!--\s*(.*?)\s*-->", token.content, re.S)
            continue
        if token.type == "heading_open":
            section = anchor(tokens[index + 1])
        if token.type not in ("fence", "code_block"):
            assert not marks, f"no block follows {marks}"
        elif marks == ["output"]:
            examples[-1]["output"] += token.content.splitlines()
        elif token.info != "text" and (code := without_marked_lines(token.content, marks)).strip():
            line, language, output = token.map[0] + 1, token.info, []
            assert language in LANGUAGES, f"the block at line {line} is neither run nor marked"
            if language == "console":
                output = [row for row in code.splitlines() if not row.startswith("$ ")]
                language, code = "sh", "".join(re.findall(r"^\$ (.*\n)", code, re.M))
            place = {"section": section, "line": line}
            examples.append({**place, "language": language, "code": code, "output": output})
        marks = []
    return examples


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """The folder in which a wheel of the checkout is installed."""
    need_module("hatchling")
    folder = tmp_path_factory.mktemp("wheel")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-index", "--no-deps"]
    subprocess.run([*pip, "--no-build-isolation", "--target", folder, ROOT], check=True)
    # This spares compiling the kernels again. numba passes over any whose source differs.
    for kernel in ROOT.glob("streamdiag/**/__pycache__/*.nb[ic]"):
        (cache := folder / kernel.parent.relative_to(ROOT)).mkdir(exist_ok=True)
        shutil.copy(kernel, cache)
    return folder


@pytest.fixture
def follow(wheel, tmp_path):
    """Runs a page's examples, and gives the exit code with all that they printed."""
    isolated = [need_program("unshare"), *ISOLATED.split(), "sh", "-c", LOOPBACK, "sh"]
    if subprocess.run([*isolated, "true"], capture_output=True).returncode:
        missing("permission to make namespaces")
    (home := tmp_path / "home").mkdir()
    (folder := tmp_path / "work").mkdir()
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STREAMDIAG", "XDG"))}
    environment = inherited | {
        "HOME": str(home),
        "PYTHONPATH": f"{wheel}:{ROOT / 'tests'}",
        "PATH": f"{wheel / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}",
        "COLUMNS": "80",
        # Compiled models and the list of fonts stay cached.
        "XDG_CACHE_HOME": user_cache_dir(),
        "PYTENSOR_FLAGS": f"base_compiledir={Path.home() / '.pytensor'}",
    }

    def run(page, text):
        order = json.dumps({"page": page, "examples": examples_in(text)})
        command = [*isolated, sys.executable, Path(__file__).with_name("run_page.py"), order]
        with (log := tmp_path / "printed").open("a") as printed:
            streams = {"stdin": subprocess.DEVNULL, "stdout": printed, "stderr": printed}
            done = subprocess.run(
                [*command, log], cwd=folder, env=environment, timeout=900, **streams
            )
        return done.returncode, log.read_text()

    return run


@pytest.mark.parametrize("page", PAGES)
def test_the_examples_run_and_print_what_the_page_shows(page, follow):
    text = (ROOT / page).read_text()
    if examples_in(text):
        code, printed = follow(page, text)
        if code == 77:
            missing(printed.splitlines()[-1])
        assert code == 0, printed
        assert "Traceback" not in printed, printed


def test_examples_have_the_wheel_and_only_loopback_and_wrong_output_fails(follow, wheel):
    code, printed = follow(
        "page.md",
        "```python\nimport socket, streamdiag\nprint(streamdiag.__file__)\n"
        "print([name for _, name in socket.if_nameindex()])\n```\n"
        "```console\n$ echo failed at 12\nfailed at 1,024\n```\n"
        "```console\n$ echo failed\nconverged\n```\n",
    )
    assert printed.startswith(f"{wheel}/streamdiag/__init__.py\n['lo'")
    assert code == 1
    assert printed.endswith("page.md:10 did not print: converged\n")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("```bash\nls\n```", "neither run nor marked"),
        ("    ls", "neither run nor marked"),
        ("<!-- not run -->\n```sh\nls\n```", "unknown mark"),
        ('<!-- not run "top": it needs a screen -->\n```sh\nls\n```', "no line matches"),
        ("<!-- run by tests/support.py::test_none -->\n```sh\nls\n```", "no such test"),
        ("<!-- not run: it needs Slurm -->\nText.", "no block follows"),
    ],
)
def test_a_block_is_left_out_only_with_a_sound_mark(text, cause):
    with pytest.raises(AssertionError, match=cause):
        examples_in(text)


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_relative_links_and_anchors_resolve(page):
    path, broken = ROOT / page, []
    parts = [child for token in tokens_of(path.read_text()) for child in token.children or []]
    for link in (part.attrs.get("href") or part.attrs.get("src") for part in parts):
        if link and not re.match(r"\w+:", link):
            file, _, section = unquote(link).partition("#")
            target = path.parent / file if file else path
            if not target.exists() or (section and section not in anchors_in(target)):
                broken.append(link)
    assert broken == []


def anchors_in(path):
    tokens = tokens_of(path.read_text())
    return {anchor(tokens[i + 1]) for i, token in enumerate(tokens) if token.type == "heading_open"}
