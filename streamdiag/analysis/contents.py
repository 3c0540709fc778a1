"""What a summary says, in the order it is printed."""

import math
from collections.abc import Iterator

import numpy as np

from streamdiag.analysis.diagnostics import Diagnostics
from streamdiag.analysis.printing import FLAG, Column, Grid, Sentence
from streamdiag.model.draws import Array, Indices, Mask
from streamdiag.model.text import estimate, listing, number, plural
from streamdiag.stats.classical import ACCURACY, CRITICAL, LEVEL, MINIMUM, QUANTILE
from streamdiag.stats.exact import HPD_SHARE

_MANY = 20
_MOST_CHAINS = 8
_STYLES = {"converged": "bold green", "not_converged": "bold red"}


def contents(summary: Diagnostics) -> list[Sentence | Grid]:
    count, series = len(summary.names), summary.series
    is_sorted = count > min(_MANY, summary.rows or _MANY)
    shown = (summary.worst_first if is_sorted else np.arange(count))[: summary.rows or None]
    parts: list[Sentence | Grid] = [*opening(summary), Sentence("")]
    for finding in summary.findings:
        parts += [Sentence(finding.message, "bold yellow"), Sentence(finding.remedy), Sentence("")]
    title = "Worst first" if len(shown) == count else f"The worst {len(shown):,} of {count:,}"
    parts.append(estimates(summary, shown, title if is_sorted else ""))
    parts.append(errors(summary, shown))
    if summary.all:
        parts += classical(summary, shown)
        series = series or [summary.names[p] for p in summary.worst_first[:1] if summary.varies[p]]
    parts += [_geweke_series(summary, name) for name in series]
    return [*parts, *_closing(summary)]


def opening(summary: Diagnostics) -> Iterator[Sentence]:
    source, end = summary.source, summary.burn_in + summary.draws
    shape = f"{plural(summary.chains, 'chain')}, {plural(len(summary.names), 'parameter')}"
    yield Sentence(f"{source.origin}: {shape}" if source.origin else shape, "bold")
    if summary.reason:
        yield Sentence(
            f"Using draws {summary.burn_in:,} to {end:,} of each chain: {summary.reason}."
        )
    else:
        yield Sentence(f"Using all {plural(end, 'draw')} of each chain.")
    yield from map(Sentence, summary.remarks)


def _names(summary: Diagnostics, shown: Indices) -> Column:
    return Column("", [summary.names[place] for place in shown])


def _column(heading: str, values: Array, spec: str, flagged: Mask | None = None) -> Column:
    flags = np.zeros(len(values), np.bool_) if flagged is None else flagged
    pairs = zip(values.tolist(), flags.tolist(), strict=True)
    return Column(heading, [number(value, spec) + (FLAG if flag else "") for value, flag in pairs])


def _located(summary: Diagnostics, shown: Indices, headings: dict[str, str]) -> list[Column]:
    """Figures in the parameters' own units, with the digits that their spread calls for."""
    # A heavy tail inflates the sd, so the interval may ask for more digits.
    sd, quarter = summary["sd"][shown], (summary["q97.5"][shown] - summary["q2.5"][shown]) / 4
    scales = np.where(quarter > 0, np.fmin(sd, quarter), sd).tolist()
    return [
        Column(heading, list(map(estimate, summary[key][shown].tolist(), scales, strict=True)))
        for key, heading in headings.items()
    ]


def _percents(summary: Diagnostics) -> dict[str, str]:
    return {key: f"{key.removeprefix('q')}%" for key in summary.quantiles}


def _mcse(summary: Diagnostics, shown: Indices, heading: str, of: str) -> Column:
    """Flagged where the mean or quantile misses its precision."""
    missed, ending = summary.judgement.missed, "" if of == "mean" else f"_{of}"
    names = {name for setting in ("mcse", "within") for name in missed.get(setting + ending, ())}
    flagged = np.array([summary.names[place] in names for place in shown.tolist()])
    return _column(heading, summary[f"mcse_{of}"][shown], ".2g", flagged)


