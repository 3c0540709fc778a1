"""Faults that no threshold measures: stuck and duplicate chains, bad values, broken limits."""

import hashlib

import numpy as np

from streamdiag.model.draws import Indices
from streamdiag.model.finding import CAUTIONS, Finding
from streamdiag.model.names import folded
from streamdiag.model.spec import DrawSpec
from streamdiag.model.text import chain_list, listing, plural, printable
from streamdiag.model.verdict import MOST_BLOCKERS, Blocker, too_short
from streamdiag.stats.accumulator import Accumulator
from streamdiag.stats.checkpoints import FEWEST_BLOCKS, SLOTS
from streamdiag.stats.compute import column_chunks
from streamdiag.stats.degenerate import is_fixed
from streamdiag.stats.energy import LOWEST_EBFMI

_FIRST_COLUMNS = 16  # nearly always enough to clear every chain
_SHORTEST_FINAL_CHECK = 1000  # lets the usual run of 1,000 draws be judged when it ends
# The condition, parameter and target of the findings that come from a sampler statistic.
_CONDITIONS = {
    "divergences": ("divergences", "divergent__", 0.0),
    "low_energy": ("ebfmi", "energy__", LOWEST_EBFMI),
}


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
    found = [_stuck(spec, chain, late.draws) for chain in np.flatnonzero(stuck).tolist()]
    originals: dict[bytes, int] = {}
    for chain in np.flatnonzero(~still).tolist():
        if (original := originals.setdefault(prints[chain].digest(), chain)) != chain:
            message = (
                f"Chain {chain} is a duplicate of chain {original}. {_remedy(spec, 'duplicate')}"
            )
            found.append(Blocker(condition="duplicate", chain=chain, message=message))
    return found[:MOST_BLOCKERS]


def _stuck(spec: DrawSpec, chain: int, draws: int) -> Blocker:
    message = (
        f"Chain {chain} is stuck: no watched parameter has changed in {draws:,} draws. "
        + _remedy(spec, "stuck")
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
            f"{last[chain, column]}. {_remedy(spec, 'non_finite', name)}"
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
            message=f"{spec.setting('only', name)} names a parameter that never varies. "
            "Check the model.",
        )
        for name in sorted(set(spec.rule.only).intersection(names))
    ]
    if only_idle and not found:
        message = f"No watched parameter varies ({listing(names)}). Check the sampler."
        found.append(Blocker(condition="fixed", message=message))
    return found


def unmet_limits(spec: DrawSpec, count: int, diverged: int) -> list[Blocker]:
    """How a run that ends here breaks the rule's `min_draws` and `max_divergences`."""
    found, most = [], spec.rule.max_divergences
    if most is not None and diverged > most:
        found.append(too_many_divergences(diverged, most))
    if count < (least := max(FEWEST_BLOCKS, min(spec.rule.min_draws, _SHORTEST_FINAL_CHECK))):
        found.append(too_short(count, least))
    return found


def too_many_divergences(count: int, allowed: int) -> Blocker:
    message = f"{plural(count, 'divergence')} after warm-up, over the limit of {allowed:,}."
    return Blocker(
        condition="divergences",
        parameter="divergent__",
        value=count,
        target=allowed,
        message=message,
    )


def blocker(finding: Finding) -> Blocker:
    """A finding as an unmet condition of the rule."""
    own = finding.kind, next(iter(finding.parameters), None), None
    condition, parameter, target = _CONDITIONS.get(finding.kind, own)
    return Blocker(
        condition=condition,
        parameter=parameter,
        chain=next(iter(finding.chains), None),
        value=finding.value,
        target=target,
        message=str(finding),
    )


def blockers(found: list[Finding]) -> list[Blocker]:
    """Of the findings that keep draws from `converged` although they meet every threshold."""
    return [blocker(finding) for finding in found if finding.kind in {*CAUTIONS, "refuted"}]


def findings(spec: DrawSpec, blockers: list[Blocker]) -> list[Finding]:
    """One finding for each kind among stuck chains, duplicates and non-finite values."""
    found = []
    for kind in dict.fromkeys(each.condition for each in blockers):
        own = [each for each in blockers if each.condition == kind]
        chains = sorted({each.chain for each in own if each.chain is not None})
        names = [each.parameter for each in own if each.parameter]
        remedy = _remedy(spec, kind, *names[:1])
        message = own[0].message.removesuffix(f" {remedy}")
        if len(own) > 1:
            others = folded(names[1:]) if names else chain_list(chains[1:])
            message += f" The same goes for {others}."
        found.append(
            Finding(kind=kind, message=message, remedy=remedy, parameters=names, chains=chains)
        )
    return found


def _remedy(spec: DrawSpec, kind: str, name: str = "") -> str:
    return {
        "stuck": "Check its starting point and step size.",
        "duplicate": "Give each chain its own seed.",
        "non_finite": f"Mend the model, or leave it out with {spec.setting('ignore', name)}.",
    }[kind]
