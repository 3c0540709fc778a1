"""A chain's iteration counter: repeats count once, and gaps are reported."""

from array import array
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats.layout import damaged
from streamdiag.model.draws import Array, Mask
from streamdiag.model.text import plural


class Iterations:
    def __init__(self, path: Path, label: str) -> None:
        self._path = path
        self._label = label
        self._seen = array("d")
        self._first_row: Array | None = None
        self._repeats = 0

    def fresh(self, counts: Array, rows: Array, numbers: Sequence[int]) -> Mask:
        """Which rows are new. A repeat keeps its first value, which may already be judged."""
        if not np.isfinite(counts).all():
            line = numbers[int(np.argmin(np.isfinite(counts)))]
            raise damaged(self._path, line, f"{self._label} is missing. Mend or delete the line.")
        if self._first_row is None:
            self._first_row = rows[0].copy()
        reached = np.maximum.accumulate(np.r_[self._seen[-1] if self._seen else -np.inf, counts])
        new: Mask = counts > reached[:-1]
        self._seen.frombytes(counts[new].tobytes())
        if not new.all():
            seen = np.array(self._seen)
            known = seen[np.searchsorted(seen, counts)] == counts
            # Back at the start is another chain or a rerun, unless the first row was just doubled.
            doubled = (reached[:-1] == seen[0]) & (rows == self._first_row).all(axis=1)
            wrong = ~new & (~known | ((counts == seen[0]) & ~doubled))
            if wrong.any():
                at = int(np.argmax(wrong))
                raise damaged(
                    self._path,
                    numbers[at],
                    f"{self._label} is {counts[at]:.0f} after {reached[at]:.0f}, so the rows are "
                    "not one chain in order. Give each chain or run its own file, or add a "
                    "'chain' column; sort rows that are out of order.",
                )
            self._repeats += int((~new).sum())
        return new

    def notes(self) -> list[str]:
        notes = []
        if self._repeats:
            repeats = plural(self._repeats, "iteration")
            notes.append(f"{self._path.name} repeats {repeats}; each counts once.")
        steps = np.diff(self._seen)
        # Some samplers log iteration 1 and then every hundredth, so the usual step is the measure.
        if len(steps) > 1 and len(gaps := np.flatnonzero(steps >= 1.9 * np.median(steps))):
            before, after = self._seen[gaps[0]], self._seen[gaps[0] + 1]
            notes.append(
                f"{self._path.name} has {plural(len(gaps), 'gap')} in {self._label}, the first "
                f"from {before:.0f} to {after:.0f}. No draws are filled in."
            )
        return notes
