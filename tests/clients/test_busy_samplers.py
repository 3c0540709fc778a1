"""A client that is busy between two pushes is still there, with or without a thread of its own."""

import pytest
from support import COMMAND, ar, eventually

import streamdiag as sd


@pytest.mark.parametrize("language", ["python", "r"])
def test_a_busy_sampler_is_abandoned_only_once_it_is_dead(home, spawn, launch, language):
    spawn([*COMMAND, "serve", "--silent-after", 1])
    eventually((home / "monitor.json").exists)
    client = launch(language)
    run = sd.open(client.start())
    client.push(ar(chains=1, draws=20)[0])
    eventually(lambda: run.status().draws)
    with pytest.raises(TimeoutError):
        run.wait(4)
    assert run.status().state == "sampling"
    client.process.kill()
    with pytest.raises(sd.AbandonedError):
        run.wait(30)
