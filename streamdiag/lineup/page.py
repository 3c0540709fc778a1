"""The page that judges see, and its answer, in an owner-only file beside it.

An answer names its page by a hash, and answers are only ever added. So a page that is made again
never loses the answer to a copy that judges already hold, and is never scored against it.
"""

import hashlib
import os
import re
from pathlib import Path

from pydantic import BaseModel, ValidationError

from streamdiag.lineup.nulls import Lineup
from streamdiag.model.errors import InputError, needing

_ANSWERS_SUFFIX = ".answers.jsonl"
_PICK = re.compile(r"(?:(lineup-[0-9a-f]+):)?(\d{1,9})")


class LineupAnswer(BaseModel):
    page_sha256: str
    panel: int
    panels: int
    code: str = ""  # begins each line that the page gives a judge


def write_page(lineup: Lineup, name: str, out: str | Path) -> Path:
    """Write the page, and return the file beside it that holds the answer."""
    with needing("plot"):  # here, since scoring a page needs no plots
        from matplotlib.figure import Figure

        from streamdiag.views.pages import image_address, page_path, render
        from streamdiag.views.plots import draw_trace

    path, images = page_path(out), []
    for panel in lineup.panels:
        figure = Figure(figsize=(3.6, 1.7), facecolor="white")
        axes = figure.add_axes((0, 0, 1, 1))
        axes.set_axis_off()  # every panel holds the same values, so all have the same scale
        draw_trace(axes, panel)
        images.append(image_address(figure))
    count, chains, draws = lineup.panels.shape
    # Made from the pictures alone, so it tells a judge nothing more.
    code = f"lineup-{hashlib.sha256(''.join(images).encode()).hexdigest()[:6]}"
    page = render("lineup.html", name=name, chains=chains, draws=draws, images=images, code=code)
    sha256, answer_file = hashlib.sha256(page).hexdigest(), path.with_suffix(_ANSWERS_SUFFIX)
    answer = LineupAnswer(page_sha256=sha256, panel=lineup.answer, panels=count, code=code)
    with open(answer_file, "a", opener=lambda file, flags: os.open(file, flags, 0o600)) as answers:
        print(answer.model_dump_json(), file=answers)
    path.write_bytes(page)
    return answer_file


def look_up(page: Path, answer_file: Path | None = None) -> LineupAnswer:
    """The answer to a page, from `answer_file` or else from the file beside it."""
    sha256 = hashlib.sha256(page.read_bytes()).hexdigest()
    answer_file = answer_file or page.with_suffix(_ANSWERS_SUFFIX)
    remedy = "Give the page as `lineup make` wrote it, and its answer file with --answers."
    try:
        known = [
            LineupAnswer.model_validate_json(line) for line in answer_file.read_bytes().splitlines()
        ]
    except FileNotFoundError, ValidationError:
        raise InputError(f"{answer_file} is missing, or is not an answer file. {remedy}") from None
    for answer in known:
        if answer.page_sha256 == sha256:
            return answer
    raise InputError(f"{answer_file} has no answer for {page}. {remedy}")


def read_picks(text: str, answer: LineupAnswer) -> list[int]:
    """The panels in judges' lines, or in bare numbers. A line from another page is refused."""
    picks = []
    for word in text.replace(",", " ").split():
        if not (pick := _PICK.fullmatch(word)):
            raise InputError(
                f"{word!r:.80} is not a pick. Give the lines that the page gave the judges, or "
                "panel numbers, as in: 7 7 12"
            )
        if pick[1] and pick[1] != answer.code:
            raise InputError(
                f"{word} was picked on another page, whose answer may differ. Score it against "
                "the copy that its judge saw."
            )
        picks.append(int(pick[2]))
    return picks
