"""Chains as separate jobs or containers: start the run once, then sample each chain by its name.

python one_chain.py --start 4
python one_chain.py --chain 0   # and 1, 2 and 3, at the same time
"""

import argparse
import sys

import model

import streamdiag as sd

parser = argparse.ArgumentParser(description=__doc__)
job = parser.add_mutually_exclusive_group(required=True)
job.add_argument("--start", type=int, metavar="CHAINS", help="start a run with this many chains")
job.add_argument("--chain", type=int, help="sample this chain, from 0, until the verdict")
options = parser.parse_args()

if options.start is not None:
    print(sd.start("line", model.NAMES, options.start))
else:
    run = sd.open("line")
    model.sample(run.chain(options.chain))
    verdict = run.wait()
    print(verdict)
    sys.exit(verdict.status != "converged")
