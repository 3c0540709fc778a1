"""Lineups' answers, in an owner-only file beside the page.

A line names its page by a digest, and lines are only ever added. So a page that is made again
never loses the answer to a copy that judges already hold, and is never scored against it.
"""

import hashlib
import os
from pathlib import Path

from pydantic import BaseModel, ValidationError

from streamdiag.model.errors import InputError


class Answer(BaseModel):
    page_sha256: str
    panel: int
    panels: int


def beside(page: Path) -> Path:
    return page.with_suffix(".answers.jsonl")


def record(page: Path, content: bytes, panel: int, panels: int) -> Path:
    answer = Answer(page_sha256=hashlib.sha256(content).hexdigest(), panel=panel, panels=panels)
    with open(beside(page), "a", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
        print(answer.model_dump_json(), file=file)
    return beside(page)


def look_up(page: Path, kept_in: Path | None = None) -> Answer:
    digest = hashlib.sha256(page.read_bytes()).hexdigest()
    kept_in = kept_in or beside(page)
    remedy = "Give the page as `lineup make` wrote it, and its answer file with --answers."
    try:
        known = [Answer.model_validate_json(line) for line in kept_in.read_bytes().splitlines()]
    except (FileNotFoundError, ValidationError):
        raise InputError(f"{kept_in} is missing, or is not an answer file. {remedy}") from None
    for answer in known:
        if answer.page_sha256 == digest:
            return answer
    raise InputError(f"{kept_in} has no answer for {page}. {remedy}")
