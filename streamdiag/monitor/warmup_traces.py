"""Thinned traces of warm-up, for views. A query reads a fixed number of draws."""

import numpy as np

from streamdiag.model.names import log_density
from streamdiag.model.spec import RunSpec
from streamdiag.model.status import WarmupQuery, WarmupTraces
from streamdiag.store.folder import ChainFiles

TRACED_CHAINS = 8
_TRACES = 3


def warmup_traces(spec: RunSpec, files: ChainFiles, query: WarmupQuery) -> WarmupTraces:
    chosen = _usual_columns(spec) if query.offset is None else spec.parameters[query.offset :]
    columns = np.array(chosen[:_TRACES], np.intp)
    lengths = [files.length(chain, True) for chain in range(min(spec.chains, TRACED_CHAINS))]
    stride = max(1, -(-max(lengths) // query.points))
    chains = [
        files.chain_columns(chain, True, range(0, length, stride), columns)
        for chain, length in enumerate(lengths)
    ]
    traces = {
        name: [values[:, place].tolist() for values in chains]
        for place, name in enumerate(spec.named(columns))
    }
    return WarmupTraces(stride=stride, draws=max(lengths), traces=traces)


def _usual_columns(spec: RunSpec) -> list[int]:
    """The log density and the sampler's tuning; the first parameters stand in for any missing."""
    density = log_density(spec.names)
    wanted = [density and density[0], spec.statistic("stepsize__"), spec.statistic("n_leapfrog__")]
    found = [column for column in wanted if column is not None]
    return list(dict.fromkeys([*found, *spec.watched[:_TRACES].tolist()]))
