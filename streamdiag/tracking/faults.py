"""Faults that no threshold measures: stuck and duplicate chains, bad values, divergences."""

import hashlib

import numpy as np

from streamdiag.model.draws import Array, Indices
from streamdiag.model.spec import DrawSpec
from streamdiag.model.text import listing, plural, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, SLOTS
from streamdiag.stats.compute import column_chunks
from streamdiag.stats.degenerate import is_fixed
from streamdiag.stats.energy import LOWEST_EBFMI, ebfmi

_FIRST_COLUMNS = 16  # nearly always enough to clear every chain
_SHORTEST_FINAL_CHECK = 1000  # lets the usual run of 1,000 draws be judged when it ends


def chain_faults(accumulator: Accumulator, spec: DrawSpec) -> list[Blocker]:
    """Chains that stood still for the last half of the run, or copied another for a quarter."""
    watched, blocks = spec.watched, accumulator.block_count
    if accumulator.count < FEWEST_BLOCKS:
        return []
    stuck = np.ones(spec.chains, np.bool_)
    prints = [hashlib.blake2b() for _ in range(spec.chains)]
    rest = watched[_FIRST_COLUMNS:]
    chunks = [rest[chunk] for chunk in column_chunks(len(rest), SLOTS * spec.chains)]
    still = stuck.copy()
    for columns in (watched[:_FIRST_COLUMNS], *chunks):
        late = accumulator.blocks(columns, blocks // 2)
        latest = late[len(late) // 2 :]
        usable = accumulator.nans[:, columns] < accumulator.count
        stuck &= (is_fixed(*late.chain_range) | ~usable).all(axis=1)
        still &= (is_fixed(*latest.chain_range) | np.isnan(latest.chain_range[0])).all(axis=1)
        marks = np.concatenate([latest.means, latest.low, latest.high]).transpose(1, 0, 2)
        for digest, mark in zip(prints, np.ascontiguousarray(marks), strict=True):
            digest.update(mark)
        if not stuck.any() and len({digest.digest() for digest in prints}) == spec.chains:
            return []
    found = [_stuck(chain, late.draws) for chain in np.flatnonzero(stuck).tolist()]
    originals: dict[bytes, int] = {}
    for chain in np.flatnonzero(~still).tolist():
        if (original := originals.setdefault(prints[chain].digest(), chain)) != chain:
            message = f"Chain {chain} is a duplicate of chain {original}. Give each its own seed."
            found.append(Blocker(condition="duplicate", chain=chain, message=message))
    return found[:MOST_BLOCKERS]


def _stuck(chain: int, draws: int) -> Blocker:
    message = (
        f"Chain {chain} is stuck: no watched parameter has changed in {draws:,} draws. "
        "Check its starting point and step size."
    )
    return Blocker(condition="stuck", chain=chain, message=message)


def non_finite(accumulator: Accumulator, spec: DrawSpec, burn_in: int) -> list[Blocker]:
    last = accumulator.last_non_finite
    columns = spec.watched[last.max(axis=0)[spec.watched] >= burn_in]
    found = []
    for column in columns[~accumulator.all_nan(columns)][:MOST_BLOCKERS]:
        name, chain = spec.names[column], int(last[:, column].argmax())
        message = (
            f"{printable(name)} is NaN or infinite in chain {chain} at draw "
            f"{last[chain, column]}. Mend the model, or leave it out with ignore={name!r}."
        )
        count = int(accumulator.non_finite[:, column].sum())
        found.append(
            Blocker(
                condition="non_finite",
                parameter=name,
                chain=chain,
                value=count,
                target=0,
                message=message,
            )
        )
    return found


def idle(spec: DrawSpec, columns: Indices, *, only_idle: bool) -> list[Blocker]:
    """Columns that are fixed or all NaN block if they were asked for, or if there are no others."""
    names = spec.named(columns)
    found = [
        Blocker(
            condition="fixed",
            parameter=name,
            message=f"only= names {printable(name)}, which never varies. Check the model.",
        )
        for name in sorted(set(spec.rule.only).intersection(names))
    ]
    if only_idle and not found:
        message = f"No watched parameter varies ({listing(names)}). Check the sampler."
        found.append(Blocker(condition="fixed", message=message))
    return found


def too_short(count: int, least: int) -> Blocker:
    message = f"The shortest chain has {plural(count, 'draw')} after warm-up, and needs {least:,}."
    return Blocker(condition="min_draws", value=count, target=least, message=message)


def unmet_limits(spec: DrawSpec, count: int, diverged: int) -> list[Blocker]:
    """How a run that ends here breaks the rule's `min_draws` and `max_divergences`."""
    found, most = [], spec.rule.max_divergences
    if most is not None and diverged > most:
        found.append(divergences(diverged, most))
    if count < (least := max(FEWEST_BLOCKS, min(spec.rule.min_draws, _SHORTEST_FINAL_CHECK))):
        found.append(too_short(count, least))
    return found


def divergences(count: int, allowed: int = 0) -> Blocker:
    over = f", over the limit of {allowed:,}" if allowed else ""
    message = (
        f"{plural(count, 'divergence')} after warm-up{over}: the draws may be biased. "
        "Raise the target acceptance rate, or reparameterise the model."
    )
    return Blocker(
        condition="divergences",
        parameter="divergent__",
        value=count,
        target=allowed,
        message=message,
    )


def low_energy(energy: Array) -> list[Blocker]:
    """From the (chains, draws) energies that are kept."""
    figures = ebfmi(energy)
    return [
        Blocker(
            condition="ebfmi",
            parameter="energy__",
            chain=chain,
            value=figures[chain],
            target=LOWEST_EBFMI,
            message=f"E-BFMI of chain {chain} is {figures[chain]:.2f}, under {LOWEST_EBFMI}: the "
            "sampler may miss the tails. Reparameterise the model.",
        )
        for chain in np.flatnonzero(figures < LOWEST_EBFMI).tolist()[:MOST_BLOCKERS]
    ]
