"""Hands blocks of rows to the chains that one pipe carries."""

import numpy as np

from streamdiag.client.chain import Chain
from streamdiag.client.run import Run
from streamdiag.errors import InputError
from streamdiag.piping.joining import Plan
from streamdiag.readers.base import Block
from streamdiag.text import listing, plural


class Feed:
    def __init__(self, run: Run, plan: Plan, warmup: int) -> None:
        self.run = run
        indices = range(plan.chains) if plan.chain is None else [plan.chain]
        self.chains = [run.chain(index, start=plan.start) for index in indices]
        # A sampler that rejoins after its first draw has its warm-up behind it.
        self._warmup_left = dict.fromkeys(self.chains, 0 if plan.start else warmup)
        self._by_label: dict[str, Chain] = {}

    def add(self, block: Block) -> None:
        chain = self._by_label.get(block.chain) or self._next_chain(block.chain)
        warmup, draws = np.split(block.values, [self._warmup_left[chain]])
        if len(warmup):
            self._warmup_left[chain] -= len(warmup)
            chain.extend(warmup, warmup=True)
        if len(draws):
            chain.extend(draws)

    def should_stop(self) -> bool:
        """Asks with no draws, so that a stop also reaches a sampler that is between rows."""
        return all(chain.extend([]) for chain in self.chains)

    def close(self) -> None:
        for chain in self.chains:
            chain.extend([])  # a chain that was given no row is ended too
        self.run.close()

    def _next_chain(self, label: str) -> Chain:
        if len(self._by_label) == len(self.chains):
            raise InputError(
                f"The rows belong to chains {listing([*self._by_label, label])}, but this pipe "
                f"carries {plural(len(self.chains), 'chain')}. Give their number as --chains, "
                "with no --chain."
            )
        return self._by_label.setdefault(label, self.chains[len(self._by_label)])
