"""Stored draws and arrays give the same series, in any order of columns."""

import numpy as np
import psutil
import pytest

from streamdiag.store.folder import ChainFiles, RunFolder
from streamdiag.tracking.running_stats import ArraySource


def stored(folder, values):
    files = ChainFiles(RunFolder(folder), values.shape[2])
    for chain, rows in enumerate(values):
        files.append(chain, False, 0, rows.data.cast("B"))
    return files


@pytest.mark.parametrize("seed", range(12))
def test_series_are_the_draws_of_the_columns_asked_for(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rng.choice([1, 4, 40]), 200, rng.integers(1, 30)))
    start, stop = np.sort(rng.integers(0, 201, 2))
    draws = range(start, stop if seed else start, rng.integers(1, 5))
    columns = rng.permutation(values.shape[2])[:7]
    expected = values[:, np.array(draws, int)][..., columns].transpose(2, 0, 1)
    for source in (stored(tmp_path, values), ArraySource(np.asfortranarray(values))):
        np.testing.assert_array_equal(source.series_reader(len(values), draws)(columns), expected)


def test_a_reader_holds_no_file_handle_and_gives_its_maps_back(tmp_path):
    def in_use(files):
        return sum(file.path.startswith(str(tmp_path)) for file in files)

    process = psutil.Process()
    read = stored(tmp_path, np.zeros((100, 10, 3))).series_reader(100, range(10))
    read(np.arange(3))
    assert (in_use(process.open_files()), in_use(process.memory_maps())) == (0, 100)
    del read
    assert in_use(process.memory_maps()) == 0
