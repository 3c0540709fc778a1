"""Measure streamdiag beside its peers: `python -m benchmarks [GROUP]...` prints a table."""

import sys
from importlib import import_module

GROUPS = (
    "exact",
    "tracking",
    "service",
    "startup",
    "files",
    "views",
    "clients",
    "stop_rule",
    "diagnosis",
    "precision",
    "sooner",
    "adapters",
)

if __name__ == "__main__":
    chosen = sys.argv[1:] or GROUPS
    if unknown := set(chosen) - set(GROUPS):
        sys.exit(f"No benchmark group {', '.join(unknown)}. Choose from {', '.join(GROUPS)}.")
    print("| work | streamdiag | peer | result | target | met |\n" + "| --- " * 6 + "|")
    for group in chosen:
        for *cells, met in import_module(f"benchmarks.{group}").rows():
            print("|", " | ".join([*cells, "yes" if met else "**no**"]), "|", flush=True)
