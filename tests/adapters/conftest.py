import multiprocessing
import os

from support import RUNS_SLOW

# These tests' models are tiny, so starting up would take most of their time.
multiprocessing.set_forkserver_preload(["pymc"])  # or each chain's process imports it again
if not RUNS_SLOW:
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"
