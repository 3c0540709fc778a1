"""Samplers and a monitor on separate test hosts, with packet loss, a partition and kills."""

import os
import subprocess
import sys
import time

import numpy as np
import pytest
from support import ar, missing, need_program

import streamdiag as sd

PARTITION_SECONDS = float(os.environ.get("STREAMDIAG_TEST_PARTITION", "3"))
KILLS = int(os.environ.get("STREAMDIAG_TEST_KILLS", "2"))
MONITOR_ADDRESS = "10.77.0.1"

SAMPLERS = """
import sys, time, pathlib, numpy as np, streamdiag as sd
values, hurry = np.load(sys.argv[1]), pathlib.Path(sys.argv[3])
with sd.start("far", ["a", "b"], monitor=sys.argv[2]) as run:
    print("started", flush=True)
    for at in range(values.shape[1]):
        for index in range(4):
            run.chain(index).push(values[index, at])
        time.sleep(0 if hurry.exists() else 0.005)
"""


class Host:
    """A network namespace of the test's own."""

    def __init__(self, name):
        self.name, self.prefix = name, ["ip", "netns", "exec", name]

    def run(self, command, script=None):
        subprocess.run([*self.prefix, *command.split()], input=script, text=True, check=True)

    def drop(self, percent):
        rule = f"numgen random mod 1000 <= {10 * percent - 1} drop" if percent else ""
        chain = f"chain input {{ type filter hook input priority 0; {rule}\n}}"
        self.run("nft -f -", f"flush ruleset\ntable ip faults {{ {chain}\n}}\n")


@pytest.fixture
def hosts():
    need_program("ip"), need_program("nft")
    near, far = pair = [Host(f"streamdiag-{os.getpid()}-{side}") for side in "ab"]
    if subprocess.run(["ip", "netns", "add", near.name], capture_output=True).returncode:
        missing("the right to make network namespaces")
    subprocess.run(["ip", "netns", "add", far.name], check=True)
    try:
        near.run(f"ip link add wire type veth peer name wire netns {far.name}")
        for host, address in ((near, MONITOR_ADDRESS), (far, "10.77.0.2")):
            host.run(f"ip address add {address}/30 dev wire")
            host.run("ip link set wire up")
        yield pair
    finally:
        for host in pair:
            subprocess.run(["ip", "netns", "delete", host.name], check=True)


def test_nothing_is_lost_to_packet_loss_a_partition_and_kills(hosts, serve, tmp_path):
    near, far = hosts
    values = ar(0.99, 4, 40_000)
    np.save(tmp_path / "values.npy", values)
    monitor = serve("--bind", f"tcp://{MONITOR_ADDRESS}:5557", prefix=near.prefix)
    near.drop(5), far.drop(5)
    arguments = [tmp_path / "values.npy", monitor.file, tmp_path / "hurry"]
    command = [*far.prefix, sys.executable, "-c", SAMPLERS, *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as samplers:
        try:
            assert samplers.stdout.readline() == b"started\n"
            for pause in np.random.default_rng(0).uniform(0, 1.5, KILLS):
                time.sleep(pause)
                monitor.kill()
                monitor.start()
            near.drop(100), far.drop(100)
            time.sleep(PARTITION_SECONDS)
            assert samplers.poll() is None
            near.drop(5), far.drop(5)
            (tmp_path / "hurry").touch()
            assert samplers.wait(120) == 0
        finally:
            samplers.kill()
    run = sd.open("far")  # through the monitor's local socket
    np.testing.assert_array_equal(run.draws(all=True), values)
    assert run.wait(60) == sd.replay(values, names=["a", "b"])
