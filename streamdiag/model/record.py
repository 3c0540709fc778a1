"""The base of every record, and the limits that the protocol states."""

import math
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

from streamdiag.model.errors import InputError

MOST_COLUMNS = 1_000_000
MOST_CHAINS = 16_384
MOST_SERIES = 4_200_000  # chains times columns; each costs the monitor about 2 kB
MOST_LIVE_RUNS = 1_000
LONGEST_NAME = 256
MOST_PATTERNS = 1_000
LARGEST_FRAME = 64 << 20

# JSON has no NaN: an undefined figure is None in Python and null on the wire.
Figure = Annotated[
    float | None,
    BeforeValidator(lambda x: None if isinstance(x, float) and not math.isfinite(x) else x),
]


class Record(BaseModel):
    """Unknown fields are ignored, so that a later version may add some."""

    model_config = ConfigDict(frozen=True, defer_build=True)


def validated[R: Record](model: type[R], /, **fields: Any) -> R:
    """A record from a user's values, or an `InputError` that names the first problem."""
    try:
        return model(**fields)
    except ValidationError as error:
        # A user gives the fields of a request's query as plain keywords.
        raise InputError(first_problem(error).removeprefix("query.")) from None


def past_limit(error: ValidationError, place: str = "") -> str | None:
    """If the first problem is that something is too large, a sentence that says so."""
    problem = error.errors(include_url=False)[0]
    place = place or next((p for p in reversed(problem["loc"]) if isinstance(p, str)), "It")
    given, bounds = problem["input"], problem.get("ctx", {})
    if problem["type"] == "less_than_equal":
        return f"{place} is {given!s:.30}, and the limit is {bounds['le']:,}. Give a lower number."
    if problem["type"] == "too_long":
        count = f"{len(given):,} entries"
        return f"{place} has {count}, and the limit is {bounds['max_length']:,}. Give fewer."
    if problem["type"] == "string_too_long":
        return (
            f"{given[:30]!r}... in {place} has {len(given):,} characters, and the limit is "
            f"{bounds['max_length']:,}. Shorten it."
        )
    return None


def first_problem(error: ValidationError) -> str:
    if limit := past_limit(error):
        return limit
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")[:500]