def estimates(summary: Diagnostics, shown: Indices, title: str) -> Grid:
    judged, rhat = summary.judged[shown], summary["rhat"][shown]
    least = summary.spec.least_ess[summary.spec.parameters[shown]]

    def ess(heading: str, key: str) -> Column:
        return _column(heading, summary[key][shown], ".0f", judged & (summary[key][shown] < least))

    diagnostics = [
        _mcse(summary, shown, "MCSE", "mean"),
        _column("R-hat", rhat, ".3f", judged & (rhat > summary.rule.rhat)),
        ess("bulk", "ess_bulk"),
        ess("tail", "ess_tail"),
    ]
    located = _located(summary, shown, {"mean": "mean", "sd": "sd"} | _percents(summary))
    return Grid(title, _names(summary, shown), [located, diagnostics])


def errors(summary: Diagnostics, shown: Indices) -> Grid:
    """The figures that the table of `estimates` has no room for."""
    headings = {"sd": "sd"} | _percents(summary)
    groups = [
        [_mcse(summary, shown, heading, key) for key, heading in headings.items()],
        _located(summary, shown, {"hpd_low": "HPD from", "hpd_high": "to"}),
        [_column("Pareto k", summary["pareto_k"][shown], "z.2f")],
    ]
    title = f"MCSE of the sd and quantiles, {HPD_SHARE:.0%} HPD interval, and the heavier tail"
    return Grid(title, _names(summary, shown), groups)


def classical(summary: Diagnostics, shown: Indices) -> Iterator[Sentence | Grid]:
    names = _names(summary, shown)
    chains = range(min(summary.chains, _MOST_CHAINS))

    def column(heading: str, key: str, spec: str) -> Column:
        return _column(heading, summary[key][shown], spec)

    standard_errors = [
        column("naive SE", "se_naive", ".3g"),
        column("time-series SE", "se_time_series", ".3g"),
        column("spectral ESS", "ess_spectral", ".0f"),
    ]
    factors = [column("PSRF", "psrf", ".3f"), column("upper", "psrf_upper", ".3f")]
    if summary.chains > 1:
        yield Grid("Standard errors and Gelman-Rubin", names, [standard_errors, factors])
    else:
        yield Grid("Standard errors", names, [standard_errors])
    lags = [key for key in summary if key.startswith("autocorr_")]
    groups = [[column(key.replace("autocorr_", "lag "), key, ".3f") for key in lags]]
    groups.append([column("rejection", "rejection", ".3f")])
    yield Grid("Autocorrelation and rejection rate", names, groups)

    first, last = summary.fractions
    title = f"Geweke z: the first {first * 100:g}% against the last {last * 100:g}%"
    yield Grid(title, names, [_scores(summary["geweke"][shown].T)])
    yield Grid(
        "Heidelberger-Welch: stationary from, p-value, half-width within 10% of the mean",
        names,
        [_heidelberger(summary, shown, chain) for chain in chains],
    )
    aim = f"the {QUANTILE:.1%} quantile to within {ACCURACY}"
    if summary.draws >= MINIMUM:
        keys = {"burn_in": ("chain {}: burn-in", ".0f"), "total": ("total", ".0f")}
        keys["dependence"] = ("factor", ".1f")
        groups = [
            [
                _column(heading.format(chain), summary[f"raftery_{key}"][shown, chain], spec)
                for key, (heading, spec) in keys.items()
            ]
            for chain in chains
        ]
        yield Grid(f"Raftery-Lewis: draws needed for {aim}", names, groups)
    else:
        yield Sentence(f"Raftery-Lewis needs {MINIMUM:,} draws a chain, for {aim}.")
        yield Sentence("")


def _scores(by_chain: Array) -> list[Column]:
    return [
        _column(f"chain {chain}", scores, ".2f", np.abs(scores) > CRITICAL)
        for chain, scores in enumerate(by_chain[:_MOST_CHAINS])
    ]


def _heidelberger(summary: Diagnostics, shown: Indices, chain: int) -> list[Column]:
    def figure(key: str) -> Array:
        return summary[f"heidel_{key}"][:, chain][shown]

    starts = _column(f"chain {chain}", figure("start"), ".0f")
    for place in np.flatnonzero(figure("stationary") == 0):
        starts.cells[place] = f"never{FLAG}"
    words = {0.0: "no", 1.0: "yes"}
    narrow = Column("width", [words.get(flag, "-") for flag in figure("halfwidth_ok").tolist()])
    return [starts, _column("p", figure("p"), ".3f"), narrow]


