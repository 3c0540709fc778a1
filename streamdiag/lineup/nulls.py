"""Null traces: the same draws, rearranged into stationary, well-mixed chains.

The chains are cut into pieces, which are shuffled across chains and time and joined where their
ends nearly meet (matched blocks: Carlstein et al., 1998). Every null is a permutation of the data,
so it has exactly the same marginal. It also keeps what a fitted Gaussian process would lose and a
judge would notice: rejected proposals, discrete values and excursions into the tails.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import fft, stats
from scipy.cluster.hierarchy import DisjointSet

from streamdiag.lineup.scoring import PANELS
from streamdiag.model.draws import Array, Indices, as_numbers
from streamdiag.model.errors import InputError, whole_number

MIN_DRAWS = 32
PIECES_PER_CHAIN = 10
MIN_PIECES = 24
JOIN_SLACK = 2.0  # sd of the distance, in rank among all cuts, between two ends that are joined
TREND_SHARE = 0.3
TREND_COSINES = 8


class Lineup(NamedTuple):
    """`panels` is (panels, chains, draws); `answer` is the real one's number, counted from 1."""

    panels: Array
    answer: int


def make(chains: ArrayLike, panels: int = PANELS, seed: int | None = None) -> Lineup:
    """Hide one parameter's (chains, draws) among `panels - 1` well-mixed shuffles of them.

    A `seed` repeats the lineup, so whoever knows it can find the answer.
    """
    panels = whole_number("panels", panels, least=2)
    real = _checked(chains)
    rng = np.random.default_rng(None if seed is None else whole_number("seed", seed, least=0))
    answer = int(rng.integers(panels))
    ranks = _without_transient(stats.rankdata(real).reshape(real.shape))
    stationary = _arranged(real, _without_trend(ranks) if _has_gross_trend(ranks) else ranks, rng)
    # A shuffle still resembles what it was made from. So the nulls are made from one shuffle of
    # the data: then they and the data are all one shuffle from it (Besag and Clifford, 1989).
    source = _shuffled(stationary, rng)
    drawn = [real if panel == answer else _shuffled(source, rng) for panel in range(panels)]
    return Lineup(np.stack(drawn), answer + 1)


def _checked(chains: ArrayLike) -> Array:
    real = np.atleast_2d(as_numbers(chains, "Draws"))
    if real.ndim != 2 or not len(real):
        raise InputError(f"Draws have shape {real.shape}. Give one parameter's (chains, draws).")
    if real.shape[1] < MIN_DRAWS:
        raise InputError(
            f"A lineup needs {MIN_DRAWS} draws a chain, and there are {real.shape[1]}. "
            "Sample for longer."
        )
    if not np.isfinite(real).all():
        chain, draw = np.argwhere(~np.isfinite(real))[0]
        raise InputError(
            f"Draw {draw:,} of chain {chain} is {real[chain, draw]}, which a trace cannot show. "
            "Choose another parameter, or draws that are all finite."
        )
    if real.min() == real.max():
        raise InputError(
            f"Every draw is {real[0, 0]:g}, so all panels would be alike. "
            "Choose a parameter that varies."
        )
    return real


def _without_transient(ranks: Array) -> Array:
    """Replace a chain's approach from a far start with the mirror image of what follows it."""
    covered = ranks.copy()
    for chain in covered:
        side = np.sign(chain - np.median(chain[len(chain) // 2 :]))
        arrival = int(np.argmax(side != side[0]))
        rest = chain[arrival:]
        if arrival <= len(rest) and not rest.min() <= chain[0] <= rest.max():
            chain[:arrival] = rest[:arrival][::-1]
    return covered


def _has_gross_trend(ranks: Array) -> bool:
    """Whether the chains' quarters differ so much that matched joins would rebuild the trend.

    Shuffling alone destroys a weaker one. Removing a trend from healthy chains would make the
    nulls mix better than the data, and the real panel stand out.
    """
    chains, draws = ranks.shape
    blocks = ranks[:, : draws // 16 * 16].reshape(4 * chains, 4, -1).mean(axis=2)
    between, within = blocks.mean(axis=1).var(ddof=1), blocks.var(axis=1, ddof=1).mean()
    beyond_chance = 4 * between > stats.f.isf(1e-3, 4 * chains - 1, 12 * chains) * within
    return bool(beyond_chance and between > TREND_SHARE * ranks.var())


def _without_trend(ranks: Array) -> Array:
    """Ranks within each chain, once its level and slow waves are gone."""
    waves = fft.dct(ranks, axis=1)
    waves[:, : min(TREND_COSINES, ranks.shape[1] // 8)] = 0
    residual = fft.idct(waves, axis=1).ravel()
    # A rejected proposal stays a repeat: a run of equal draws takes its first draw's residual.
    _, first, run = np.unique(_runs(ranks), return_index=True, return_inverse=True)
    return np.asarray(stats.rankdata(residual[first][run].reshape(ranks.shape), axis=1))


def _runs(chains: Array) -> Indices:
    """For each draw, the number of the run of equal draws that it belongs to."""
    return np.asarray(np.cumsum(np.diff(chains, axis=1, prepend=np.nan) != 0) - 1)


def _arranged(real: Array, ranks: Array, rng: np.random.Generator) -> Array:
    """The real values in the order of `ranks`; ties fall run by run, so that runs stay whole."""
    order = np.lexsort((rng.random(ranks.size)[_runs(ranks)], ranks.ravel()))
    arranged = np.empty(real.size)
    arranged[order] = np.sort(real, axis=None)
    return arranged.reshape(real.shape)


def _shuffled(values: Array, rng: np.random.Generator) -> Array:
    chains, draws = values.shape
    flat = values.ravel()
    pieces = min(max(PIECES_PER_CHAIN * chains, MIN_PIECES), flat.size // 2)
    # Even spacing bounds the longest piece; the jitter gives every null its own cuts.
    cuts = ((np.arange(pieces) + rng.random(pieces)) * flat.size / pieces).astype(np.intp)
    starts = np.union1d(cuts, np.arange(chains) * draws)
    ends = np.append(starts[1:], flat.size)
    before = flat[np.where(starts % draws, starts - 1, starts)]
    order = _tour(_roughly_sorted(flat[ends - 1], rng), _roughly_sorted(before, rng))
    ring = np.concatenate([flat[starts[piece] : ends[piece]] for piece in order])
    return np.roll(ring, rng.integers(ring.size)).reshape(values.shape)


def _roughly_sorted(values: Array, rng: np.random.Generator) -> Indices:
    order = np.lexsort((rng.random(len(values)), values))
    return order[np.argsort(rng.normal(np.arange(len(values)), JOIN_SLACK))]


def _tour(leaving: Indices, entering: Indices) -> list[int]:
    """One circuit of all pieces, in which `entering[i]` follows `leaving[i]` or a neighbour."""
    follower = dict(zip(leaving.tolist(), entering.tolist(), strict=True))
    circuits = DisjointSet(follower)
    for piece, after in follower.items():
        circuits.merge(piece, after)
    # Swapping the followers of two pieces on different circuits splices those circuits.
    for one, other in zip(leaving[:-1].tolist(), leaving[1:].tolist(), strict=True):
        if circuits.merge(one, other):
            follower[one], follower[other] = follower[other], follower[one]
    order = [0]
    while follower[order[-1]]:
        order.append(follower[order[-1]])
    return order
