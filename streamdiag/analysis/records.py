"""A summary as plain data, for JSON."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from streamdiag.stats.classical import CRITICAL

if TYPE_CHECKING:
    from streamdiag.analysis.result import Summary

_KINDS: dict[str, type] = {
    "heidel_stationary": bool,
    "heidel_halfwidth_ok": bool,
    "heidel_start": int,
    "raftery_burn_in": int,
    "raftery_total": int,
    "raftery_minimum": int,
}


def plain(figures: ArrayLike, kind: type = float) -> Any:
    """Nested lists, with None for what JSON has no number for."""
    values = np.asarray(figures, np.float64)
    finite = np.isfinite(values)
    cells = np.where(finite, values, 0).astype(kind).astype(object)
    cells[~finite] = None
    return cells.tolist()


def as_record(summary: "Summary") -> dict[str, Any]:
    judgement, verdict = summary.judgement, summary.source.verdict
    record: dict[str, Any] = {
        "chains": summary.chains,
        "draws": summary.draws,
        "burn_in": summary.burn_in,
        "parameters": _parameters(summary),
    }
    if summary.all:
        scores = np.abs(summary["geweke"])
        record |= {
            "mpsrf": plain(summary.mpsrf),
            "mpsrf_remark": summary.multivariate[1] or None,
            "geweke_flagged": int((scores > CRITICAL).sum()),
            "geweke_expected": 0.05 * int((~np.isnan(scores)).sum()),
            "rejection_rate": plain(summary.rejection_rate),
        }
    for name in summary.series:
        starts, scores = summary.geweke_series(name)
        record["parameters"][name]["geweke_series"] = {"start": starts.tolist(), "z": plain(scores)}
    if summary.dic:
        record["dic"] = dict(zip(summary.dic._fields, plain(summary.dic), strict=True))
    return record | {
        "notes": list(summary.source.notes),
        "verdict": verdict and verdict.model_dump(mode="json"),
        "judgement": {
            "status": judgement.status,
            "sentence": judgement.sentence,
            "thresholds": judgement.thresholds,
            "trends": judgement.trends,
            "blockers": [blocker.model_dump(mode="json") for blocker in judgement.blockers],
        },
    }


def _parameters(summary: "Summary") -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, list[Any]]] = {"": {}, "autocorr": {}, "heidel": {}, "raftery": {}}
    for key in summary:
        group, _, field = key.partition("_")
        group, field = (group, field) if group in groups else ("", key)
        groups[group][field] = plain(summary[key], _KINDS.get(key, float))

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
