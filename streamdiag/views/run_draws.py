"""The parts of a run's stored draws that plots need, read without loading the rest."""

import contextlib
from collections.abc import Sequence

import numpy as np

from streamdiag.client.observer import Observer
from streamdiag.model.draws import Array
from streamdiag.model.names import is_parameter, log_density
from streamdiag.model.spec import RunSpec
from streamdiag.model.warmup import ThinnedRows, WarmupReader, WarmupTrace, padded
from streamdiag.store.folder import ChainFiles, RunFolder
from streamdiag.wire.messages import Refusal

_SAMPLE_ROWS, _SAMPLE_VALUES = (256, 2048), 1 << 22
_VALUES_A_REQUEST = 1 << 18
_WARMUP_POINTS = 500


def local_folder(observer: Observer, run: str) -> RunFolder | None:
    """The folder of the run with this id, if its monitor is the user's own local one."""
    locator = observer.locator
    return None if locator.file else RunFolder(locator.home.root / "runs" / run)


class DrawSample:
    """Evenly spaced draws of a growing run: of every column, or in a wide run of those in use."""

    def __init__(self, observer: Observer, run: str, spec: RunSpec) -> None:
        self._observer, self._run, self._names = observer, run, spec.names
        self._shape, values_a_draw = (spec.chains, len(spec.names)), spec.chains * len(spec.names)
        self._most = int(np.clip(_SAMPLE_VALUES // values_a_draw, *_SAMPLE_ROWS))
        self._thinned = ThinnedRows(self._most)
        is_wide = self._most * values_a_draw > _SAMPLE_VALUES
        self.columns = np.arange(0 if is_wide else len(spec.names))
        # The sampler's statistics and the log density; and the first column, so that there is one.
        self._always = {0, *(n for n, name in enumerate(spec.names) if name.endswith("__"))}
        if density := log_density(spec.names):
            self._always.add(density[0])

    @property
    def step(self) -> int:
        """The sample has every `step`-th draw."""
        return self._thinned.step

    @property
    def values(self) -> Array:
        """(chains, draws, columns)."""
        shape = len(self._thinned.rows), self._shape[0], len(self.columns)
        return np.reshape(self._thinned.rows, shape).swapaxes(0, 1)

    def update(self, length: int, wanted: set[str]) -> None:
        """Read the new draws of a run of this length; all of them if a wanted column is new."""
        needed = sorted(self._always.union(n for n, x in enumerate(self._names) if x in wanted))
        if not np.isin(needed, self.columns).all():
            self.columns, self._thinned = np.array(needed), ThinnedRows(self._most)
        if missing := self._thinned.missing(length):
            self._thinned.rows += [draw.copy() for draw in self._read(missing).swapaxes(0, 1)]

    def _read(self, draws: range) -> Array:
        """From the folder if it is local, since a request can only give consecutive draws."""
        chains, width = self._shape
        if folder := local_folder(self._observer, self._run):
            # If the run is deleted or damaged, the request below raises the error that says which.
            with contextlib.suppress(Refusal, FileNotFoundError):
                files = ChainFiles(folder, width)
                return files.columns(chains, draws.start, draws.stop, self.columns, draws.step)
        # Skipping a few draws costs less than asking again.
        at_once, parts = max(1, _VALUES_A_REQUEST // (chains * width * draws.step)), []
        for first in range(0, len(draws), at_once):
            some, columns = draws[first : first + at_once], self.columns.tolist()
            span = range(some[0], some[-1] + 1)
            values = self._observer.read(self._run, range(chains), span, width, columns=columns)
            parts.append(values[:, :: draws.step].copy())
        return np.concatenate(parts, axis=1)


def monitored_warmup(observer: Observer, run: str, names: Sequence[str]) -> WarmupReader:
    """A run's warm-up, thinned by its monitor, so that a wide run's is never loaded."""
    places = {name: place for place, name in enumerate(filter(is_parameter, names))}
    known: dict[str, WarmupTrace | None] = {}

    def read(name: str) -> WarmupTrace | None:
        if name not in known:
            found = observer.warmup(run, offset=places.get(name), points=_WARMUP_POINTS)
            for each, chains in found.traces.items():
                values = padded([np.array(chain, np.float64) for chain in chains])
                known[each] = WarmupTrace(values, found.stride) if found.draws else None
        return known.setdefault(name, None)

    return read
