"""A client that is busy between two pushes is still there, with or without a thread of its own."""

import pytest
from support import COMMAND, ar, eventually

import streamdiag as sd


@pytest.mark.parametrize("language", ["python", "r"])
def test_a_busy_sampler_is_abandoned_only_once_it_is_dead(home, spawn, launch, language):
    def serve():
        monitor = spawn([*COMMAND, "serve", "--silent-after", 1])
        eventually((home / "monitor.json").exists)
        return monitor

    monitor, client = serve(), launch(language)
    run = sd.open(client.start())
    client.push(ar(chains=1, draws=20)[0])
    eventually(lambda: run.status().draws)
    with pytest.raises(TimeoutError):
        run.wait(3.5)
    monitor.terminate(), monitor.wait(), serve()
    with pytest.raises(TimeoutError):
        run.wait(3.5)
    assert run.status().state == "sampling"
    client.process.kill()
    with pytest.raises(sd.AbandonedError):
        run.wait(30)
