"""CSV in the layout of posterior's `draws_df`."""

import csv
import re
from pathlib import Path

import numpy as np

from streamdiag.model.draws import Draws

_R_SPELLING = {"nan": "NaN", "inf": "Inf"}


def write_csv(draws: Draws, path: Path) -> None:
    """Every value is written with the digits that read back to the same number."""
    length = draws.values.shape[1]
    with path.open("w", encoding="utf-8", newline="") as file:
        heading = [".chain", ".iteration", ".draw", *map(_inert, draws.names)]
        csv.writer(file, lineterminator="\n", quoting=csv.QUOTE_ALL).writerow(heading)
        for chain, values in enumerate(draws.values):
            is_finite = np.isfinite(values).all()
            for draw, row in enumerate(values, 1):
                cells = ",".join(map(repr, row.tolist()))
                if not is_finite:
                    cells = re.sub("nan|inf", lambda word: _R_SPELLING[word[0]], cells)
                file.write(f"{chain + 1},{draw},{chain * length + draw},{cells}\n")


def _inert(name: str) -> str:
    """A spreadsheet would run a name that starts like a formula."""
    name = re.sub(r"[\r\n]", " ", name)
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
