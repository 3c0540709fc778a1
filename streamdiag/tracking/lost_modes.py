"""Whether a burn-in hides a mode: a chain stayed level where the kept draws never reach."""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from streamdiag.model.draws import Array, Figures, Indices
from streamdiag.model.finding import Finding
from streamdiag.model.names import folded
from streamdiag.model.text import chain_list, printable
from streamdiag.stats.blocks import Blocks
from streamdiag.stats.ess import mixing
from streamdiag.stats.ranks import normal_scores
from streamdiag.stats.stays import WINDOW, draws_apart, is_in_transient, level_stays
from streamdiag.tracking.draws_so_far import DrawsSoFar, thinned
from streamdiag.tracking.mixing_findings import against, density_clause, trap_depth
from streamdiag.tracking.running_stats import RunningStats

_FEWEST_APART = 8  # draws; the screen undercounts a stay that is shallow or spans blocks
_MOST_COLUMNS = 64
_EARLY_DRAWS = 8192
_KEPT_DRAWS = 4096
_SAMPLE_VALUES = 1 << 22
_LONG_STAY, _FEWEST_KEPT, _AMPLE_KEPT = 10, 30, 200  # autocorrelation times


class _Evidence(NamedTuple):
    column: int
    chain: int
    draws: Indices
    level: float
    kept_level: float
    density_gap: float | None  # its log density, less that of the kept draws


@np.errstate(invalid="ignore", divide="ignore", over="ignore")
def lost_mode(draws: DrawsSoFar, burn_in: int, among: Indices | None = None) -> Finding | None:
    """A transient may be dropped, and so may a trap whose log density is clearly lower.

    All watched columns are searched, or those `among` them that are given.
    """
    if not 3 * WINDOW <= burn_in <= draws.count - 3 * WINDOW:
        return None
    found = _stays(draws, burn_in, draws.spec.watched if among is None else np.sort(among))
    if not (stays := sorted(found, key=lambda stay: -len(stay.draws))):
        return None
    names = draws.at_fault(np.array([*dict.fromkeys(stay.column for stay in stays)]))
    stay = next(stay for stay in stays if draws.spec.names[stay.column] == names[0])
    chains = sorted({stay.chain for stay in stays})
    which = f"{printable(names[0])}: " if len(names) > 1 else ""
    message = (
        f"{chain_list(chains).capitalize()} stayed at a level of {folded(names)} that no chain "
        f"reaches after draw {burn_in:,} ({which}{against(stay.level, stay.kept_level)}, in draws "
        f"{stay.draws[0]:,} to {stay.draws[-1] + 1:,}"
        f"{f' of chain {stay.chain}' if len(chains) > 1 else ''})"
        f"{'' if stay.density_gap is None else density_clause(stay.density_gap)}."
    )
    remedy = (
        "It may be a mode that the later draws leave out. Start some chains there, or use a "
        "sampler that tempers"
    )
    if draws.density is None:
        remedy += "; with the log density as lp__, a mere trap would be told from a mode"
    return Finding(
        kind="lost_mode",
        message=message,
        remedy=f"{remedy}.",
        parameters=names,
        chains=chains,
        value=len(stay.draws),
    )


def _stays(draws: DrawsSoFar, burn_in: int, among: Indices) -> Iterator[_Evidence]:
    columns, span = _candidates(draws, burn_in, among)
    if not len(columns):
        return
    chains, later = draws.spec.chains, thinned(range(burn_in, draws.count), _KEPT_DRAWS)
    span = thinned(span, _EARLY_DRAWS)
    span = span[: len(span) - len(span) % WINDOW]
    places = np.array(span).reshape(-1, WINDOW)
    density, kept_density = draws.read_density(span), draws.read_density(later)
    columns = columns[: max(4, _SAMPLE_VALUES // (chains * (len(span) + len(later))))]
    samples, kept_samples = draws.read(span, columns), draws.read(later, columns)
    samples = samples.reshape(len(columns), chains, -1, WINDOW)

    @cache
    def distances() -> Array:
        centres, sds = (f(kept_samples, axis=(1, 2), keepdims=True) for f in (np.median, np.std))
        return np.asarray(np.abs(samples.mean(axis=3) - centres) / sds)

    before = int((places[:, 0] < burn_in).sum())
    for column, windows, kept in zip(columns.tolist(), samples, kept_samples, strict=True):
        stays = list(level_stays(windows, before, kept))
        time = _autocorrelation_time(kept) if stays else 1
        if kept.size < _FEWEST_KEPT * time:  # draws that have not mixed may yet go anywhere
            continue
        long = _LONG_STAY * time * later.step / (WINDOW * span.step)
        # Few independent draws reach less far, so an ordinary visit to a tail may pass them.
        beyond = 0.3 if kept.size >= _AMPLE_KEPT * time else 0.95
        for stay in (stay for stay in stays if stay.beyond >= beyond or len(stay.windows) >= long):
            chain, gap = stay.chain, None
            if density is not None and kept_density is not None:
                own = density[chain].reshape(-1, WINDOW)[stay.windows]
                gap = float(np.median(own) - np.median(kept_density))
                if not gap >= -trap_depth(kept_density):
                    continue
            elif is_in_transient(distances(), stay):
                continue
            # A point that a chain could not leave at first says nothing of the mass around it.
            is_blind = draws.density is None or column == draws.density[0]
            if is_blind and _is_start(draws, chain, int(places[stay.windows[-1], 0])):
                continue
            levels = float(np.median(windows[chain, stay.windows])), float(np.median(kept))
            covered = (places[stay.windows, :, None] + np.arange(span.step)).ravel()
            yield _Evidence(column, chain, covered, *levels, gap)


def _candidates(draws: DrawsSoFar, burn_in: int, among: Indices) -> tuple[Indices, range]:
    """The columns with the most early draws apart, and the draws in which to look for a stay."""
    dropped, width = draws.first_block(burn_in), draws.accumulator.width

    def screen(blocks: Blocks, _: object) -> Figures:
        counts = draws_apart(blocks[:dropped], blocks[dropped:])
        is_marked = (counts >= _FEWEST_APART / 4).any(axis=1)
        return {
            "apart": np.nan_to_num(counts).sum(axis=0).max(axis=0),
            "first": is_marked.argmax(axis=0).astype(float),
            "last": dropped - is_marked[::-1].argmax(axis=0).astype(float),
        }

    figures = RunningStats(draws.accumulator, among, None).figures(0, screen)
    places = np.flatnonzero(figures["apart"] >= _FEWEST_APART)
    if not len(places := places[np.argsort(-figures["apart"][places], kind="stable")]):
        return places, range(0)
    places = places[:_MOST_COLUMNS]
    first, last = int(figures["first"][places].min()), int(figures["last"][places].max())
    margin = max(width, 8 * WINDOW)  # to include the moves to that level and back
    span = range(max(0, first * width - margin), min(draws.count, last * width + margin))
    return among[places], span


def _autocorrelation_time(kept: Array) -> float:
    (scores,) = normal_scores(kept[None], folded=False)
    return max(1.0, float(np.nan_to_num(kept.size / mixing(scores).ess[0])))


def _is_start(draws: DrawsSoFar, chain: int, draw: int) -> bool:
    """Whether the chain was still at its first point, in every watched column."""
    rows = draws.source.picked(np.array([chain, chain]), np.array([0, draw]))[:, draws.spec.watched]
    return bool(np.array_equal(rows[0], rows[1], equal_nan=True))
