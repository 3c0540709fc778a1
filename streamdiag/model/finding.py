"""What is wrong with a run: a cause, the evidence for it, and what to do."""

from collections.abc import Iterable
from typing import Literal, get_args

from streamdiag.model.record import Figure, Record

# Gravest first.
FindingKind = Literal[
    "refuted",
    "non_finite",
    "stuck",
    "duplicate",
    "label_switching",
    "separate_modes",
    "lost_mode",
    "unidentified",
    "drift",
    "divergences",
    "low_energy",
    "slow_mixing",
    "tree_depth",
    "heavy_tails",
    "slow_chain",
]
_ORDER = {kind: place for place, kind in enumerate(get_args(FindingKind))}

# With one of these, draws that pass the rule are only `suspect`.
CAUTIONS = frozenset({"lost_mode", "divergences", "low_energy"})
# These keep no run from passing, and so explain no miss.
ADVISORY = frozenset({"tree_depth", "heavy_tails", "slow_chain"})
# While one of these holds, more draws bring a run no nearer to passing.
NO_PROGRESS = frozenset(
    {"non_finite", "stuck", "duplicate", "separate_modes", "unidentified", "drift"}
)


class Finding(Record):
    """A cause of trouble: `message` gives the evidence, and `remedy` what to do about it.

    `kind` is one of those in docs/findings.md, which also says what `value` measures for each.
    `parameters` and `chains` are those at fault, and are empty if none stands out.
    """

    kind: str  # any text, so that a later version may add kinds
    message: str
    remedy: str
    parameters: list[str] = []
    chains: list[int] = []
    value: Figure = None

    def __str__(self) -> str:
        return f"{self.message} {self.remedy}"


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _ORDER.get(finding.kind, len(_ORDER)))
