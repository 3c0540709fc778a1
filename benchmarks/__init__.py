"""The benchmarks use the tests' helpers, under the names that the tests give them."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))
