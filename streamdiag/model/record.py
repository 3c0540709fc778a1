"""The base of every record, and the limits that the protocol states."""

import math
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError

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


def first_problem(error: ValidationError) -> str:
    problem = error.errors(include_url=False, include_input=False)[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}".removeprefix(": ")[:500]
