"""The page that judges see, and its answer, in an owner-only file beside it.

An answer names its page by a hash, and answers are only ever added. So a page that is made again
never loses the answer to a copy that judges already hold, and is never scored against it.
"""

import hashlib
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from streamdiag.lineup.nulls import Lineup
from streamdiag.model.errors import InputError, needing

_ANSWERS_SUFFIX = ".answers.jsonl"


class LineupAnswer(BaseModel):
    page_sha256: str
    panel: int
    panels: int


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
    page = render("lineup.html", name=name, chains=chains, draws=draws, images=images)
    sha256, kept_in = hashlib.sha256(page).hexdigest(), path.with_suffix(_ANSWERS_SUFFIX)
    answer = LineupAnswer(page_sha256=sha256, panel=lineup.answer, panels=count)
    with open(kept_in, "a", opener=lambda file, flags: os.open(file, flags, 0o600)) as answers:
        print(answer.model_dump_json(), file=answers)
    path.write_bytes(page)
    return kept_in


def look_up(page: Path, kept_in: Path | None = None) -> LineupAnswer:
    """The answer to a page, from `kept_in` or else from the file beside it."""
    sha256 = hashlib.sha256(page.read_bytes()).hexdigest()
    kept_in = kept_in or page.with_suffix(_ANSWERS_SUFFIX)
    remedy = "Give the page as `lineup make` wrote it, and its answer file with --answers."
    try:
        known = [
            LineupAnswer.model_validate_json(line) for line in kept_in.read_bytes().splitlines()
        ]
    except (FileNotFoundError, ValidationError):
        raise InputError(f"{kept_in} is missing, or is not an answer file. {remedy}") from None
    for answer in known:
        if answer.page_sha256 == sha256:
            return answer
    raise InputError(f"{kept_in} has no answer for {page}. {remedy}")
