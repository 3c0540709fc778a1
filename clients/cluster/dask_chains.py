"""A chain on each Dask worker: python dask_chains.py [--scheduler ADDRESS]"""

import argparse
import sys

import model
from distributed import Client

import streamdiag as sd


def connect(scheduler: str | None, chains: int) -> Client:
    if scheduler:
        return Client(scheduler)
    # Workers run whatever they are sent, so a local cluster listens only on this machine.
    private = {"dashboard_address": "127.0.0.1:0", "worker_dashboard_address": "127.0.0.1:0"}
    return Client(n_workers=chains, threads_per_worker=1, host="127.0.0.1", **private)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scheduler", help="a running Dask scheduler; default: a local cluster")
    parser.add_argument("--chains", type=int, default=4)
    options = parser.parse_args()

    with connect(options.scheduler, options.chains) as client:
        # A chain ends only at the verdict, so one that waited for a free worker would never start.
        workers = list(client.nthreads())
        if len(workers) < options.chains:
            sys.exit(f"{options.chains} chains need as many workers, and there are {len(workers)}.")
        client.upload_file(model.__file__)
        with sd.start("line", model.NAMES, options.chains) as run:
            tasks = [
                client.submit(model.sample, run.chain(index), workers=[worker], pure=False)
                for index, worker in enumerate(workers[: options.chains])
            ]
            client.gather(tasks)
    verdict = run.wait()
    print(verdict)
    sys.exit(verdict.status != "converged")


if __name__ == "__main__":
    main()
