"""What a gradient sampler's own statistics say: divergences, energy, tree depth and step size."""

import math

import numpy as np
from scipy.special import ndtri

from streamdiag.model.draws import Array, Indices
from streamdiag.model.finding import Finding
from streamdiag.model.names import folded
from streamdiag.model.text import chain_list, estimate, percent, plural, printable
from streamdiag.stats.energy import LOWEST_EBFMI
from streamdiag.tracking.draws_so_far import DrawsSoFar, thinned
from streamdiag.tracking.running_stats import mixing_figures

USUAL_DEPTH_LIMIT = 10
_MOST_AT_LIMIT = 0.01
_FEWEST_LOCATED = 5
_MOST_LOCATED = 256
_LOCATED_VALUES = 1 << 22
_LOCATED_COLUMNS = 16
_SEPARATE = 8  # draws; divergences closer than this in a chain are one visit
_LOCATION_LEVEL = 0.001  # shared between the parameters
_SAMPLE_DRAWS = 2048
TIMES_OFF = 10


def counted_from(draws: DrawsSoFar, burn_in: int) -> int:
    """The draw from which divergences count.

    A burn-in that is no clear transient may be a chain's visit to the very region where the
    sampler fails, so the divergences in it still count.
    """
    return burn_in if burn_in and draws.stats.burn_in()[1] else 0