def _geweke_series(summary: Diagnostics, name: str) -> Grid:
    starts, scores = summary.geweke_series(name)
    dropped = Column("dropped", [f"{start:,}" for start in starts])
    return Grid(f"Geweke z of {name} against the start point", dropped, [_scores(scores)])


def geweke_counts(summary: Diagnostics) -> tuple[int, int, float]:
    """How many scores are beyond the critical value, of how many, and the count expected."""
    scores = np.abs(summary["geweke"])
    tested = int((~np.isnan(scores)).sum())
    return int((scores > CRITICAL).sum()), tested, LEVEL * tested


def classical_remarks(summary: Diagnostics) -> Iterator[str]:
    if summary.chains > _MOST_CHAINS:
        yield f"Per-chain tables show the first {_MOST_CHAINS} chains; JSON has them all."
    flagged, tested, expected = geweke_counts(summary)
    yield (
        f"Geweke: {flagged:,} of {tested:,} scores are beyond {CRITICAL}; "
        f"{expected:,.1f} are expected by chance."
    )
    joint = {"PSRF": (*summary.multivariate, ".3f"), "ESS": (*summary.multivariate_ess, ",.0f")}
    for name, (figure, remark, spec) in joint.items():
        value = "undefined" if math.isnan(figure) else format(figure, spec)
        yield f"Multivariate {name}: {value}{f' ({remark})' if remark else ''}."
    rate = number(summary.rejection_rate, ".3f")
    yield f"Rejection rate: {rate} (draws that repeat the one before in every parameter)."


def cap_remarks(summary: Diagnostics) -> Iterator[str]:
    if summary.capped:
        yield (
            f"ESS is capped at {summary.ess_cap:,.0f} (N log10 N), since higher estimates are "
            f"unstable: {listing(summary.capped)}."
        )


def overall(summary: Diagnostics) -> Iterator[str]:
    if summary.dic:
        deviance, penalty, total = (number(figure, ".1f") for figure in summary.dic)
        yield f"DIC: {total} (mean deviance {deviance}, pV {penalty})."
    for reason in dict.fromkeys(summary.undefined.values()):
        names = [name for name, why in summary.undefined.items() if why == reason]
        yield f"No R-hat or ESS ({reason}): {listing(names)}."
    if rare := [summary.names[place] for place in np.flatnonzero(summary["rare"])]:
        yield f"Poorly estimated, as under 10 draws differ from the rest: {listing(rare)}."
    yield from cap_remarks(summary)
    if ignored := [summary.names[place] for place in np.flatnonzero(~summary.judged)]:
        yield f"Not judged, by the run's rule: {listing(ignored)}."
    if summary.source.verdict:
        yield f"The run's verdict was {summary.source.verdict.headline}."


def _closing(summary: Diagnostics) -> Iterator[Sentence]:
    judgement = summary.judgement
    yield from map(Sentence, classical_remarks(summary) if summary.all else ())
    yield from map(Sentence, overall(summary))
    yield Sentence(f"Thresholds ({FLAG} marks a miss; bulk and tail are ESS):")
    yield from (Sentence(f"  {line}") for line in judgement.thresholds)
    yield Sentence("Trend tests, which a healthy run sometimes fails by chance:")
    yield from (Sentence(f"  {line}") for line in judgement.trends)
    is_whole = not (summary.burn_in or judgement.status == "converged")
    if is_whole and not summary.source.verdict and (transient := summary.transient):
        yield Sentence(
            f"The first {plural(transient, 'draw')} of each chain hold a clear transient, "
            "which a burn-in of 'auto' drops."
        )
    faults = [fault.message for fault in judgement.faults if fault.message not in str(judgement)]
    yield from (Sentence(message, "yellow") for message in faults[:6])
    if faults[6:]:
        yield Sentence(f"More faults like these: {len(faults[6:]):,}.", "yellow")
    yield Sentence(judgement.sentence, _STYLES.get(judgement.status, "bold yellow"))
