"""The figures of a summary. Whatever is costly is worked out when first asked for."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from streamdiag.analysis.judgement import Judgement, judge, shortfall
from streamdiag.model.draws import Array, Draws, Indices, Mask
from streamdiag.model.errors import InputError
from streamdiag.model.names import is_parameter
from streamdiag.model.rule import Rule
from streamdiag.model.spec import RunSpec
from streamdiag.model.text import listing
from streamdiag.stats.classical import Dic, dic, geweke_by_start
from streamdiag.stats.exact import diagnose
from streamdiag.tracking.exact_check import exact_ess_target
from streamdiag.tracking.look import look_once
from streamdiag.tracking.measures import Measure

if TYPE_CHECKING:
    from rich.console import Console, ConsoleOptions, RenderResult

BASIC = ("mean", "sd", "q2.5", "q50", "q97.5", "mcse_mean", "rhat", "ess_bulk", "ess_tail")
_MOST_JOINT = 4000  # parameters in the multivariate PSRF, whose cost grows as their cube


class Summary:
    """`summary["rhat"]` is an array with a value for each of `names`.

    Per-chain figures, such as `summary["geweke"]`, have a second axis of chains.
    """

    rows = 40  # the most parameters that are printed; 0 for all
    series: Sequence[str] = ()  # those whose Geweke z is given against the start point

    def __init__(
        self,
        source: Draws,
        burn_in: int,
        reason: str,
        rule: Rule,
        all: bool,
        fractions: tuple[float, float],
    ) -> None:
        self.source = source
        self.burn_in = burn_in
        self.reason = reason  # for that burn-in
        self.rule = rule
        self.all = all
        self.fractions = fractions
        self._values = source.values[:, burn_in:]
        self.chains, self.draws, _ = self._values.shape  # `draws` counts those kept
        self._columns = np.flatnonzero([is_parameter(name) for name in source.names])
        self.names = tuple(source.names[column] for column in self._columns.tolist())
        figures = diagnose(self._values, source.groups)
        self._exact = {key: figure[self._columns] for key, figure in figures.items()}

    def keys(self) -> list[str]:
        return [*BASIC, *(self._classical if self.all else ())]

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __getitem__(self, key: str) -> Array:
        if key in self._exact:
            return self._exact[key]
        if key not in self._classical:
            choices = ", ".join([*BASIC, *self._classical])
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
    def ess_target(self) -> float:
        spec = RunSpec.model_construct(
            names=self.names, chains=self.chains, groups=self.source.groups, rule=self.rule
        )
        return exact_ess_target(spec)

    @cached_property
    def worst_first(self) -> Indices:
        """Places in `names`, from the one that is furthest from the thresholds."""
        need = shortfall(self._exact, self.rule.rhat, self.ess_target)
        idle = [self.undefined.get(name) in ("fixed", "NaN in every draw") for name in self.names]
        return np.argsort(
            -np.where(idle, -np.inf, np.where(np.isnan(need), np.inf, need)), kind="stable"
        )

    @cached_property
    def judgement(self) -> Judgement:
        places, rule = np.flatnonzero(self.varies), self.rule
        # A binary parameter has no tail ESS, which the rule passes over.
        tailed = np.flatnonzero(self.varies & ~np.isnan(self["ess_either_tail"]))
        measures = [
            Measure("rhat", places, self["rhat"][places], rule.rhat),
            Measure("ess_bulk", places, self["ess_bulk"][places], self.ess_target),
            Measure("ess_tail", tailed, self["ess_either_tail"][tailed], self.ess_target),
        ]
        if rule.mcse:
            measures.append(Measure("mcse", places, self["ess_mean"][places] ** -0.5, rule.mcse))
        if rule.psrf:
            measures.append(Measure("psrf", places, self["psrf"][places], rule.psrf))
        if rule.geweke:
            scores = np.abs(self["geweke"][places]).max(axis=1)
            measures.append(Measure("geweke", places, scores, rule.geweke))
        others = look_once(self.source, self.burn_in)
        verdict = self.source.verdict
        if verdict and verdict.status == "suspect" and verdict.burn_in == self.burn_in:
            # The monitor also counts divergences in a burn-in that was no clear transient.
            known = {blocker.condition for blocker in others}
            others += [blocker for blocker in verdict.blockers if blocker.condition not in known]
        return judge(self.names, measures, self.worst_first, others, self.chains, self.draws)

    @cached_property
    def _classical(self) -> dict[str, Array]:
        from streamdiag.stats.classical import classical_figures

        found = classical_figures(self._values, self._columns[self.varies], self.fractions)
        figures = {}
        for key, figure in found.items():
            figures[key] = np.full((len(self.names), *figure.shape[1:]), np.nan)
            figures[key][self.varies] = figure
        return figures

    @cached_property
    def multivariate(self) -> tuple[float, str]:
        """The multivariate PSRF of the parameters that vary, and any remark on it."""
        from streamdiag.stats.classical import multivariate_psrf

        columns = self._columns[self.varies]
        if self.chains < 2 or len(columns) < 2:
            return math.nan, "it needs two chains and two parameters"
        if len(columns) >= self.chains * (self.draws - 1):
            return math.nan, "it needs more draws than parameters"
        if len(columns) > _MOST_JOINT:
            return math.nan, f"it is not computed for over {_MOST_JOINT:,} parameters"
        factor, rank = multivariate_psrf(self._values.take(columns, axis=2))
        if not rank:
            return factor, "a parameter does not move within any chain"
        return factor, f"{rank:,} of {len(columns):,} parameters are independent" * (
            rank < len(columns)
        )

    @property
    def mpsrf(self) -> float:
        return self.multivariate[0]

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
        if name not in self.names:
            raise InputError(f"There is no parameter {name!r}. Choose from {listing(self.names)}.")
        series = self._values[:, :, self.source.names.index(name)]
        dropped, scores = geweke_by_start(series, *self.fractions)
        return self.burn_in + dropped, scores

    def to_dict(self) -> dict[str, Any]:
        """Plain data, as `summary --json` prints it; what is undefined is None."""
        from streamdiag.analysis.records import as_record

        return as_record(self)

    def to_pandas(self) -> Any:
        """A row a parameter. Per-chain figures get a column a chain, as in `geweke[0]`."""
        try:
            import pandas
        except ImportError:
            raise InputError("to_pandas needs pandas: pip install pandas") from None
        columns = {}
        for key in self:
            if self[key].ndim == 1:
                columns[key] = self[key]
            else:
                columns |= {f"{key}[{chain}]": part for chain, part in enumerate(self[key].T)}
        return pandas.DataFrame(columns, index=pandas.Index(self.names, name="parameter"))

    def __rich_console__(self, console: "Console", options: "ConsoleOptions") -> "RenderResult":
        from streamdiag.analysis.contents import contents
        from streamdiag.analysis.printing import as_lines

        return as_lines(contents(self), options.max_width)

    def __repr__(self) -> str:
        from streamdiag.analysis.contents import contents
        from streamdiag.analysis.printing import as_lines

        return "\n".join(line.plain for line in as_lines(contents(self), 80))

    def _repr_html_(self) -> str:
        from streamdiag.analysis.contents import contents
        from streamdiag.analysis.printing import as_html

        return as_html(contents(self))
