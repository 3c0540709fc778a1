"""Following a file as it grows, is replaced, or already holds an earlier run."""

import os

import numpy as np
import pytest
from support import ar, shared

from streamdiag.analysis.sources import load
from streamdiag.formats.follower import Follower, Replaced

OLD, NEW = ar(chains=2, draws=300).round(6)
HEADER = "state\ta\tb\n"


def log(values, start=0):
    return "".join(f"{start + n}\t{a}\t{b}\n" for n, (a, b) in enumerate(values.tolist()))


def drained(follower):
    blocks = []
    while (more := follower.poll()) is not None:
        blocks += more
    return [row for block in blocks if not block.warmup for row in block.values.tolist()]


def append(path, data):
    with path.open("ab") as file:
        file.write(data if isinstance(data, bytes) else data.encode())


@pytest.mark.parametrize(
    "name",
    [
        "stan-thin-warmup/bern_fitted_params_thin.csv",
        "stan-rstan-interrupted/rstan_doc_ex_incomplete_2.csv",
        "beast1-primates/primates.log",
        "mrbayes-hibbett/hibbett.mb.nex.run1.p",
        "cobaya-two-chains/cb.1.txt",
        "queso-tga-cycle/file_cal_ip_raw2.m",
    ],
)
def test_a_real_file_grown_in_pieces_gives_the_same_draws(tmp_path, name):
    source = shared(f"corpus/{name}")
    data, path, rng = source.read_bytes(), tmp_path / source.name, np.random.default_rng(0)
    follower, rows = Follower(path), []
    assert follower.poll() is None
    while follower.position < len(data):
        append(path, data[follower.position :][: rng.integers(1, 40 + follower.position // 4)])
        rows += drained(follower)
    assert rows == load([str(source)]).values[0].tolist()


def test_half_a_row_waits(tmp_path):
    path, text = tmp_path / "a.log", HEADER + log(NEW)
    path.write_text(text[:-3])
    follower = Follower(path)
    assert drained(follower) == NEW[:-1].tolist()
    append(path, text[-3:])
    assert drained(follower) == NEW[-1:].tolist()


@pytest.mark.parametrize("text", [HEADER, HEADER + log(NEW) + log(NEW, 300)])
def test_a_rewritten_file_is_noticed_whether_shorter_or_longer(tmp_path, text):
    path = tmp_path / "a.log"
    path.write_text(HEADER + log(OLD))
    follower = Follower(path)
    drained(follower)
    path.write_text(text)
    with pytest.raises(Replaced):
        follower.poll()


@pytest.mark.parametrize("rest_shows", [False, True])
def test_nul_bytes_are_waited_through(tmp_path, rest_shows):
    path, data = tmp_path / "a.log", (HEADER + log(NEW)).encode()
    path.write_bytes(data[:3000] + bytes(1000) + data[4000:] * rest_shows)
    follower = Follower(path)
    rows, before = drained(follower), path.stat()
    assert rows == NEW[: len(rows)].tolist()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert rows + drained(follower) == NEW.tolist()


def test_nul_bytes_that_stay_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("streamdiag.formats.follower._NUL_NOTICE", 0)
    monkeypatch.setattr("streamdiag.formats.follower._NUL_TIMEOUT", 0.1)
    (path := tmp_path / "a.log").write_text(HEADER + log(OLD) + "\0" * 9 + log(NEW, 300))
    follower = Follower(path)
    assert drained(follower) == OLD.tolist()
    assert follower.finish() == []
    assert ["NUL bytes" in sentence for sentence in follower.messages] == [True, True]


@pytest.mark.parametrize("how", ["was renamed", "was renamed and left empty", "is gone"])
def test_a_file_that_leaves_its_path_is_still_followed(tmp_path, how):
    path = tmp_path / "a.log"
    with path.open("w", buffering=1) as sampler:
        sampler.write(HEADER + log(OLD))
        follower = Follower(path)
        drained(follower)
        path.unlink() if how == "is gone" else path.rename(tmp_path / "a.log.1")
        if "empty" in how:
            path.touch()
        sampler.write(log(NEW, 300))
        assert drained(follower) == NEW.tolist()
    assert len(follower.messages) == 1 and how[:7] in follower.messages[0]
    assert drained(follower.afresh()) == [*OLD.tolist(), *NEW.tolist()]
    path.write_text(HEADER + log(NEW))
    with pytest.raises(Replaced):
        follower.poll()


def test_a_longer_copy_moved_into_place_is_growth(tmp_path):
    path, copy = tmp_path / "a.log", tmp_path / "copy"
    path.write_text(HEADER + log(OLD))
    follower = Follower(path)
    drained(follower)
    copy.write_text(HEADER + log(OLD) + log(NEW, 300))
    copy.replace(path)
    assert drained(follower) == NEW.tolist()


@pytest.mark.parametrize("held", [2, 300])
@pytest.mark.parametrize("how", ["resume", "append a rerun", "rewrite"])
def test_what_was_present_is_skipped(tmp_path, held, how):
    path = tmp_path / "a.log"
    path.write_text(HEADER + log(OLD[:held]))
    follower = Follower(path, skip_present=True)
    assert (drained(follower), follower.names) == ([], None)
    if how == "rewrite":
        path.write_text(HEADER + log(NEW))
    else:
        append(path, log(NEW, held) if how == "resume" else HEADER + log(NEW))
    assert drained(follower) == NEW.tolist()
    assert drained(follower.afresh()) == NEW.tolist()


def test_a_file_that_is_only_touched_is_still_skipped(tmp_path):
    path = tmp_path / "a.log"
    path.write_text(HEADER + log(OLD))
    follower = Follower(path, skip_present=True)
    os.utime(path, (1, 1))
    assert drained(follower) == []


def test_draws_that_a_resumed_sampler_writes_again_are_counted(tmp_path):
    path = tmp_path / "a.log"
    path.write_text(HEADER + log(OLD))
    follower = Follower(path, skip_present=True)
    path.write_text(HEADER + log(OLD[:100]))
    assert (len(drained(follower)), follower.is_repeating) == (100, True)
    append(path, log(OLD[100:250], 100) + log(NEW, 250))
    assert (len(drained(follower)), follower.is_repeating, follower.repeated) == (450, False, 250)
