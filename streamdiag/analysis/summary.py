"""`summary`, and the forms that its result takes: text, HTML, plain data and a DataFrame."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console, ConsoleOptions, RenderResult

from streamdiag.analysis.contents import cap_remarks, contents, geweke_counts
from streamdiag.analysis.diagnostics import Diagnostics
from streamdiag.analysis.printing import as_html, as_lines
from streamdiag.analysis.sources import as_draws
from streamdiag.model.errors import InputError
from streamdiag.model.rule import Rule

_KINDS: dict[str, type] = {
    "heidel_stationary": bool,
    "heidel_halfwidth_ok": bool,
    "heidel_start": int,
    "raftery_burn_in": int,
    "raftery_total": int,
    "raftery_minimum": int,
}


class Summary(Diagnostics):
    """What `summary` returns. Print it, or index it: `summary["rhat"]` has a value a name.

    Per-chain figures, such as `summary["geweke"]`, have a second axis of chains. `names` lists the
    parameters, `chains` and `draws` count what is kept after `burn_in`, and `judgement` says
    whether those draws have converged. `findings` names the causes of any trouble.
    """

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `summary --json` prints it; what is undefined is None."""
        return _as_record(self)

    def to_pandas(self) -> Any:
        """A row a parameter. Per-chain figures get a column a chain, as in `geweke[0]`."""
        import pandas

        columns = {}
        for key in self:
            if self[key].ndim == 1:
                columns[key] = self[key]
            else:
                columns |= {f"{key}[{chain}]": part for chain, part in enumerate(self[key].T)}
        return pandas.DataFrame(columns, index=pandas.Index(self.names, name="parameter"))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return as_lines(contents(self), options.max_width)

    def __repr__(self) -> str:
        return "\n".join(line.plain for line in as_lines(contents(self), 80))

    def _repr_html_(self) -> str:
        return as_html(contents(self))


def summary(
    draws: Any,
    names: Iterable[str] | None = None,
    *,
    burn_in: int | str = "auto",
    until: int | str | None = None,
    all: bool = False,
    rule: Rule | None = None,
    quantiles: Sequence[float] | float = (),
    max_treedepth: int | None = None,
    geweke_fractions: tuple[float, float] = (0.1, 0.5),
    chains: int | None = None,
    **options: Any,
) -> Summary:
    """Diagnose finished draws; with `all`, by the classical tests too.

    `draws` is a (chains, draws, parameters) array, a dict of (chains, draws, ...) arrays, a
    DataFrame, an ArviZ tree, a `Run`, or the paths of a sampler's files. `burn_in="auto"` drops
    only a clear transient, and takes a stored run's range from its verdict; `until` cuts
    each chain elsewhere, and "all" reaches the draws past a verdict. `rule` sets the
    judgement's thresholds and, by `only` and `ignore`, the parameters; a run has its own by
    default. `quantiles` are given beside the usual three and the rule's own, and are not judged.
    `max_treedepth` is the sampler's limit, where the draws do not state it and it is not 10.
    `chains` confirms the first axis where there are more chains than draws.

    `options` say how to read a table, where it leaves that open: `walkers` (how many take turns in
    its rows), `chain_column`, `counter` and `weights` (each a column, or "none"), `delimiter`,
    `decimal` and `format`.
    """
    first, last = geweke_fractions
    if not (first > 0 and last > 0 and first + last <= 1):
        raise InputError(
            f"Geweke's fractions are {first} and {last}. Each must be above 0, and together at "
            "most 1, as 0.1 and 0.5 are."
        )
    shares = Rule(within=1).changed(quantiles=quantiles).quantiles  # checked as a rule's are
    named = as_draws(draws, names, chains, **options)
    if max_treedepth is not None:
        named = replace(named, max_treedepth=max_treedepth)
    return Summary(named, burn_in, rule, all, (first, last), until, shares)


def _plain(figures: ArrayLike, kind: type = float) -> Any:
    """Nested lists, with None for what JSON has no number for."""
    values = np.asarray(figures, np.float64)
    finite = np.isfinite(values)
    cells = np.where(finite, values, 0).astype(kind).astype(object)
    cells[~finite] = None
    return cells.tolist()


def _as_record(summary: Summary) -> dict[str, Any]:
    judgement, verdict = summary.judgement, summary.source.verdict
    record: dict[str, Any] = {
        "chains": summary.chains,
        "draws": summary.draws,
        "burn_in": summary.burn_in,
        "parameters": _parameters(summary),
    }
    if summary.all:
        flagged, _, expected = geweke_counts(summary)
        record |= {
            "mpsrf": _plain(summary.mpsrf),
            "mpsrf_remark": summary.multivariate[1] or None,
            "mess": _plain(summary.mess),
            "mess_remark": summary.multivariate_ess[1] or None,
            "geweke_flagged": flagged,
            "geweke_expected": expected,
            "rejection_rate": _plain(summary.rejection_rate),
        }
    for name in summary.series:
        starts, scores = summary.geweke_series(name)
        record["parameters"][name]["geweke_series"] = {
            "start": starts.tolist(),
            "z": _plain(scores),
        }
    if summary.dic:
        record["dic"] = dict(zip(summary.dic._fields, _plain(summary.dic), strict=True))
    return record | {
        "capped": summary.capped,
        "worst_first": [summary.names[place] for place in summary.worst_first.tolist()],
        "notes": [*summary.remarks, *cap_remarks(summary)],
        "findings": [finding.model_dump(mode="json") for finding in summary.findings],
        "verdict": verdict and verdict.model_dump(mode="json"),
        "judgement": {
            "status": judgement.status,
            "sentence": judgement.sentence,
            "thresholds": judgement.thresholds,
            "trends": judgement.trends,
            "missed": judgement.missed,
            "more_draws": judgement.more_draws,
            "blockers": [blocker.model_dump(mode="json") for blocker in judgement.blockers],
        },
    }


def _parameters(summary: Summary) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, list[Any]]] = {"": {}, "autocorr": {}, "heidel": {}, "raftery": {}}
    for key in summary:
        group, _, field = key.partition("_")
        group, field = (group, field) if group in groups else ("", key)
        groups[group][field] = _plain(summary[key], _KINDS.get(key, float))

    def by_chain(group: str, place: int) -> list[dict[str, Any] | None]:
        fields = groups[group]
        chains = zip(*(column[place] for column in fields.values()), strict=True)
        return [None if row[0] is None else dict(zip(fields, row, strict=True)) for row in chains]

    parameters = {}
    for place, name in enumerate(summary.names):
        entry = parameters[name] = {key: column[place] for key, column in groups[""].items()}
        if summary.all:
            entry["autocorr"] = {lag: column[place] for lag, column in groups["autocorr"].items()}
            entry |= {group: by_chain(group, place) for group in ("heidel", "raftery")}
        if name in summary.undefined:
            entry["undefined"] = summary.undefined[name]
    return parameters
