"""The figures of a summary. Whatever is costly is worked out when first asked for."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

import numpy as np

from streamdiag.analysis.judgement import Judgement, KeptDraws
from streamdiag.model.draws import Array, Draws, Figures, Indices, Mask
from streamdiag.model.finding import Finding
from streamdiag.model.names import column_named, variable_numbers, varied_first
from streamdiag.model.rule import Rule
from streamdiag.stats.classical import Dic, classical_figures, dic, geweke_by_start
from streamdiag.stats.ess import ess_cap
from streamdiag.stats.exact import QUANTILES, diagnose
from streamdiag.stats.multivariate import DRAWS_FOR_EACH, multivariate_ess, multivariate_psrf
from streamdiag.stats.precision import quantile_key
from streamdiag.tracking.check import length_factor

# The most parameters in a multivariate figure, whose cost grows as their cube.
_MOST_IN_PSRF, _MOST_IN_ESS = 4000, 1000
_FEWEST_JOINT_DRAWS = 32  # a chain, for the multivariate ESS


class Diagnostics(KeptDraws):
    """Exact and classical figures of the kept draws, with a value for each of `names`."""

    rows = 40  # the most parameters that are printed; 0 for all
    series: Sequence[str] = ()  # those whose Geweke z is given against the start point

    def __init__(
        self,
        draws: Draws,
        burn_in: int | str,
        rule: Rule | None,
        all: bool,
        fractions: tuple[float, float],
        until: int | str | None = None,
        quantiles: Sequence[float] = (),
    ) -> None:
        super().__init__(draws, burn_in, rule, until)
        self.rule, self.all, self.fractions = self.spec.rule, all, fractions
        self._values = self.source.values[:, self.burn_in :]
        self.chains, self.draws, _ = self._values.shape  # `draws` counts those kept
        self._columns = self.spec.parameters
        self.names = tuple(self.spec.named(self._columns))
        asked = (*self.rule.quantiles, *quantiles)
        self.quantiles = [*dict.fromkeys(map(quantile_key, sorted({*QUANTILES, *asked})))]
        self._all_exact = diagnose(self._values, self.spec.groups, asked)
        self._exact = {key: figure[self._columns] for key, figure in self._all_exact.items()}

    def keys(self) -> list[str]:
        """The figures that are listed: with `all`, the classical ones too."""
        return [*self._exact_keys, *(self._classical if self.all else ())]

    @property
    def _exact_keys(self) -> list[str]:
        errors = [f"mcse_{key}" for key in ("sd", *self.quantiles)]
        diagnostics = ["mcse_mean", "rhat", "ess_bulk", "ess_tail"]
        return [
            "mean",
            "sd",
            *self.quantiles,
            *diagnostics,
            *errors,
            "hpd_low",
            "hpd_high",
            "pareto_k",
        ]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Array:
        if key in self._exact:
            return self._exact[key]
        if key not in self._classical:
            choices = ", ".join([*self._exact_keys, *self._classical])
            raise KeyError(f"A summary has no column {key!r}. Choose from {choices}.")
        return self._classical[key]

    @cached_property
    def varies(self) -> Mask:
        """Which parameters have diagnostics: they are finite and not fixed."""
        return np.asarray(np.isfinite(self["q50"]) & (self["fixed"] == 0))

    @cached_property
    def undefined(self) -> dict[str, str]:
        """Why a parameter has no diagnostics."""
        reasons = {}
        for place in np.flatnonzero(~self.varies | np.isnan(self["ess_bulk"])).tolist():
            if self["fixed"][place]:
                reason = "fixed"
            elif self.varies[place] or not self.draws:
                reason = "too few draws"
            elif np.isnan(self._values[:, :, self._columns[place]]).all():
                reason = "NaN in every draw"
            else:
                reason = "NaN or infinite in some draws"
            reasons[self.names[place]] = reason
        return reasons

    @cached_property
    def capped(self) -> list[str]:
        """The parameters with an ESS that would be higher but for `ess_cap`."""
        highest = np.fmax.reduce([self[key] for key in ("ess_bulk", "ess_tail", "ess_mean")])
        return [self.names[p] for p in np.flatnonzero(highest >= self.ess_cap * (1 - 1e-12))]

    @property
    def ess_cap(self) -> float:
        """N log10 N, of the N draws in the half-chains."""
        return ess_cap(max(1, self.chains * (self.draws - self.draws % 2)))

    @cached_property
    def judged(self) -> Mask:
        """Which parameters the rule judges: a run's own may ignore some."""
        return np.isin(self._columns, self.spec.watched)

    @cached_property
    def worst_first(self) -> Indices:
        """Places in `names`, from the one that is furthest from the thresholds.

        Each variable's worst element comes before any variable's second.
        """
        ess = np.fmin(self["ess_bulk"], self["ess_either_tail"])
        factors = length_factor(self._exact | {"ess": ess}, self.spec, self._columns)
        need = np.nan_to_num(factors, nan=np.inf)
        idle = [self.undefined.get(name) in ("fixed", "NaN in every draw") for name in self.names]
        counts = self.judged & ~np.array(idle)
        order = np.argsort(-np.where(counts, need, -np.inf), kind="stable")
        ranked, rest = np.split(order, [counts.sum()])
        variables = variable_numbers(self.names[place] for place in ranked.tolist())
        return np.append(ranked[varied_first(variables, int((need[ranked] > 1).sum()))], rest)

    @cached_property
    def judgement(self) -> Judgement:
        """Whether the kept draws meet the rule, and if not, why."""
        return self.judge(self._all_exact, self._columns[self.worst_first].tolist())

    @property
    def findings(self) -> list[Finding]:
        """The causes of any trouble, gravest first."""
        return self.judgement.findings

    @cached_property
    def _classical(self) -> Figures:
        found = classical_figures(self._values, self._columns[self.varies], self.fractions)
        figures = {}
        for key, figure in found.items():
            figures[key] = np.full((len(self.names), *figure.shape[1:]), np.nan)
            figures[key][self.varies] = figure
        return figures

    @property
    def _joint_columns(self) -> Indices:
        columns = self._columns[self.varies]
        return columns[columns != self.spec.statistic("lp__")] if self.source.lp_apart else columns

    @cached_property
    def multivariate(self) -> tuple[float, str]:
        """The multivariate PSRF of the parameters that vary, and any remark on it."""
        columns = self._joint_columns
        if self.chains < 2 or len(columns) < 2:
            return math.nan, "it needs two chains and two parameters"
        if len(columns) >= self.chains * (self.draws - 1):
            return math.nan, "it needs more draws than parameters"
        if len(columns) > _MOST_IN_PSRF:
            return math.nan, f"it is not computed for over {_MOST_IN_PSRF:,} parameters"
        factor, rank = multivariate_psrf(self._values.take(columns, axis=2))
        if not rank:
            return factor, "a parameter does not move within any chain"
        return factor, _rank_remark(rank, len(columns))

    @property
    def mpsrf(self) -> float:
        """The multivariate PSRF; NaN where `multivariate` says why."""
        return self.multivariate[0]

    @cached_property
    def multivariate_ess(self) -> tuple[float, str]:
        """The multivariate ESS of the parameters that vary, and any remark on it."""
        if not len(columns := self._joint_columns):
            return math.nan, "no parameter varies"
        if len(columns) > _MOST_IN_ESS:
            return math.nan, f"it is not computed for over {_MOST_IN_ESS:,} parameters"
        if self.draws < _FEWEST_JOINT_DRAWS:
            return math.nan, f"it needs {_FEWEST_JOINT_DRAWS} draws a chain"
        if self.chains * self.draws < DRAWS_FOR_EACH * len(columns):
            return math.nan, f"it needs {DRAWS_FOR_EACH} draws for each parameter"
        ess, rank = multivariate_ess(self._values.take(columns, axis=2))
        if math.isnan(ess):
            return ess, "a parameter does not move, or follows exactly from the draw before"
        remarks = [_rank_remark(rank, len(columns))]
        if ess < DRAWS_FOR_EACH * rank:
            remarks.append(f"under {DRAWS_FOR_EACH} for each parameter, it is likely too high")
        return ess, "; ".join(filter(None, remarks))

    @property
    def mess(self) -> float:
        """The multivariate ESS; NaN where `multivariate_ess` says why."""
        return self.multivariate_ess[0]

    @cached_property
    def rejection_rate(self) -> float:
        """The share of draws that repeat the one before in every parameter that varies."""
        if self.draws < 2 or not self.varies.any():
            return math.nan
        columns = self._columns[self.varies]
        repeats = [(chain[1:] == chain[:-1])[:, columns].all(axis=1) for chain in self._values]
        return float(np.mean(repeats))

    @cached_property
    def dic(self) -> Dic | None:
        """None without a `deviance` or `loglik__` column."""
        for name, factor in (("deviance", 1), ("loglik__", -2)):
            if name in self.source.names:
                return dic(factor * self._values[:, :, self.source.names.index(name)])
        return None

    def geweke_series(self, name: str) -> tuple[Indices, Array]:
        """Twenty start points through the first half, and z from each as (chains, starts)."""
        series = self._values[:, :, self._columns[column_named(self.names, name)]]
        dropped, scores = geweke_by_start(series, *self.fractions)
        return self.burn_in + dropped, scores


def _rank_remark(rank: int, count: int) -> str:
    return f"{rank:,} of {count:,} parameters are independent" if rank < count else ""
