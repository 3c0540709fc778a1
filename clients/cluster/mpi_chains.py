"""A chain on each MPI rank: mpiexec -n 4 python -m mpi4py mpi_chains.py

With `-m mpi4py`, an exception on one rank ends the others too.
"""

import argparse
import sys

import model
from mpi4py import MPI

import streamdiag as sd

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--max-time", help="stop in good order after this long, such as 90m or 6d")
rule = sd.Rule(max_time=parser.parse_args().max_time)

world = MPI.COMM_WORLD
run = world.bcast(sd.start("line", model.NAMES, world.size, rule) if world.rank == 0 else None)
model.sample(run.chain(world.rank))
world.barrier()
if world.rank == 0:
    verdict = run.wait()
    print(verdict)
    sys.exit(verdict.status != "converged")
