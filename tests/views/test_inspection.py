import numpy as np
import pytest
from support import ar, eventually

import streamdiag as sd
from streamdiag.client.observer import Observer
from streamdiag.model.spec import RunSpec
from streamdiag.monitor import inspection
from streamdiag.tracking.running_stats import ArraySource


class CountingSource(ArraySource):
    read = 0

    def columns(self, chains, start, stop, columns):
        self.read += stop - start
        return super().columns(chains, start, stop, columns)


@pytest.mark.parametrize("seed", range(8))
def test_a_trace_summary_fed_in_pieces_reads_each_draw_once_and_loses_no_extreme(seed, monkeypatch):
    monkeypatch.setattr(inspection, "_MOST_TRACE_BINS", 50)
    monkeypatch.setattr(inspection, "_MOST_SAMPLED", 400)
    rng = np.random.default_rng(seed)
    length = int(rng.integers(1, 3000))
    draws = ar(chains=2, draws=length, seed=seed)
    source = CountingSource(draws)
    column = inspection.TraceSummary(RunSpec(name="r", names=("a", "b"), chains=2), 1)
    for stop in [*np.sort(rng.integers(0, length, 9)).tolist(), length]:
        column.catch_up(source, stop)
    assert source.read == length

    starts, low, high = column.trace(30)
    stretches = np.split(draws[..., 1], starts[1:], axis=1)
    assert np.array_equal(low.T, [stretch.min(axis=1) for stretch in stretches])
    assert np.array_equal(high.T, [stretch.max(axis=1) for stretch in stretches])

    stride = next(2**power for power in range(9) if draws[:, :: 2**power, 1].size <= 400)
    kept = [draw for draw in range(0, length, stride) if draw >= length // 3]
    assert np.array_equal(column.sample(length // 3), draws[:, kept, 1].ravel())


@pytest.fixture(scope="module")
def run():
    draws = ar(draws=800, parameters=6) + np.array([0, 5, -5, 1, 0, 0])
    draws[0, :, 3] += 2
    draws[..., 4] = np.clip(draws[..., 4].round(), -1, 2)
    draws[..., 5] = 7
    names = ["b[2]", "b[10]", "Alpha", "ab[1]", "count", "const"]
    with sd.start("inspected", names=names, chains=4) as run:
        for chain in range(4):
            run.chain(chain).extend(draws[chain])
    run.wait(60)
    eventually(lambda: Observer().parameters(run.id).judged == 800)
    return run.id, draws


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ({"limit": 1}, ["ab[1]"]),
        ({"offset": 5}, ["const"]),
        ({"offset": 4, "reverse": True}, ["ab[1]", "const"]),
        ({"sort": "name"}, ["ab[1]", "Alpha", "b[2]", "b[10]", "const", "count"]),
        ({"sort": "mean", "reverse": True, "limit": 2}, ["const", "b[10]"]),
        ({"sort": "column", "match": "B[1"}, ["b[10]", "ab[1]"]),
        ({"sort": "column", "match": "b[*]"}, ["b[2]", "b[10]"]),
        ({"match": "(("}, []),
    ],
)
def test_sorting_and_filtering(run, query, expected):
    assert [row.name for row in Observer().parameters(run[0], **query).rows] == expected


def test_histograms_count_the_draws(run):
    name, draws = run
    counted = Observer().parameter(name, "count")
    assert counted.discrete
    assert counted.histogram_edges == [-1.5, -0.5, 0.5, 1.5, 2.5]
    assert counted.histogram_counts == np.unique(draws[..., 4], return_counts=True)[1].tolist()
    smooth = Observer().parameter(name, "Alpha")
    expected, _ = np.histogram(draws[..., 2], len(smooth.histogram_counts))
    assert smooth.histogram_counts == expected.tolist()
    assert smooth.history[-1].draws == 800
    assert Observer().parameter(name, "const").histogram_counts == [3200]
