"""A client that is busy between two pushes is still there, with or without a thread of its own."""

import signal

import pytest
from support import ar, eventually

import streamdiag as sd


@pytest.mark.parametrize("language", ["python", "r"])
def test_a_busy_sampler_is_abandoned_only_once_it_is_dead(serve, launch, language):
    monitor, client = serve("--silent-after", 1), launch(language)
    run = sd.open(client.start())
    client.push(ar(chains=1, draws=20)[0])
    eventually(lambda: run.status().draws)
    with pytest.raises(TimeoutError):
        run.wait(3.5)
    monitor.kill(signal.SIGTERM), monitor.start()
    with pytest.raises(TimeoutError):
        run.wait(3.5)
    assert run.status().state == "sampling"
    client.process.kill()
    with pytest.raises(sd.AbandonedError):
        run.wait(30)