def divergences(draws: DrawsSoFar, burn_in: int, *, locate: bool = True) -> Finding | None:
    if not draws.divergent().size:
        return None
    start = counted_from(draws, burn_in)
    if not (count := (found := draws.divergent(start)).shape[1]):
        return None
    chains, total = draws.spec.chains, draws.spec.chains * (draws.count - start)
    message = f"{plural(count, 'divergence')} after warm-up ({percent(count / total)} of draws)"
    remedy = (
        "The draws may be biased. Raise the target acceptance rate, or reparameterise the model."
    )
    by_chain = np.bincount(found[0], minlength=chains)
    alone = (
        [int(by_chain.argmax())] if chains > 2 and by_chain.max() >= max(20, 0.9 * count) else []
    )
    if alone:
        message += f", {by_chain.max():,} of them in {chain_list(alone)}"
    names, place, is_low = _location(draws, found, start) if locate else ([], "", False)
    if names:
        message += f". They gather {place}"
    if is_low:
        remedy = (
            f"The draws may be biased. If {printable(names[0])} is a scale or its log, this is a "
            "funnel: give what depends on it a non-centred form. Otherwise raise the target "
            "acceptance rate."
        )
    return Finding(
        kind="divergences",
        message=f"{message}.",
        remedy=remedy,
        parameters=names,
        chains=alone,
        value=count,
    )


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def _location(draws: DrawsSoFar, found: Indices, start: int) -> tuple[list[str], str, bool]:
    """The parameters at an end of whose range divergences gather, where, and if at the low end."""
    spec = draws.spec
    _, visits = np.unique(found[1] // _SEPARATE * spec.chains + found[0], return_index=True)
    if len(visits) < _FEWEST_LOCATED:
        return [], "", False
    most = min(_MOST_LOCATED, max(32, _LOCATED_VALUES // len(spec.names)))
    chosen = found[:, visits[np.array(thinned(range(len(visits)), most))]]
    points, places = draws.source.picked(*chosen)[:, spec.watched], np.arange(len(spec.watched))
    if len(places) > _LOCATED_COLUMNS:
        figures = draws.stats.figures(draws.first_block(start), mixing_figures)
        offsets = (points - figures["mean"]) / figures["sd"]
        # At the short end of a skewed parameter, the offsets are small but all alike.
        scores = np.nan_to_num(np.abs(offsets.mean(axis=0)) / np.fmin(offsets.std(axis=0), 1))
        scores = np.maximum(scores, np.nan_to_num(np.abs(offsets).mean(axis=0)) - 1)
        places = np.argsort(-scores, kind="stable")[:_LOCATED_COLUMNS]
    if draws.density:
        places = places[spec.watched[places] != draws.density[0]]
    if not len(places):
        return [], "", False
    span = thinned(range(start, draws.count), max(16, _SAMPLE_DRAWS // spec.chains))
    ordered = np.sort(draws.read(span, spec.watched[places]).reshape(len(places), -1))
    shares = np.array([_shares(*pair) for pair in zip(ordered, points.T[places], strict=True)])
    leans = shares.mean(axis=1) - 0.5
    least = -ndtri(_LOCATION_LEVEL / 2 / len(spec.watched)) / math.sqrt(12 * len(points))
    if np.abs(leans).max() <= max(least, 0.15):
        outward = np.abs(2 * shares - 1).mean(axis=1) - 0.5
        names = [spec.names[spec.watched[places[outward.argmax()]]]]
        is_clear = outward.max() > max(least, 0.2)
        return (names, f"at both ends of {folded(names)}", False) if is_clear else ([], "", False)
    order = np.argsort(-np.abs(leans), kind="stable")
    order = order[np.abs(leans[order]) > max(least, 0.15, 0.85 * np.abs(leans).max())]
    order = order[: max(1, (np.abs(leans[order]) > 0.3).sum())]  # the runners-up must be clear
    names, best = spec.named(spec.watched[places[order]]), order[0]
    usual, typical = float(np.median(ordered[best])), float(np.median(points[:, places[best]]))
    is_small = bool(leans[best] < 0 <= ordered[best, 0])
    end = "small" if is_small else "low" if leans[best] < 0 else "high"
    spread = abs(typical) if is_small else abs(usual - typical)
    place = (
        f"where {printable(names[0])} is {end} (median {estimate(typical, 10 * spread, 10)}, "
        f"against {estimate(usual, 10 * spread, 10)} in all draws)"
    )
    also = f", and at an end of {folded(names[1:])}" if names[1:] else ""
    return names, place + also, bool(leans[best] < 0)


def _shares(ordered: Array, points: Array) -> Array:
    """The share of `ordered` below each point; ties count half."""
    below = np.searchsorted(ordered, points) + np.searchsorted(ordered, points, "right")
    return below / (2 * len(ordered))


def low_energy(draws: DrawsSoFar, start: int) -> Finding | None:
    if (figures := draws.energy_fractions(start)) is None:
        return None
    if not (chains := np.flatnonzero(figures < LOWEST_EBFMI).tolist()):
        return None
    worst = float(np.nanmin(figures))
    return Finding(
        kind="low_energy",
        message=f"E-BFMI is under {LOWEST_EBFMI} in {chain_list(chains)} "
        f"({'lowest ' if len(chains) > 1 else ''}{worst:.2f}).",
        remedy="The sampler may miss the tails. Reparameterise the model: funnels and heavy "
        "tails are the usual causes.",
        chains=chains,
        value=worst,
    )


def tree_depth(draws: DrawsSoFar, start: int) -> Finding | None:
    """Depths past the limit show that it is not the limit, and then nothing can be said."""
    limit = draws.spec.max_treedepth or USUAL_DEPTH_LIMIT
    blocks = draws.statistic_blocks("treedepth__", start)
    if blocks is None or np.fmax.reduce(blocks.high, axis=None) != limit:
        return None
    depths = draws.statistic("treedepth__", start, 4 * _SAMPLE_DRAWS)
    assert depths is not None
    shares = (depths >= limit).mean(axis=1)
    if (share := float(shares.mean())) <= _MOST_AT_LIMIT:
        return None
    chains = np.flatnonzero(shares > _MOST_AT_LIMIT).tolist()
    chains = chains if 2 * len(chains) <= len(shares) else []
    return Finding(
        kind="tree_depth",
        message=f"{percent(share)} of draws hit the tree-depth limit of {limit}"
        f"{f', in {chain_list(chains)}' if chains else ''}.",
        remedy="That costs time, not accuracy. Rescale or decorrelate the parameters, use a dense "
        "metric, or raise the limit.",
        chains=chains,
        value=share,
    )


def slow_chain(draws: DrawsSoFar, start: int) -> Finding | None:
    def means(name: str) -> Array | None:
        blocks = draws.statistic_blocks(name, start)
        return None if blocks is None else blocks.chain_means[:, 0]

    return odd_step_size(means("stepsize__")) or many_steps(means("n_leapfrog__"))


def odd_step_size(sizes: Array | None) -> Finding | None:
    return None if sizes is None else lagging(sizes, "a step size of {}", is_low=True)


def many_steps(steps: Array | None) -> Finding | None:
    return None if steps is None else lagging(steps, "{} steps a draw", is_low=False)


@np.errstate(invalid="ignore", divide="ignore")
def lagging(figures: Array, what: str, *, is_low: bool) -> Finding | None:
    """The chains whose figure is ten times below, or above, the typical one. NaN is unknown."""
    known = np.sort(figures[np.isfinite(figures)])
    if len(known) < 2:
        return None
    usual = float(known[len(known) // 2] if is_low else known[(len(known) - 1) // 2])
    times = usual / figures if is_low else figures / usual
    if not (usual > 0 and (chains := np.flatnonzero(times >= TIMES_OFF).tolist())):
        return None
    worst = int(np.nanargmax(times))
    return Finding(
        kind="slow_chain",
        message=f"{chain_list(chains).capitalize()} {'has' if len(chains) == 1 else 'have'} "
        f"{what.format(f'{figures[worst]:.3g}')}, against {usual:.3g} in the others"
        f"{f', at worst (chain {worst})' if len(chains) > 1 else ''}.",
        remedy="The run waits for its slowest chain. Start again from other initial values, or "
        "lengthen the warm-up.",
        chains=chains,
        value=float(times[worst]),
    )
