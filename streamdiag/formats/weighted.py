"""Cobaya and GetDist chains, in which a row stands for as many draws as its weight."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from streamdiag.formats.base import Block, TableReader
from streamdiag.formats.layout import Layout, damaged
from streamdiag.formats.table import Table
from streamdiag.model.draws import Array
from streamdiag.model.errors import InputError

_HEAVIEST = 1_000_000


class CobayaReader(TableReader):
    rows_to_judge = 2

    def _open(self, layout: Layout) -> Table:
        labels = self._labels(layout)
        self._name(labels[1:])
        return Table(self.path, layout._replace(labels=labels, text_columns=frozenset()))

    def _labels(self, layout: Layout) -> list[str]:
        if not layout.labels or layout.labels[0] != "weight":
            raise InputError(
                f"{self.path} does not start with Cobaya's header, '# weight minuslogpost ...', "
                f"naming its {layout.width} columns. Restore it, or give another --format."
            )
        return layout.labels

    def _blocks(self, values: Array, numbers: Sequence[int]) -> Iterator[Block]:
        weights = values[:, 0]
        usable = (weights == np.round(weights)) & (weights >= 0) & (weights <= _HEAVIEST)
        if not usable.all():
            at = int(np.argmin(usable))
            raise damaged(
                self.path,
                numbers[at],
                f"the weight {weights[at]:g} is not a count of repeats. Reweighted or nested "
                "samples are not a Markov chain; give the sampler's original chains.",
            )
        yield Block(np.repeat(values[:, 1:], weights.astype(np.intp), axis=0))


class GetDistReader(CobayaReader):
    def _labels(self, layout: Layout) -> list[str]:
        source = paramnames_of(self.path)
        if source is None:
            names = [f"x[{column + 1}]" for column in range(layout.width - 2)]
        else:
            lines = source.read_text("utf-8-sig", "backslashreplace").splitlines()
            # A star marks a derived parameter.
            names = [line.split()[0].removesuffix("*") for line in lines if line.strip()]
        if len(names) != layout.width - 2:
            raise InputError(
                f"{self.path} has {layout.width} columns, but a weight, a log-likelihood and the "
                f"names in {source} make {len(names) + 2}. Use the names written with this chain."
            )
        return ["weight", "minusloglike__", *names]


def paramnames_of(chain: Path) -> Path | None:
    roots = (re.sub(r"[._]\d+$", "", chain.stem), chain.stem)
    candidates = (chain.with_name(f"{root}.paramnames") for root in roots)
    return next((path for path in candidates if path.is_file()), None)
